"""A skeleton: the model or optimizer that a `.keras` file's config describes, without values."""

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
    """Calls `work` where new variables are hollow, and Keras knows the classes of `target`.

    Keras keeps its name counters, its seed generator and its safe mode for each thread, as
    TensorFlow does its strategy. So a new thread neither sees nor changes those of the caller.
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
        random.setstate(random_state)  # Each new initializer draws its seed from there.


def _custom_objects(target: keras.Model) -> dict[str, Any]:
    """The user's own classes and functions in a model: layers, activations and the like."""
    optimizer = getattr(target, "optimizer", None)
    objects = [*keras_private.all_layers(target), *(all_optimizers(optimizer) if optimizer else ())]
    held = [*objects, *(value for each in objects for value in vars(each).values())]
    found: list[Any] = [x for x in held if inspect.isfunction(x)]
    found += [kind for x in held for kind in type(x).__mro__[::-1] if hasattr(kind, "get_config")]
    own = (x for x in found if not (x.__module__ or "").startswith("keras."))
    return {keras.saving.get_registered_name(x): x for x in own}


def model_of(archive: Archive, target: keras.Model) -> keras.Model:
    """A layer of a functional or sequential model that cannot be made gets a stand-in."""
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
    """Builds the layers that wait for a first call, with the shapes of those in the target.

    Keras tries that call with floats, and gives up if a layer wants keys or strings. The shapes
    need not be the saved ones, since only the number and the roles of the variables count.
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
    """The optimizer of a model that was compiled, not yet built."""
    config = copy.deepcopy(archive.config["compile_config"]["optimizer"])
    for each in _dicts_in(config):  # No schedule has state, and the saved one may be unknown here.
        if isinstance(each.get("learning_rate"), dict):
            schedule = keras.optimizers.schedules.ExponentialDecay(1.0, 1, 1.0)
            each["learning_rate"] = keras.saving.serialize_keras_object(schedule)
    optimizer = keras.optimizers.get(keras.saving.deserialize_keras_object(config))
    is_wrapped = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    if "optimizer/inner_optimizer" in archive.groups and not is_wrapped:
        return keras.optimizers.LossScaleOptimizer(optimizer)  # As `compile` does for float16.
    return optimizer


def _dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for each in value if isinstance(value, list) else ():
        yield from _dicts_in(each)


class StandIn(keras.Layer):
    """Has no weights, and gives tensors of the shapes that the next layers got."""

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
    """Changes the config of a model in place. Returns the classes that it then needs."""
    classes, layers = dict[str, Any](), model["config"].get("layers", [])
    for position, layer in enumerate(layers):
        classes |= _put_stand_ins(layer)
        try:
            keras_private.model_from_config(json.dumps(layer), classes)
        except Exception:
            # The file's paths have the names of classes in them, so a stand-in keeps that name.
            kind, name = layer["class_name"], layer["config"]["name"]
            classes[key := f"stand-in>{kind}"] = type(kind, (StandIn,), {})
            outputs = _output_specs(name, model["config"], layers[position + 1 :])
            layer.update(module=None, registered_name=key, build_config=None)
            layer["config"] = {"name": name, "outputs": outputs}
    return classes


def _output_specs(name: str, model: dict[str, Any], later: list[dict[str, Any]]) -> list[list[Any]]:
    """For each call of a layer, the shape and dtype of each output as far as the config tells."""
    if "output_layers" not in model:  # It is sequential.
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
