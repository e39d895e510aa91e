"""The public names of the releases, and their arguments.

A name, or an optional argument after the others, may be added. Nothing here may go, and a default
changes only with an upgrade step in CHANGELOG.md.
Signatures are written as lambdas. What goes through `*args` and `**kwargs` is checked by calls.
"""

import functools
import importlib
import inspect
from inspect import Parameter

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support import harness

# fmt: off
OPTIMIZERS = {
    "SGD": lambda learning_rate=0.01, momentum=0.0, nesterov=False, **kwargs: ...,
    "Adagrad": lambda learning_rate=0.001, initial_accumulator_value=0.1, epsilon=1e-7,
        **kwargs: ...,
    "RowwiseAdagrad": lambda learning_rate=0.001, initial_accumulator_value=0.0, epsilon=1e-7,
        **kwargs: ...,
    "RMSprop": lambda learning_rate=0.001, rho=0.9, momentum=0.0, epsilon=1e-7, centered=False,
        **kwargs: ...,
    "Adam": lambda learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False,
        **kwargs: ...,
    "AdamW": lambda learning_rate=0.001, weight_decay=0.004, beta_1=0.9, beta_2=0.999,
        epsilon=1e-7, amsgrad=False, **kwargs: ...,
    "RowwiseAdam": lambda learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7,
        **kwargs: ...,
    "LazyAdam": lambda learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7, amsgrad=False,
        name="LazyAdam", **kwargs: ...,
    "Adadelta": lambda learning_rate=0.001, rho=0.95, epsilon=1e-7, **kwargs: ...,
    "Adamax": lambda learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7, **kwargs: ...,
    "Lion": lambda learning_rate=0.001, beta_1=0.9, beta_2=0.99, **kwargs: ...,
    "Nadam": lambda learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7, **kwargs: ...,
    "Ftrl": lambda learning_rate=0.001, learning_rate_power=-0.5, initial_accumulator_value=0.1,
        l1_regularization_strength=0.0, l2_regularization_strength=0.0,
        l2_shrinkage_regularization_strength=0.0, beta=0.0, **kwargs: ...,
    "NovoGrad": lambda learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-7,
        weight_decay=0.0, grad_averaging=False, amsgrad=False, name="NovoGrad", **kwargs: ...,
}
NAMES = {
    **OPTIMIZERS,
    "LossScaleOptimizer": lambda inner_optimizer, initial_scale=32768.0, dynamic_growth_steps=2000,
        name=None, **kwargs: ...,
    "SplitOptimizer": lambda tables, dense, select=None, *, loss_scale_factor=None, name=None: ...,
    "CheckpointManager": lambda model, directory, max_to_keep=2, optimizer=None: ...,
    "Publisher": lambda model, directory, quantize=None, update_signature=False, *,
        input_signature=None: ...,
    "callbacks.IncrementalCheckpoint": lambda directory, save_freq="epoch", max_to_keep=2: ...,
    "distribute.MirroredStrategy": lambda devices=None, cross_device_ops=None: ...,
    "distribute.MultiWorkerMirroredStrategy": lambda cluster_resolver=None,
        communication_options=None: ...,
    "ColumnSlices": lambda values, indices: ...,
    "audit": lambda model, x, y=None, callbacks=None: ...,
    "convert": lambda model, idle_rows=None: ...,
    "fused_available": lambda: ...,
    "gather": lambda variable, indices, axis=0: ...,
    "resize": lambda model, rows, optimizer=None: ...,
    "warm_start": lambda model, source, save=None, rename=None, optimizer=None: ...,
    "layers.Embedding": lambda *, placement="replicated", **kwargs: ...,
    "layers.EmbeddingBag": lambda *, combiner="mean", **kwargs: ...,
    "layers.KeyedEmbedding": lambda capacity, output_dim, embeddings_initializer="uniform", *,
        key_dtype="int64", min_count=1, evict="lru", max_idle_steps=None, mask_key=None, seed=None,
        placement="replicated", admit=True, **kwargs: ...,
    "layers.KeyedEmbeddingBag": lambda *, combiner="mean", **kwargs: ...,
    "layers.PartialFC": lambda num_classes, sample_rate=0.1, *, logits="plain", scale=None,
        margin=None, centers_initializer="random_normal", chunk_size=8192, seed=None,
        placement="replicated", **kwargs: ...,
    "layers.SampledSoftmax": lambda table, num_sampled, sampler="uniform", *, chunk_size=8192,
        seed=None, **kwargs: ...,
    **{f"legacy.{name}": signature for name, signature in OPTIMIZERS.items()},
    "legacy.Ftrl": lambda **kwargs: ...,
    "legacy.Lion": lambda learning_rate=0.0001, beta_1=0.9, beta_2=0.99, **kwargs: ...,
    "legacy.LossScaleOptimizer": lambda inner_optimizer, dynamic=True, initial_scale=None,
        dynamic_growth_steps=None: ...,
    "legacy.layers.Embedding": lambda **kwargs: ...,
    "legacy.layers.EmbeddingBag": lambda input_dim, output_dim, embeddings_initializer="uniform",
        embeddings_regularizer=None, embeddings_constraint=None, mask_zero=False, combiner="sum",
        **kwargs: ...,
}

