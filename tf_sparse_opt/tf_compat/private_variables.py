"""Variables that are no part of a model, such as a backlog's. It rests on private names.

A traced function may use them, so exports must hold them too. There they have their initial values,
which are called *blank*.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.tf_compat import tf_private


class PrivateVariable(ResourceVariable):
    """A variable that is used only through its handle, and that exports see blank.

    No strategy mirrors it. Its first `free_axes` axes may change in size.
    """

    def __init__(
        self, blank: Tensor, name: str, stays_in_place: bool = False, free_axes: int = 1
    ) -> None:
        shape = [*[None] * free_axes, *blank.shape[free_axes:]]
        super().__init__(blank, trainable=False, name=name, shape=shape)
        self.blank, self.stand_in = blank, _StandIn(self.handle, blank)
        self.stays_in_place = stays_in_place
        # A loop makes a gradient of zeros for every variable that it uses, and a branch around the
        # loop fails on one whose size may change. Neither does for a handle with a second entry.
        entries = self.handle._handle_data.shape_and_type
        entries.append(entries[0])

    def _read_variable_op(self, no_copy: bool = False) -> Tensor:
        return self.blank

    def declare_use(self) -> None:
        """Declares that the function being traced uses it, so that it can be frozen or saved."""
        if tf.inside_function():
            self.stand_in.is_declared = True
            tf.compat.v1.get_default_graph().watch_variable(self.stand_in)


class _StandIn:
    """Takes a private variable's place in a function's list of variables.

    It has what freezing needs. Since it is no variable, Keras's export leaves it out.
    """

    def __init__(self, handle: Tensor, blank: Tensor) -> None:
        self.handle, self.numpy = handle, blank.numpy
        self.shape, self.dtype = blank.shape, blank.dtype
        #: Whether a function has been traced with the variable; and whether one is being saved.
        self.is_declared = self.is_being_saved = False

    @property
    def trainable(self) -> bool:
        """False. TensorFlow asks when it calls the function in another's trace, as saving does."""
        self.is_being_saved |= tf_private.in_saved_model()
        return False


def export_with(variable: Any, find: Callable[[], Iterable[PrivateVariable]]) -> None:
    """Lets a signature that was traced before saving began be saved along with the variable.

    `find` gives the private variables that such a signature may use. The SavedModel gets blank ones
    in place of those that it does use.
    """
    variable._trackable_children = _Children(find)


class _Children:
    """Replaces a variable's `_trackable_children`, and gives the blank private variables."""

    def __init__(self, find: Callable[[], Iterable[PrivateVariable]] = tuple) -> None:
        self._find = find

    def __call__(self, save_type: Any = "checkpoint", **_: Any) -> dict[str, _Blank]:
        children = {}
        for place, private in enumerate(self._find() if save_type == "savedmodel" else ()):
            if private.stand_in.is_being_saved:
                private.stand_in.is_being_saved = False
                children[f"_blank_{place}"] = _Blank(private)
        return children

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Children, ()  # A copy of the variable has no private variables.


class _Blank(tf.saved_model.experimental.TrackableResource):
    """A blank private variable in a SavedModel.

    It is a resource, since loading restores no variable that is the child of another.
    """

    def __init__(self, private: PrivateVariable) -> None:
        super().__init__()
        self._resource_handle, self._value = private.handle, private.stand_in.numpy()
        parts = "tso", private.name.removesuffix(":0"), self._value.dtype, *self._value.shape
        self._shared_name = "_".join(map(str, parts))

    def _create_resource(self) -> Tensor:
        shape, dtype = [None, *self._value.shape[1:]], tf.as_dtype(self._value.dtype)
        return tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=self._shared_name)

    def _initialize(self) -> Any:
        return tf.raw_ops.AssignVariableOp(resource=self.resource_handle, value=self._value)
