"""Vocabularies that have only grown at their end, so that each earlier entry has kept its id."""

from __future__ import annotations

from dataclasses import replace

import keras

from tf_sparse_opt.keras3.resources import checksums_of_prefixes, lookup_layers
from tf_sparse_opt.state import models
from tf_sparse_opt.state.description import Layer


class Vocabularies:
    """Those of a live model."""

    def __init__(self, model: keras.Model) -> None:
        self._tables = {models.encoding_of(x): x.lookup_table for x in lookup_layers(model)}

    def with_grown(self, saved: Layer, own: Layer) -> Layer:
        """The saved layer, with the model's vocabulary in place of each that it has grown from."""
        encodings = dict(saved.encodings)
        for name in encodings.keys() & own.encodings.keys():
            then, now = set(encodings[name]), set(own.encodings[name])
            for new in sorted((now - then) & self._tables.keys()):
                if old := self._grown_from(new, then - now):
                    then = then - {old} | {new}
            encodings[name] = sorted(then)
        return replace(saved, encodings=encodings)

    def _grown_from(self, own: str, saved: set[str]) -> str | None:
        """The longest of the saved vocabularies with which the model's begins."""
        prefixes, lengths = checksums_of_prefixes(self._tables[own]), dict[int, str]()
        for encoding in saved:
            if (details := models.as_meaning(encoding).get("vocabulary")) is not None:
                matches = prefixes == prefixes.dtype.type(int(details, 16))
                lengths |= dict.fromkeys(matches.nonzero()[0], encoding)
        return lengths[max(lengths)] if lengths else None
