"""Building skeletons: the model and the optimizer of a `.keras` file's config, without values.

The *target* is the live model that the warm start loads. It supplies the user's own classes.
"""

from __future__ import annotations

import copy
import inspect
import itertools
import json
import random
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import HOST
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.optimizers.row_access import all_optimizers
from tf_sparse_opt.state.models import is_table
from tf_sparse_opt.tf_compat import hollow_variables
from tf_sparse_opt.warm_starting.keras_archive import Archive

_Result = TypeVar("_Result")


def in_isolation(work: Callable[[], _Result], target: keras.Model) -> _Result:
    """Calls `work` so that new variables take no memory, and Keras knows the target's classes.

    The call runs in a new thread. Keras keeps its name counters, its seed generator and its safe
    mode for each thread, as TensorFlow does its strategy. So `work` neither sees nor changes those
    of the caller.
    """
    known = _custom_objects(target) | keras_private.custom_objects_in_scope()
    policy, random_state = keras.config.dtype_policy(), random.getstate()

    def isolated() -> _Result:
        keras.config.set_dtype_policy(policy)
        with keras.saving.custom_object_scope(known), tf.device(HOST), hollow_variables.creating():
            return work()

    try:
        # The warnings would be about a model that the user never sees.
        with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
            warnings.simplefilter("ignore")
            return thread.submit(isolated).result()
    finally:
        random.setstate(random_state)  # Each new initializer has drawn a seed from `random`.


def _custom_objects(target: keras.Model) -> dict[str, Any]:
    """Returns the user's own classes and functions in a model, by their registered names."""
    optimizer = getattr(target, "optimizer", None)
    objects = [*keras_private.all_layers(target), *(all_optimizers(optimizer) if optimizer else ())]
    held = [*objects, *(value for each in objects for value in vars(each).values())]
    found: list[Any] = [x for x in held if inspect.isfunction(x)]
    found += [kind for x in held for kind in type(x).__mro__[::-1] if hasattr(kind, "get_config")]
    own = (x for x in found if not (x.__module__ or "").startswith("keras."))
    return {keras.saving.get_registered_name(x): x for x in own}


def model_of(archive: Archive, target: keras.Model) -> keras.Model:
    """Builds the skeleton of the saved model, not compiled.

    In a functional or sequential model, a layer that cannot be made from its config is replaced by
    a `StandIn`.
    """
    config = copy.deepcopy(archive.config)
    for each in _dicts_in(config):
        each.pop("compile_config", None)
    try:
        try:
            model = keras_private.model_from_config(json.dumps(config), {})
        except Exception:
            stand_ins = _put_stand_ins(config)
            model = keras_private.model_from_config(json.dumps(config), stand_ins)
    except Exception as error:
        raise ValueError(
            f"The model in '{archive.path}', a {config.get('class_name')}, cannot be made from its "
            "config; the error above says why. Declare its classes with "
            "`keras.saving.custom_object_scope`, or load the file with `keras.saving.load_model` "
            "and pass that model as the source."
        ) from error
    twins = keras_private.all_layers(target)
    for layer in keras_private.all_layers(model):
        if keras_private.graph_of(layer) is None:
            alike = [each for each in twins if type(each) is type(layer)]
            _build_like(layer, max(alike, key=lambda x: x.name == layer.name, default=None))
    return model


def _build_like(layer: keras.Layer, twin: keras.Layer | None) -> None:
    """Builds a layer and its sublayers, where Keras has not, with the shapes of `twin`.

    `twin` is the target's layer of the same class, or None. Keras builds a subclassed model by
    calling it on floats, and gives up if a layer needs integers or strings. The shapes need not be
    the saved ones, since only the number and the roles of the variables count.
    """
    if not layer.built and isinstance(layer, keras.layers.Embedding):
        layer.build(None)
    elif not layer.built and twin is not None and twin.built:
        layer.build_from_config(twin.get_build_config())
        if not layer.built and is_table(twin):
            layer.build(None)
    inner, others = keras_private.sublayers(layer), keras_private.sublayers(twin) if twin else []
    if list(map(type, inner)) == list(map(type, others)):
        for pair in zip(inner, others, strict=True):
            _build_like(*pair)


