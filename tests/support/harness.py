"""Runs any optimizer through either front end, on any path, from NumPy gradients.

A gradient here is an array, None, or a tuple `(values, indices, axis)`.
"""

import contextlib
import os
from dataclasses import dataclass
from typing import Any
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf_sparse_opt as tso
from support import reference
from tf_sparse_opt.frontend.signatures.base import Signature
from tf_sparse_opt.storage import variables
from tf_sparse_opt.tf_compat import compiled_calls

RATE = 0.0625
DEVICES = ["CPU"] + ["GPU"] * bool(tf.config.list_physical_devices("GPU"))


@dataclass(frozen=True)
class Front:
    name: str
    ours: Any
    keras: Any
    stock: Any

    def __str__(self):
        return self.name

    @property
    def is_legacy(self):
        return self.ours is tso.legacy

    def variable(self, value, dtype="float32", name=None, constraint=None):
        value = tf.cast(np.asarray(value), dtype)
        if self.is_legacy:
            return tf.Variable(value, name=name, constraint=constraint)
        variable = keras.Variable(value, dtype=dtype, name=name)
        variable.constraint = constraint
        return variable

    def state(self, optimizer):
        return optimizer.variables() if self.is_legacy else optimizer.variables

    def build(self, optimizer, variables):
        """Creates the state now. `tf.function` traces twice a function that creates variables."""
        if self.is_legacy:
            getattr(optimizer, "inner_optimizer", optimizer)._create_all_weights(variables)
        elif not optimizer.built:
            optimizer.build(variables)


KERAS_3 = Front("keras3", tso, keras, keras.optimizers)
LEGACY = Front("legacy", tso.legacy, tf_keras, tf_keras.optimizers.legacy)
FRONTS = [KERAS_3, LEGACY]


@dataclass(frozen=True)
class Path:
    name: str
    device: str = "CPU"
    traced: bool = True
    #: Whether it asks for the CUDA kernels.
    cuda: bool = False

    def __str__(self):
        return f"{'cuda_' * self.cuda}{self.name}{'' if self.traced else '_eager'}_{self.device}"

    @property
    def fused(self):
        return self.cuda or self.name == "fused"

    def compile(self, function):
        if not self.traced:
            return function
        return tf.function(function, jit_compile=self.name == "xla", autograph=False)

    @contextlib.contextmanager
    def scope(self):
        """A static path has the portable path's form on a GPU, outside compiled calls."""
        with contextlib.ExitStack() as patches:
            if self.name == "static":
                patches.enter_context(mock.patch.object(variables, "is_on_gpu", lambda _: True))
                patches.enter_context(
                    mock.patch.object(compiled_calls, "are_possible", lambda: False)
                )
            yield


FUSED, PORTABLE, XLA, STATIC = map(Path, ["fused", "portable", "xla", "static"])
FUSED_EAGER, PORTABLE_EAGER = Path("fused", traced=False), Path("portable", traced=False)
PATHS = [FUSED, *(Path(name, device) for device in DEVICES for name in ("portable", "xla"))]
EAGER_PATHS = [FUSED_EAGER, Path("static", traced=False)]
EAGER_PATHS += [Path("portable", device, traced=False) for device in DEVICES]
#: Where the CUDA kernels run, if anywhere: `make test-cuda` has a stand-in for a GPU.
CUDA_DEVICES = ["CPU"] if os.environ.get("TSO_CUDA") else DEVICES[1:]
PATHS += [Path(name, device, cuda=True) for device in CUDA_DEVICES for name in ("xla", "fused")]
EAGER_PATHS += [Path("fused", device, traced=False, cuda=True) for device in CUDA_DEVICES]
CUDA_PATHS = [path for path in PATHS + EAGER_PATHS if path.cuda]
each_cuda_path = pytest.mark.parametrize("path", CUDA_PATHS, ids=str)

OPTIMIZERS = [
    name
    for name in tso.__all__
    if isinstance(getattr(tso, name), type) and issubclass(getattr(tso, name), Signature)
]
CASES = [(name, arguments) for name in OPTIMIZERS for arguments in reference.RULES[name][1]]


def _each(cases):
    ids = [f"{name}{reference.RULES[name][1].index(arguments)}" for name, arguments in cases]
    return pytest.mark.parametrize("name, arguments", cases, ids=ids)


#: Parametrise a test over every kernel, or over one set of arguments for each optimizer.
each_case = _each(CASES)
each_optimizer = _each(list(dict(CASES).items()))


def fitting_on(device):
    """A GPU is the default where there is one. Its scope would also hold the datasets of `fit`."""
    return contextlib.nullcontext() if device == "GPU" else tf.device(device)


def sparse(values, indices, axis=0):
    return np.asarray(values, np.float64), np.asarray(indices, np.int64), axis


def random_sparse(rng, shape, count=6, axis=0, among=None):
    """A gradient with a repeated index, in which the last two indices are never touched."""
    indices = rng.integers(0, among or max(shape[axis] - 2, 1), count)
    indices[-1:] = indices[:1]
    return sparse(rng.normal(size=(*shape[:axis], count, *shape[axis + 1 :])), indices, axis)


def to_tensorflow(gradient, dtype, index_dtype="int64"):
    if not isinstance(gradient, tuple):
        return None if gradient is None else tf.cast(np.asarray(gradient, np.float64), dtype)
    values, indices, axis = gradient
    kind = tso.ColumnSlices if axis else tf.IndexedSlices
    return kind(tf.cast(values, dtype), tf.cast(indices, index_dtype))