KERAS_3_METHODS = {
    "apply": lambda self, grads, trainable_variables=None: ...,
    "apply_gradients": lambda self, grads_and_vars: ...,
    "finalize_variable_values": lambda self, var_list: ...,
    "flush": lambda self: ...,
    "get_slot": lambda self, variable, name: ...,
    "reset_rows": lambda self, variable, ids: ...,
    "get_config": lambda self: ...,
    "scale_loss": lambda self, loss: ...,
}
KERAS_2_METHODS = {
    "apply_gradients": lambda self, grads_and_vars, name=None,
        experimental_aggregate_gradients=True: ...,
    "finalize_variable_values": lambda self, var_list: ...,
    "get_config": lambda self: ...,
    "minimize": lambda self, loss, var_list, grad_loss=None, name=None, tape=None: ...,
    "scale_loss": lambda self, loss: ...,
}
EXCLUSION = {"exclude_from_weight_decay": lambda self, var_list=None, var_names=None: ...}
ROWS = {"assign_rows": lambda self, ids, values=None: ...}
KEYS = {
    "items": lambda self: ...,
    "assign": lambda self, keys, values: ...,
    "remove": lambda self, keys: ...,
    "stats": lambda self: ...,
    "from_lookup": lambda lookup, embedding, **arguments: ...,
}
SCALING = {
    "exclude_from_weight_decay": lambda self, **kwargs: ...,
    "get_scaled_loss": lambda self, loss: ...,
    "get_unscaled_gradients": lambda self, grads: ...,
}
METHODS = {
    **dict.fromkeys(OPTIMIZERS, KERAS_3_METHODS | EXCLUSION | {
        "build": lambda self, variables: ...,
    }),
    **dict.fromkeys((f"legacy.{name}" for name in OPTIMIZERS), KERAS_2_METHODS | EXCLUSION | {
        "_resource_apply_sparse": lambda self, grad, var, indices, apply_state=None: ...,
    }),
    "LossScaleOptimizer": KERAS_3_METHODS | SCALING | {"build": lambda self, var_list: ...},
    "SplitOptimizer": KERAS_3_METHODS | EXCLUSION | {"build": lambda self, variables: ...},
    "legacy.LossScaleOptimizer": KERAS_2_METHODS | SCALING,
    "layers.Embedding": ROWS,
    "layers.KeyedEmbedding": KEYS,
    "layers.KeyedEmbeddingBag": KEYS | {"call": lambda self, keys, weights=None: ...},
    "layers.EmbeddingBag": ROWS | {"call": lambda self, ids, weights=None: ...},
    "legacy.layers.EmbeddingBag": {"call": lambda self, indices, weights=None: ...},
    "layers.PartialFC": ROWS | {
        "assign_kernel": lambda self, kernel: ...,
        "call": lambda self, features, labels, training=False: ...,
        "top_k": lambda self, features, k=1: ...,
    },
}
# fmt: on

