"""Keras 2's `apply_state`: the dict that gives an optimizer's hooks the numbers of a step.

A subclass may change the entries, so the step reads its hyper-parameters back from them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.frontend.optimizer import as_number
from tf_sparse_opt.rules.base import Hyper
from tf_sparse_opt.tf_compat import tf_private

#: For each hyper-parameter that `apply_state` holds, its key there.
_KEYS = {"learning_rate": "lr_t", "beta_1": "beta_1_t", "beta_2": "beta_2_t"} | {
    name: name
    for name in (
        "epsilon",
        "momentum",
        "rho",
        "learning_rate_power",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "l2_shrinkage_regularization_strength",
        "beta",
    )
}


def make_entries(hyper: Hyper, calls: Tensor, dtype: tf.DType) -> dict[str, Tensor]:
    """Returns the entries of `apply_state` for one dtype, after `calls` steps.

    Each tensor carries its key and the number from before the cast to `dtype`. That shows later
    which entries a subclass has replaced, and spares the others the rounding.
    """
    numbers = {key: hyper[name] for name, key in _KEYS.items() if name in hyper}
    entries = {}
    for key, number in (numbers | _derived_entries(hyper, calls)).items():
        entries[key] = tf.identity(tf.cast(tf.convert_to_tensor(number, tf.float64), dtype))
        entries[key]._tso_prepared = {key: number}
    return entries


def hyperparameters_from(
    entries: Mapping[str, Any], hyper: Hyper, calls: Tensor, sparse: bool
) -> dict[str, Number]:
    """Returns `hyper` with the values that the entries of `apply_state` give.

    `sparse` says whether the gradient is sparse. Raises if an entry that follows from others, such
    as `beta_1_power`, was changed and no longer agrees with them.
    """
    exact = {key: getattr(entry, "_tso_prepared", {}).get(key) for key, entry in entries.items()}
    changed = {key for key, number in exact.items() if number is None}
    hyper = dict(hyper)
    for name, key in _KEYS.items():
        if name in hyper and key in entries:
            hyper[name] = as_number(entries[key] if key in changed else exact[key])
    if changed <= set(_KEYS.values()):
        return hyper
    # The sparse updates of Keras 2's Adam and RMSprop take their rate from an entry of its own.
    rate_key = "lr" if "beta_1" in hyper else "neg_lr_t" if "rho" in hyper else None
    for key, expected in _derived_entries(hyper, calls).items():
        if key in changed - {"lr", "neg_lr_t"}:
            _require_agreement(key, entries[key], expected)
        elif key in changed and sparse and key == rate_key:
            unit = _derived_entries({**hyper, "learning_rate": 1.0}, calls)[key]
            hyper["learning_rate"] = as_number(entries[key]) / unit
    return hyper


def _derived_entries(hyper: Hyper, calls: Tensor) -> dict[str, Number]:
    """Returns the entries that Keras 2 computes from the hyper-parameters and the step count."""
    entries = {"neg_lr_t": -hyper["learning_rate"]}
    if "rho" in hyper:
        entries["one_minus_rho"] = 1 - hyper["rho"]
    if "beta_1" in hyper:
        for beta in ("beta_1", "beta_2"):
            entries[f"one_minus_{beta}_t"] = 1 - hyper[beta]
            entries[f"{beta}_power"] = hyper[beta] ** tf.cast(calls + 1, tf.float64)
        correction = tf.sqrt(1 - entries["beta_2_power"]) / (1 - entries["beta_1_power"])
        entries["lr"] = hyper["learning_rate"] * correction
    return entries


def _require_agreement(key: str, entry: Any, expected: Number) -> None:
    message = (
        f"`apply_state['{key}']` was changed, but the update works it out from `beta_1_t`, "
        "`beta_2_t` or `rho`. Change those instead."
    )
    if tf_private.in_xla():  # XLA cannot raise at run time, so any change is refused.
        raise ValueError(message)
    with tf.device("CPU:0"):
        tf.debugging.Assert(tf.abs(as_number(entry) - expected) < 1e-6, [message])
