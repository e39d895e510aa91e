"""The choice between the fused and the portable path, made for each variable at trace time."""

from __future__ import annotations

import tensorflow as tf

from tf_sparse_opt import kernels
from tf_sparse_opt.engine import summation, tf_private
from tf_sparse_opt.engine.fused import FusedGradient
from tf_sparse_opt.engine.gradient import Gradient
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.engine.parameter import Parameter, beside, mark_gathered
from tf_sparse_opt.engine.portable import PortableGradient
from tf_sparse_opt.engine.slices import RawGradient, Slices
from tf_sparse_opt.rules.base import Rule


def use_fused(parameter: Parameter, rule: Rule, wanted: bool | None) -> bool:
    # A custom op in a saved function would make the SavedModel unloadable without this package.
    if wanted is False or tf_private.in_saved_model():
        return False
    device = tf.DeviceSpec.from_string(parameter.variable.device)
    if tf_private.in_xla():
        obstacle = "XLA cannot run it; compile with `jit_compile=False`."
    elif device.device_type not in (None, "CPU"):
        obstacle = f"It runs on CPUs, and the variable is on {parameter.variable.device}."
    elif rule.kernel is None:
        obstacle = f"{type(rule).__name__} has none."
    elif device.job == "ps" and not wanted:
        return False  # There is no telling whether the server has loaded the kernels.
    elif kernels.fused_available():
        return True
    else:
        obstacle = str(kernels.absence())
        if not wanted:
            kernels.warn_of_absence()
    if wanted:
        raise ValueError(
            f"`fused=True`, but the fused kernel cannot update variable '{parameter.name}'. "
            f"{obstacle} With `fused=None`, the portable path takes over where needed."
        )
    return False


def prepare(raw: RawGradient, parameter: Parameter, rule: Rule, options: Options) -> Gradient:
    if isinstance(raw, Slices):
        mark_gathered(parameter.variable)
    with beside(parameter.variable):
        if use_fused(parameter, rule, options.fused):
            return FusedGradient(raw, parameter, may_sweep=sweeps(parameter, options))
        return PortableGradient.of(raw, parameter, summation.needs_static_shapes(parameter))


def sweeps(parameter: Parameter, options: Options) -> bool:
    """Whether each step visits the idle rows too."""
    return options.idle_rows != "skip" and not parameter.deferred