def as_array(variable):
    return np.asarray(variable.numpy()).astype(np.float64)


class Run:
    """One optimizer on its own variables. `wrap` puts it inside another.

    Like the reference, it is lazy unless `idle_rows` says otherwise.

    On a traced path `step` builds the optimizer before it traces, unless `build_in_trace` is set.
    """

    def __init__(
        self,
        front,
        path,
        name,
        weights,
        learning_rate=RATE,
        dtype="float32",
        index_dtype="int64",
        constraint=None,
        wrap=lambda optimizer: optimizer,
        build_in_trace=False,
        idle_rows="skip",
        **arguments,
    ):
        self.front, self.path, self.dtype, self.index_dtype = front, path, dtype, index_dtype
        with tf.device(path.device):
            self.variables = [
                front.variable(w, dtype, f"w{i}", constraint) for i, w in enumerate(weights)
            ]
            self.optimizer = wrap(
                getattr(front.ours, name)(
                    learning_rate, fused=path.fused, idle_rows=idle_rows, **arguments
                )
            )
        self.function = path.compile(self.apply)
        self._builds = path.traced and not build_in_trace

    def build(self):
        with self.path.scope(), tf.device(self.path.device):
            self.front.build(self.optimizer, self.variables)
        self._builds = False
        return self

    def apply(self, gradients):
        self.optimizer.apply_gradients(list(zip(gradients, self.variables, strict=True)))

    def tensors(self, gradients):
        return [to_tensorflow(g, self.dtype, self.index_dtype) for g in gradients]

    def step(self, *gradients):
        if self._builds:
            self.build()
        with self.path.scope(), tf.device(self.path.device):
            self.function(self.tensors(gradients))
        return self

    def finalize(self):
        self.optimizer.finalize_variable_values(self.variables)

    @property
    def weights(self):
        return [as_array(variable) for variable in self.variables]

    def everything(self):
        """The weights, then all the optimizer's variables."""
        return self.weights + [as_array(v) for v in self.front.state(self.optimizer)]


def assert_close(actual, expected, dtype="float32", slack=1):
    tolerance = slack * {"float32": 2e-5, "float64": 1e-11}[dtype]
    for ours, theirs in zip(actual, expected, strict=True):
        scale = max(np.max(np.abs(theirs), initial=0), 1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale, equal_nan=False)


def assert_identical(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def check_against_reference(front, path, name, weights, steps, dtype="float32", **arguments):
    """Compares the weights after every step, and the averages at the end. Returns the run."""
    run = Run(front, path, name, weights, dtype=dtype, **arguments)
    for key in ("index_dtype", "build_in_trace"):
        arguments.pop(key, None)
    expected = reference.Reference(name, weights, RATE, front.is_legacy, **arguments)
    for gradients in steps:
        expected.step(gradients)
        assert_close(run.step(*gradients).weights, expected.weights, dtype)
    run.finalize()
    final = expected.averages if arguments.get("use_ema") else expected.weights
    assert_close(run.weights, final, dtype)
    return run


def all_operations(graph):
    """The ops of a graph and of every function that it calls."""
    yield from graph.get_operations()
    for function in graph._functions.values():
        inner = getattr(function, "graph", None)
        if inner is not None:
            yield from all_operations(inner)


def _is_in_place(tensor):
    """Whether it only passes between a variable and a CUDA kernel, which works in place.

    `make test-gpu-compile` shows that XLA makes no copy for it.
    """
    users = {op.type for op in tensor.consumers()} - {"Shape"}
    if tensor.op.type == "XlaCallModule":
        return users == {"AssignVariableOp"}
    return tensor.op.type == "ReadVariableOp" and users == {"XlaCallModule"}


def table_sized(graph, rows):
    """The ops of a graph that give a tensor with a dimension of the table's size."""
    return [
        f"{op.type} {op.name}"
        for op in all_operations(graph)
        for tensor in op.outputs
        if tensor.shape.rank and tensor.dtype != tf.resource
        if any(size and size >= rows for size in tensor.shape) and not _is_in_place(tensor)
    ]


def table_model(front, rows=50, width=4, layer=None, seed=0, **arguments):
    """Two ids in, one number out."""
    k, layer = front.keras, layer or front.ours.layers.Embedding
    initial = k.initializers.RandomUniform(-1, 1, seed=seed)
    return k.Sequential(
        [
            k.Input((2,), dtype="int32"),
            layer(rows, width, embeddings_initializer=initial, **arguments),
            k.layers.Flatten(),
            k.layers.Dense(1, kernel_initializer=k.initializers.GlorotUniform(seed=seed + 1)),
        ]
    )


def table_data(count=64, among=40, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, among, (count, 2)).astype(np.int32)
    return ids, np.sin(ids.sum(axis=1, keepdims=True)).astype(np.float32)


def train_step_graph(model, jit_compile=False, build_in_trace=False):
    if not build_in_trace:
        with model.distribute_strategy.scope():
            front = KERAS_3 if isinstance(model, keras.Model) else LEGACY
            front.build(model.optimizer, model.trainable_variables)
    step = tf.function(
        lambda data: model.distribute_strategy.run(model.train_step, (data,)),
        autograph=False,
        jit_compile=jit_compile,
    )
    return step.get_concrete_function(tuple(map(tf.constant, table_data(8)))).graph


def stored(variable):
    """What lies in a Keras variable's memory, whatever steps are pending."""
    return tf.raw_ops.ReadVariableOp(resource=variable.handle, dtype=variable.dtype).numpy()