def optimizer_of(archive: Archive) -> keras.Optimizer:
    """Returns the skeleton of the optimizer with which the model was compiled, not yet built."""
    config = copy.deepcopy(archive.config["compile_config"]["optimizer"])
    # The class of a saved schedule may be unknown here. Schedules have no state, so any will do.
    for each in _dicts_in(config):
        if isinstance(each.get("learning_rate"), dict):
            schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
            each["learning_rate"] = keras.saving.serialize_keras_object(schedule)
    optimizer = keras.optimizers.get(keras.saving.deserialize_keras_object(config))
    is_wrapped = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if "optimizer/inner_optimizer" in archive.groups and not is_wrapped:
        return keras.optimizers.LossScaleOptimizer(optimizer)  # As `compile` does for float16.
    return optimizer


def _dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    """Yields every dict in a JSON value, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _dicts_in(each)


class StandIn(keras.Layer):
    """A layer without weights that replaces one which cannot be made from its config.

    It can only be called symbolically. `outputs` has, for each call, the shape and the dtype of
    each output, so that the layers after it can be built.
    """

    def __init__(self, outputs: list[list[Any]], name: str) -> None:
        super().__init__(name=name)
        self._outputs_of_calls = itertools.cycle(outputs)  # A `Sequential` may call it anew.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return keras.Operation.symbolic_call(self, *args, **kwargs)

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        specs = next(self._outputs_of_calls)
        outputs = [keras.KerasTensor(shape, dtype) for shape, dtype in specs]
        return outputs if len(outputs) > 1 else outputs[0]


def _put_stand_ins(model: dict[str, Any]) -> dict[str, Any]:
    """Replaces each layer that cannot be made by a `StandIn`, in a model's config, in place.

    Returns the custom objects that are needed to load the changed config.
    """
    classes, layers = dict[str, Any](), model["config"].get("layers", [])
    for position, layer in enumerate(layers):
        classes |= _put_stand_ins(layer)
        try:
            keras_private.model_from_config(json.dumps(layer), classes)
        except Exception:
            # The paths of groups contain class names, so the stand-in's class keeps that name.
            kind, name = layer["class_name"], layer["config"]["name"]
            classes[key := f"stand-in>{kind}"] = type(kind, (StandIn,), {})
            outputs = _output_specs(name, model["config"], layers[position + 1 :])
            layer.update(module=None, registered_name=key, build_config=None)
            layer["config"] = {"name": name, "outputs": outputs}
    return classes


def _output_specs(name: str, model: dict[str, Any], later: list[dict[str, Any]]) -> list[list[Any]]:
    """Returns the shape and dtype of each output of each call of the layer `name`.

    They are read from the inputs of other layers in the config `model`; `later` are the layers that
    follow this one. An output that the config does not describe is taken to be a float32 vector.
    """
    if "output_layers" not in model:  # The model is a `Sequential`.
        shape = (later[0].get("build_config") or {}).get("input_shape") if later else None
        return [[[shape or [None], "float32"]]]
    known = {}
    for each in _dicts_in([layer.get("inbound_nodes") for layer in model["layers"]]):
        if "keras_history" in each and each["keras_history"][0] == name:
            known[tuple(each["keras_history"][1:])] = [each["shape"], each["dtype"]]
    ends = keras.tree.flatten(model["output_layers"])
    for start in range(0, len(ends), 3):
        if ends[start] == name:
            known.setdefault(tuple(ends[start + 1 : start + 3]), [[None], "float32"])
    calls, count = (1 + max((key[axis] for key in known), default=0) for axis in (0, 1))
    return [[known.get((c, i), [[None], "float32"]) for i in range(count)] for c in range(calls)]