#: The keywords of every optimizer: the default, and another value.
SHARED = {
    "weight_decay": (None, 0.25),
    "clipnorm": (None, 0.5),
    "clipvalue": (None, 0.5),
    "global_clipnorm": (None, 0.5),
    "use_ema": (False, True),
    "ema_momentum": (0.99, 0.75),
    "ema_overwrite_frequency": (None, 3),
    "loss_scale_factor": (None, 4.0),
    "gradient_accumulation_steps": (None, 2),
    "idle_rows": ("auto", "update"),
    "fused": (None, False),
    "l2": (0.0, 0.125),
    "master_weights": (False, True),
}
#: What follows an optimizer's own arguments by position on Keras 3, unless it has `name` itself.
KERAS_3_TAIL = [
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "ema_momentum",
    "ema_overwrite_frequency",
    "loss_scale_factor",
    "gradient_accumulation_steps",
    "name",
]

#: Saved files name a class by its module, and by the name that it is registered under.
MODULES = {
    "layers.embedding": ["Embedding"],
    "layers.embedding_bag": ["EmbeddingBag"],
    "layers.keyed_embedding": ["KeyedEmbedding", "KeyedEmbeddingBag"],
    "layers.partial_fc": ["PartialFC"],
    "layers.top_k": ["PartialFCTopK"],
    "optimizers.family": list(OPTIMIZERS),
    "optimizers.loss_scale_optimizer": ["LossScaleOptimizer"],
    "optimizers.split_optimizer": ["SplitOptimizer"],
    "legacy.family": list(OPTIMIZERS),
    "legacy.layers": ["Embedding", "EmbeddingBag"],
    "legacy.loss_scale_optimizer": ["LossScaleOptimizer"],
}


def find(dotted):
    return functools.reduce(getattr, dotted.split("."), tso)


def parameters(function):
    return dict(inspect.signature(function).parameters)


def breaks(released, current):
    """The arguments by which a call that fits `released` could fail, or mean something else."""
    old, new = parameters(released), parameters(current)

    def facts(among, name):
        kind, default = among[name].kind, among[name].default
        place = None if kind is Parameter.KEYWORD_ONLY else list(among).index(name)
        return kind, place, default, type(default)

    broken = []
    for name, parameter in old.items():
        if parameter.kind is Parameter.VAR_KEYWORD:
            kept = any(each.kind is Parameter.VAR_KEYWORD for each in new.values())
        else:
            kept = name in new and facts(new, name) == facts(old, name)
        if not kept:
            broken.append(name)
    gathering = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
    required = [n for n, p in new.items() if p.default is p.empty and p.kind not in gathering]
    return broken + [name for name in required if name not in old]


@pytest.mark.parametrize(
    "current, broken",
    [
        (lambda a, b=1, *, c=2, **kwargs: ..., []),
        (lambda a, b=1, new=0, *args, newer=0, c=2, **others: ..., []),
        (lambda a, *, c=2, **kwargs: ..., ["b"]),
        (lambda x, b=1, *, c=2, **kwargs: ..., ["a", "x"]),
        (lambda a, new=0, b=1, *, c=2, **kwargs: ..., ["b"]),
        (lambda a, *, b=1, c=2, **kwargs: ..., ["b"]),
        (lambda a, b=True, *, c=3, **kwargs: ..., ["b", "c"]),
        (lambda a, b=1, *, c=2, new, **kwargs: ..., ["new"]),
        (lambda a, b=1, *, c=2: ..., ["kwargs"]),
    ],
)
def test_the_check_allows_additions_and_nothing_else(current, broken):
    assert breaks(lambda a, b=1, *, c=2, **kwargs: ..., current) == broken


