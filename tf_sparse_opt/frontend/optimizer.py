"""`FrontEnd`, the base class that the Keras 3 and Keras 2 optimizers have in common."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_sparse_opt.core.arguments import check_choice, check_flag
from tf_sparse_opt.core.ranges import FRACTION, NON_NEGATIVE, POSITIVE, Range
from tf_sparse_opt.core.scalars import times
from tf_sparse_opt.core.types import Number, Tensor
from tf_sparse_opt.engine.context import Context
from tf_sparse_opt.engine.features import averaging
from tf_sparse_opt.engine.options import Options
from tf_sparse_opt.rules.base import Rule
from tf_sparse_opt.storage.parameter import Parameter

IDLE_ROWS = ("auto", "skip", "update", "defer")


def as_number(value: Any) -> Number:
    """Returns the current value of a number, tensor or callable, as a float or float64 scalar."""
    value = value() if callable(value) else value
    if isinstance(value, numbers.Real):
        return float(value)
    return tf.cast(tf.convert_to_tensor(value), tf.float64)


def check_idle_rows(idle_rows: Any) -> None:
    if idle_rows is not None:
        check_choice("idle_rows", idle_rows, IDLE_ROWS)


def _check_count(name: str, value: Any, least: int) -> None:
    if value and not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise ValueError(
            f"`{name}` must be None or an integer of at least {least}. Received: {name}={value!r}"
        )


class FrontEnd:
    """Checks and stores an optimizer's arguments, and gives them to the engine and the config.

    A constructor calls `_take_keywords`, then Keras's constructor, then `_set_keywords`. After
    that, the optimizer's `Signature` declares the arguments of its rule, and calls
    `_check_combination`.
    """

    #: The names of Keras's arguments that may be passed by position, after the rule's own.
    _positional: ClassVar[tuple[str, ...]]

    weight_decay: Any
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None
    loss_scale_factor: float | None
    gradient_accumulation_steps: int | None

    def _make_rule(self) -> Rule:
        """Returns the rule that the optimizer's current arguments call for."""
        raise NotImplementedError

    def _auto_mode(self) -> str:
        """Returns the mode of engine/idle_rows.py that `idle_rows="auto"` means for this class."""
        raise NotImplementedError

    def _fixed_arguments(self) -> dict[str, float | None] | None:
        """Returns the value for `Options.fixed`. It is None in a front end that cannot defer."""
        return None

    def _store_hyperparameter(self, name: str, value: Any) -> None:
        """Stores an argument that may vary. Keras 2 has a store of its own for those."""
        setattr(self, name, value)

    def _step_count(self) -> Tensor:
        """Returns the number of steps taken so far, with those that only accumulated gradients."""
        raise NotImplementedError

    def _rate(self) -> Number:
        """Returns the learning rate of the current step."""
        raise NotImplementedError

    def _take_keywords(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """Checks the options that all optimizers share, and separates ours from Keras's.

        `kwargs` is changed in place, for Keras's constructor: it gains `args` under their names,
        and loses this package's own options. Those are returned, for `_set_keywords`.
        """
        names = [name for name in self._positional if name != "weight_decay" or name not in kwargs]
        if len(args) > len(names):
            raise TypeError(f"{type(self).__name__} got too many positional arguments: {args}")
        for name, value in zip(names, args, strict=False):
            if name in kwargs:
                raise TypeError(f"{type(self).__name__} got two values for argument `{name}`.")
            kwargs[name] = value

        for name, allowed in {
            "weight_decay": NON_NEGATIVE,
            "clipnorm": NON_NEGATIVE,
            "clipvalue": NON_NEGATIVE,
            "global_clipnorm": NON_NEGATIVE,
            "ema_momentum": FRACTION,
            "loss_scale_factor": POSITIVE,
        }.items():
            if kwargs.get(name) is not None:
                kwargs[name] = allowed.check(name, kwargs[name], may_vary=name == "weight_decay")
        _check_count("gradient_accumulation_steps", kwargs.get("gradient_accumulation_steps"), 2)
        _check_count("ema_overwrite_frequency", kwargs.get("ema_overwrite_frequency"), 1)

        idle_rows, fused, l2 = (kwargs.pop(name, None) for name in ("idle_rows", "fused", "l2"))
        check_idle_rows(idle_rows)
        return {
            "idle_rows": idle_rows or "auto",
            "fused": None if fused is None else check_flag("fused", fused),
            "l2": NON_NEGATIVE.check("l2", 0.0 if l2 is None else l2),
            "master_weights": check_flag("master_weights", kwargs.pop("master_weights", False)),
        }

    def _set_keywords(self, keywords: dict[str, Any]) -> None:
        """Stores what `_take_keywords` returned. Keras's constructor must have run."""
        self.idle_rows: str = keywords["idle_rows"]
        self.fused: bool | None = keywords["fused"]
        self.l2: float = keywords["l2"]
        self.master_weights: bool = keywords["master_weights"]
        self._declared = _Declared()

    def _hyperparameter(self, name: str, value: Any, allowed: Range | None = None) -> None:
        """Checks and stores an argument of the rule that may be a number, tensor or callable.

        With `allowed=None`, the argument is a flag, and must be True or False.
        """
        value = allowed.check(name, value, may_vary=True) if allowed else check_flag(name, value)
        self._store_hyperparameter(name, value)
        self._declared.is_flag[name] = allowed is None

    def _constant(self, name: str, value: Any, allowed: Range | None = None) -> None:
        """Checks and stores an argument of the rule that must be a plain number.

        With `allowed=None`, the argument is a flag, and must be True or False.
        """
        setattr(self, name, allowed.check(name, value) if allowed else check_flag(name, value))
        self._declared.is_flag[name] = allowed is None

    def _fixed(self, name: str) -> float | None:
        """Returns an argument's value if it is a plain number, which no trace can see change."""
        value = getattr(self, name)
        return float(value) if isinstance(value, numbers.Real) else None

    def _argument(self, name: str) -> Any:
        """Returns an argument of the rule, or `weight_decay`, as it is stored: not evaluated."""
        return getattr(self, name)

    def _check_combination(self) -> None:
        """Raises if the arguments cannot work together. Call it once all are declared."""

    def _declared_config(self) -> dict[str, Any]:
        """Returns the config entries for this package's options and the rule's arguments."""
        config = {name: getattr(self, name) for name in ("idle_rows", "l2", "master_weights")}
        for name, is_flag in {"weight_decay": False, **self._declared.is_flag}.items():
            value = self._argument(name)
            config[name] = None if value is None else (bool if is_flag else float)(as_number(value))
        return config

    def _options(self) -> Options:
        return Options(
            idle_rows=self._auto_mode() if self.idle_rows == "auto" else self.idle_rows,
            fixed=self._fixed_arguments(),
            fused=self.fused,
            l2=float(self.l2),
            master_weights=self.master_weights,
            clipvalue=self.clipvalue and float(self.clipvalue),
            clipnorm=self.clipnorm,
            global_clipnorm=self.global_clipnorm,
            accumulation_steps=self.gradient_accumulation_steps or 1,
            ema_momentum=self.ema_momentum if self.use_ema else None,
            ema_overwrite_frequency=self.ema_overwrite_frequency,
        )

    def _numbers(self) -> dict[str, Number]:
        """Returns the current learning rate, weight decay and arguments of the rule, by name."""
        hyper = {name: as_number(getattr(self, name)) for name in self._declared.is_flag}
        hyper["learning_rate"] = self._rate()
        decay = self._argument("weight_decay")
        hyper["weight_decay"] = 0.0 if decay is None else as_number(decay)
        return hyper

    def _context(self, unscale: Number = 1.0) -> Context:
        """Returns the engine's context for the current step.

        `unscale` is the factor that undoes a wrapper's loss scale. The optimizer's own
        `loss_scale_factor` is undone on top of that.
        """
        hyper = self._numbers()
        unscale = times(unscale, 1 / float(self.loss_scale_factor or 1))
        return Context(self._make_rule(), self._options(), hyper, self._step_count(), unscale)

    def _finish_average(self, parameters: Iterable[Parameter], overwrite: bool) -> None:
        """Brings the moving averages up to date. With `overwrite`, copies them to the weights."""
        averaged = [parameter for parameter in parameters if averaging.AVERAGE in parameter.state]
        if averaged:
            context = self._context()
            for parameter in averaged:
                averaging.finish(parameter, context, overwrite)

    def _notice_stock_wrapper(self, ours: str, problem: str) -> None:
        """Warns once that Keras's loss scaler has `problem`, and recommends the class `ours`."""
        if not self._declared.warned_of_wrapper:
            self._declared.warned_of_wrapper = True
            warnings.warn(
                f"{type(self).__name__} was wrapped in Keras's own LossScaleOptimizer, as "
                f"`compile` does under `mixed_float16`. That {problem}. Fix: "
                f"`model.compile(optimizer={ours}(optimizer), ...)`.",
                stacklevel=2,
            )


class _Declared:
    """An optimizer's bookkeeping, in an object so that Keras does not track or save it."""

    def __init__(self) -> None:
        #: For each declared argument of the rule, whether it is a flag rather than a number.
        self.is_flag: dict[str, bool] = {}
        self.warned_of_wrapper = False
