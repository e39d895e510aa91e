"""Recognising a vocabulary that has only grown at its end, so that its table still fits."""

from __future__ import annotations

from dataclasses import replace

import keras

from tf_sparse_opt.keras3.resources import checksums_of_prefixes, lookup_layers
from tf_sparse_opt.state import models
from tf_sparse_opt.state.description import Layer


class Vocabularies:
    """The vocabularies of a live model's lookup layers, to compare with saved ones.

    A description records only an *encoding* of each vocabulary: a short text with its checksum.
    """

    def __init__(self, model: keras.Model) -> None:
        self._tables = {models.encoding_of(x): x.lookup_table for x in lookup_layers(model)}

    def with_grown(self, saved: Layer, own: Layer) -> Layer:
        """Returns the description of a saved layer, adjusted for vocabularies that have grown.

        Where a vocabulary that feeds the model's layer `own` begins with a saved one, it takes that
        one's place. The two layers then compare as having the same vocabulary.
        """
        encodings = dict(saved.encodings)
        for name in encodings.keys() & own.encodings.keys():
            then, now = set(encodings[name]), set(own.encodings[name])
            for new in sorted((now - then) & self._tables.keys()):
                if old := self._grown_from(new, then - now):
                    then = then - {old} | {new}
            encodings[name] = sorted(then)
        return replace(saved, encodings=encodings)

    def _grown_from(self, own: str, saved: set[str]) -> str | None:
        """Returns the longest of the `saved` vocabularies with which `own` begins, or None.

        All vocabularies are given by their encodings.
        """
        prefixes, lengths = checksums_of_prefixes(self._tables[own]), dict[int, str]()
        for encoding in saved:
            if (details := models.as_meaning(encoding).get("vocabulary")) is not None:
                matches = prefixes == prefixes.dtype.type(int(details, 16))
                lengths |= dict.fromkeys(matches.nonzero()[0], encoding)
        return lengths[max(lengths)] if lengths else None