@pytest.mark.parametrize("dotted", NAMES)
def test_a_name_is_exported_with_its_arguments(dotted):
    module, _, name = f"tf_sparse_opt.{dotted}".rpartition(".")
    assert name in importlib.import_module(module).__all__
    found = find(dotted)
    current = functools.partial(found.__init__, None) if isinstance(found, type) else found
    assert breaks(NAMES[dotted], current) == []


def test_the_layers_are_exported():
    assert "layers" in tso.__all__ and "layers" in tso.legacy.__all__


@pytest.mark.parametrize("name", [*OPTIMIZERS, "LossScaleOptimizer", "SplitOptimizer"])
def test_an_optimizer_is_also_in_optimizers(name):
    assert "optimizers" in tso.__all__ and name in tso.optimizers.__all__
    assert getattr(tso.optimizers, name) is getattr(tso, name)


@pytest.mark.parametrize("dotted", METHODS)
def test_the_methods_of_a_class(dotted):
    kind = find(dotted)
    broken = {name: breaks(old, getattr(kind, name)) for name, old in METHODS[dotted].items()}
    assert {name: arguments for name, arguments in broken.items() if arguments} == {}


def own_defaults(front, name):
    signature = NAMES["legacy." * front.is_legacy + name] if name == "Lion" else OPTIMIZERS[name]
    return {n: p.default for n, p in parameters(signature).items() if n != "kwargs"}


def setting(optimizer, name):
    """An argument as the optimizer took it. Keras 2's config leaves out clipping that is off."""
    config = optimizer.get_config()
    return config[name] if name in config else getattr(optimizer, name)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_keywords_of_an_optimizer(front, name):
    kind = getattr(front.ours, name)
    defaults = {key: default for key, (default, _) in SHARED.items()} | own_defaults(front, name)
    plain = kind()
    assert {key: setting(plain, key) for key in defaults} == pytest.approx(defaults)
    others = own_defaults(front, name) | {key: other for key, (_, other) in SHARED.items()}
    for key, value in (others | {"name": "mine"}).items():
        assert setting(kind(**{key: value}), key) == pytest.approx(value), key


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("clipping", ["clipnorm", "clipvalue", "global_clipnorm"])
def test_the_positions_of_an_optimizer(front, name, clipping):
    """Keras takes one kind of clipping at a time."""
    own = own_defaults(front, name)
    order = list(own)
    if front.is_legacy and name == "Ftrl":
        order.insert(5, "name")
    elif "name" not in own:
        order += ["name"] if front.is_legacy else [key for key in KERAS_3_TAIL if key not in own]
    values = {key: None if "clip" in key else other for key, (_, other) in SHARED.items()}
    values |= {key: value or (i + 1) / 64 for i, (key, value) in enumerate(own.items())}
    values |= {key: True for key, value in own.items() if value is False}
    values |= {clipping: 0.5, "name": "mine"}
    expected = {key: values[key] for key in order}
    optimizer = getattr(front.ours, name)(*expected.values())
    assert {key: setting(optimizer, key) for key in order} == pytest.approx(expected)


def test_an_embedding_takes_the_arguments_of_the_stock_layer(front):
    ours, stock = front.ours.layers.Embedding, front.keras.layers.Embedding
    assert issubclass(ours, stock)
    for args, kwargs in [
        ((7, 3, "ones"), {}),
        ((), {"input_dim": 7, "output_dim": 3, "mask_zero": True, "dtype": "float16"}),
    ]:
        expected = stock(*args, name="mine", **kwargs).get_config()
        config = ours(*args, name="mine", **kwargs).get_config()
        assert {key: config[key] for key in expected} == expected


