"""Saves and restores an optimizer's state in a `tf.train.Checkpoint`.

TensorFlow would match the variables by position alone, whichever optimizer wrote them. And for an
optimizer that is not built, it would hold them back where this package cannot see them. So the
restore is intercepted, and goes through the checks of saving.py.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.engine import step
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3 import weight_files
from tf_sparse_opt.keras3.private import COUNTER_CHILDREN, STOCK_CHILDREN, VARIABLES_CHILD
from tf_sparse_opt.optimizers import saving
from tf_sparse_opt.optimizers.layout import Layout
from tf_sparse_opt.storage.parameter import Parameter
from tf_sparse_opt.tf_compat import restores, tf_views
from tf_sparse_opt.tf_compat.restores import SavedObject

#: The rule is recorded in the name of a child, after this prefix. That child is the optimizer
#: itself and holds no value, so a restore's assertions pass whether or not a checkpoint has it.
_RULE = "_rule="


class CheckpointedState(saving.SavedState):
    """Mixin of `SparseOptimizer` that extends `SavedState` to `tf.train.Checkpoint`."""

    def _lookup_dependency(self, name: str, *args: Any) -> Any:
        if name == VARIABLES_CHILD or name in COUNTER_CHILDREN:
            return None  # TensorFlow then hands the child to `_deferred_dependencies`.
        return super()._lookup_dependency(name, *args)  # type: ignore[misc]

    @property
    def _deferred_dependencies(self) -> restores.Interceptor:
        """TensorFlow's queue of restores, with the list of variables sent to `_take_checkpoint`."""
        real = super()._deferred_dependencies  # type: ignore[misc]
        return restores.Interceptor(real, VARIABLES_CHILD, self._take_checkpoint)

    def _take_checkpoint(self, saved: SavedObject) -> None:
        """Loads the state of the optimizer that a checkpoint holds, or warns if it does not fit."""
        children = saved.children()
        variables = list(children[VARIABLES_CHILD].children().values())
        name = "".join(variables[0].variable_name.split("/")[-2:-1]) or None
        rule = next((key.removeprefix(_RULE) for key in children if key.startswith(_RULE)), "")
        is_stock = not children.keys().isdisjoint(STOCK_CHILDREN)
        counters = len(children.keys() & COUNTER_CHILDREN)
        roles = [] if is_stock else self._roles_in([v.variable_name for v in variables[counters:]])
        layout = Layout(rule, roles, [None] * len(roles), is_stock)
        if not self._check_rule(layout, name):
            return
        is_alike = (counters, roles) == (len(self._counters()), self._layout().roles)
        if self.built and is_alike and not is_stock:
            children[VARIABLES_CHILD].restore_into(keras_private.variable_list(self))
            self._note_loaded(saved.restore)
            return
        values = ((str(i), np.asarray(each.value())) for i, each in enumerate(variables))
        entries = dict(values) if self.built else weight_files.kept(values)
        layout.write(entries)
        if self._load(entries, saved.restore):
            mark = functools.partial(saved.mark_used, (children[VARIABLES_CHILD], *variables))
            mark(keras_private.own_variables(self))
            if self._waiting is not None:
                self._waiting.on_use = mark

    def _roles_in(self, names: Sequence[str]) -> list[str]:
        """Returns the role of each state variable, which is the end of its name.

        A role may contain underscores, so this optimizer's own roles are tried first. They are
        found by asking what state it would keep for a small float16 matrix.
        """
        optimizer: Any = self
        with tf.init_scope():
            matrix = Parameter("", tf_views.without_value((1, 1), tf.float16, "any", False))
        specs = step.state(matrix, optimizer._make_rule(), optimizer._options())
        known = sorted((spec.name for spec in specs), key=len, reverse=True)
        return [
            next((role for role in known if name.endswith(f"_{role}")), name.rpartition("_")[2])
            for name in names
        ]

    def _trackable_children(self, save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = dict(super()._trackable_children(save_type, **kwargs))  # type: ignore[misc]
        if save_type != "checkpoint":
            return children
        children[_RULE + self._layout().rule] = self
        if self._waiting is None:
            return children
        if not (own := self._waiting.children):  # A save asks twice, and needs the same objects.
            own[VARIABLES_CHILD] = _WaitingVariables(self.name, self._counters(), self._waiting)
            if Layout.of(self._waiting.entries).stock:
                own[STOCK_CHILDREN[0]] = tf.Module()  # Marks the new checkpoint as stock too.
        return children | own


class _WaitingVariables(tf.Module):
    """Represents the variable list of an optimizer whose loaded state waits for `build`.

    It creates variables for that state only when a checkpoint is saved.
    """

    def __init__(
        self, name: str, counters: list[keras.Variable], waiting: saving.WaitingState
    ) -> None:
        # Ordinary assignments would make `tf.Module` track these.
        self.__dict__.update(_prefix=name, _made=list(counters), _waiting=weakref.proxy(waiting))

    def _trackable_children(self, save_type: Any = "checkpoint", **_: Any) -> dict[str, Any]:
        entries, made = self._waiting.entries, self._made
        count, roles = sum(map(str.isdigit, entries)), Layout.of(entries).roles
        for i in range(len(made), count):
            name = f"{self._prefix}/waiting_{roles[i - count] if roles else i}"
            with tf.device(HOST):
                value = weight_files.read_whole(entries[str(i)])
                made.append(tf_views.unmirrored(value, name, trainable=False))
        self._waiting.on_use(made)
        return {str(i): variable for i, variable in enumerate(made)}