def test_an_embedding_bag_takes_the_arguments_of_an_embedding(front):
    layers = front.ours.layers
    assert issubclass(layers.EmbeddingBag, layers.Embedding)
    expected = layers.Embedding(7, 3, "ones", mask_zero=True, name="mine").get_config()
    expected.pop("batch_input_shape", None)  # Keras 2 makes it up, and Addons' layer has none.
    for combiner in ("sum", "mean", "sqrtn"):
        bag = layers.EmbeddingBag(7, 3, "ones", mask_zero=True, name="mine", combiner=combiner)
        config = bag.get_config()
        assert {key: config[key] for key in expected} == expected
        assert bag.combiner == config["combiner"] == combiner


def test_the_classes_are_those_of_keras(front):
    for name in OPTIMIZERS:
        assert issubclass(getattr(front.ours, name), front.stock.Optimizer)
    assert issubclass(front.ours.LossScaleOptimizer, front.keras.mixed_precision.LossScaleOptimizer)


def test_the_attributes_of_the_optimizers(front):
    inner = front.ours.SGD(0.5)
    optimizer = front.ours.LossScaleOptimizer(inner, initial_scale=8.0)
    optimizer.scale_loss(1.0)
    optimizer.apply_gradients([(tf.ones(1), front.variable([1.0]))])
    assert optimizer.inner_optimizer is inner
    assert float(optimizer.loss_scale if front.is_legacy else optimizer.dynamic_scale) == 8
    assert int(optimizer.skipped_steps) == 0
    for each in (optimizer, inner):
        assert (int(each.iterations), float(each.learning_rate)) == (1, 0.5)


def test_the_attributes_of_a_split_optimizer():
    tables, dense = tso.SGD(0.5), tso.SGD(0.25)
    optimizer = tso.SplitOptimizer(tables, dense, ["items"])
    assert (optimizer.tables, optimizer.dense, optimizer.select) == (tables, dense, ["items"])
    assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (0, 0.25)


def test_the_attributes_of_the_layers_and_of_column_slices():
    head = tso.layers.PartialFC(5, name="mine", dtype="float64")
    head.build((None, 3))
    assert (head.name, head.centers.shape, head.centers.dtype) == ("mine", (5, 3), "float64")
    columns = tso.ColumnSlices([[1.0]], [2])
    assert (columns.values.numpy().tolist(), columns.indices.numpy().tolist()) == ([[1]], [2])


def test_the_attributes_of_a_finding():
    model = harness.table_model(harness.KERAS_3, 70_000)
    model.compile(tso.SGD(idle_rows="update"), "mse")
    findings = tso.audit(model, np.zeros((1, 2), np.int32), np.zeros((1, 1)))
    assert isinstance(findings, list)
    expected = {"variable": str, "cause": str, "fix": str, "bytes_per_step": int}
    assert {name: type(getattr(findings[0], name)) for name in expected} == expected


@pytest.mark.parametrize("module", MODULES)
def test_the_modules_and_names_that_saved_files_record(module):
    front = harness.LEGACY if module.startswith("legacy") else harness.KERAS_3
    for name in MODULES[module]:
        kind = getattr(importlib.import_module(f"tf_sparse_opt.{module}"), name)
        # New files record `__module__`, and the first release must find the class there too.
        assert kind.__module__ == f"tf_sparse_opt.{module}"
        registered = f"tf_sparse_opt{'.legacy' * front.is_legacy}>{name}"
        assert front.keras.saving.get_registered_name(kind) == registered
        assert front.keras.saving.get_registered_object(registered) is kind


def test_all_of_keras_optimizers_is_there():
    from tf_sparse_opt.optimizers.schedules import CosineDecay

    assert CosineDecay is keras.optimizers.schedules.CosineDecay
    for name in (name for name in dir(keras.optimizers) if not name.startswith("_")):
        is_ours = name in (*tso.optimizers.__all__, "get")
        assert (getattr(tso.optimizers, name) is getattr(keras.optimizers, name)) != is_ours
    assert type(tso.optimizers.get("adam")) is tso.Adam
