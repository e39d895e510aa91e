"""Addons' wrappers and mixins give the same results on `legacy` as on Addons' own classes."""

import copy

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_addons as tfa

import tf_sparse_opt as tso

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tf_sparse_opt")
ADDONS = tfa.optimizers
IDS = np.arange(24).reshape(12, 2) ** 2 % 7
TARGETS = np.sin(IDS[:, :1])


def with_decay(kind, decay=0.125, **arguments):
    return ADDONS.extend_with_decoupled_weight_decay(kind)(decay, learning_rate=0.1, **arguments)


WRAPPERS = {
    "Lookahead": lambda kind, _: ADDONS.Lookahead(kind(0.1), sync_period=2, clipvalue=50.0),
    "SWA": lambda kind, _: ADDONS.SWA(kind(0.1), average_period=2),
    "MovingAverage": lambda kind, _: ADDONS.MovingAverage(kind(0.1), average_decay=0.5),
    "MultiOptimizer": lambda kind, model: ADDONS.MultiOptimizer(
        [(kind(0.1), model.layers[0]), (kind(0.01), model.layers[2])]
    ),
    "decay": lambda kind, _: with_decay(kind, exclude_from_weight_decay=["kernel"]),
    "nested": lambda kind, _: ADDONS.Lookahead(with_decay(kind), sync_period=2),
}
each_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


def kinds(name="Adagrad"):
    """Ours and theirs. Addons cannot add its decay to its own `LazyAdam`."""
    theirs = getattr(ADDONS, name, None) or getattr(tf.keras.optimizers.legacy, name)
    return getattr(tso.legacy, name), theirs


def compiled(kind, wrapper, outer=lambda optimizer: optimizer, **arguments):
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    dense = layers.Dense(1, kernel_constraint=tf.keras.constraints.MinMaxNorm(0, 0.5, rate=0.5))
    model = tf.keras.Sequential([layers.Embedding(9, 3, input_length=2), layers.Flatten(), dense])
    model.compile(outer(WRAPPERS[wrapper](kind, model)), "mse", **arguments)
    return model


def fit(model, targets=TARGETS):
    model.fit(IDS, targets, batch_size=4, shuffle=False, verbose=0)
    return model.get_weights() + model.optimizer.get_weights()


def assert_same(ours, theirs):
    for mine, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(mine, other, rtol=1e-4, atol=1e-5, equal_nan=False)


@each_wrapper
@pytest.mark.parametrize("eager", [False, True], ids=["traced", "eager"])
def test_fit(wrapper, eager):
    assert_same(*(fit(compiled(kind, wrapper, run_eagerly=eager)) for kind in kinds()))


@pytest.mark.parametrize(
    "name, wrapper", [("LazyAdam", "Lookahead"), ("LazyAdam", "SWA"), ("NovoGrad", "MovingAverage")]
)
def test_the_classes_of_addons(name, wrapper):
    assert_same(*(fit(compiled(kind, wrapper)) for kind in kinds(name)))


@pytest.mark.parametrize("wrapper", ["Lookahead", "decay"])
def test_xla(wrapper):
    ours, theirs = kinds()
    assert_same(fit(compiled(ours, wrapper, jit_compile=True)), fit(compiled(theirs, wrapper)))


@each_wrapper
def test_inside_the_loss_scale_optimizer_with_a_skipped_step(wrapper):
    targets = np.where(np.arange(12)[:, None] == 5, np.inf, TARGETS)
    scalers = tso.legacy.LossScaleOptimizer, tf.keras.mixed_precision.LossScaleOptimizer
    models = [compiled(kind, wrapper, s) for kind, s in zip(kinds(), scalers, strict=True)]
    ours, theirs = (fit(model, targets) for model in models)
    assert_same(ours[:-4], theirs)  # Ours ends with the scale and its counters.
    assert int(models[0].optimizer.skipped_steps) == 1


@pytest.mark.parametrize("wrapper", ["Lookahead", "MovingAverage", "decay"])
def test_a_deep_copy_and_a_checkpoint_go_on_training(wrapper, tmp_path):
    original, copied, restored = (compiled(tso.legacy.Adagrad, wrapper) for _ in range(3))
    fit(original), fit(copied)
    copied.compile(copy.deepcopy(copied.optimizer), "mse")
    original.save_weights(tmp_path / "run")
    restored.load_weights(tmp_path / "run")
    expected = fit(original)[:3]
    assert_same(fit(copied)[:3], expected)
    assert_same(fit(restored)[:3], expected)


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("wrapper", ["Lookahead", "decay"])
def test_an_h5_file_resumes(wrapper, tmp_path):
    model = compiled(tso.legacy.Adagrad, wrapper)
    fit(model)
    model.save(tmp_path / "model.h5")
    kind = type(model.optimizer)
    classes = {kind.__name__: kind, "adagrad": tso.legacy.Adagrad}
    loaded = tf.keras.models.load_model(tmp_path / "model.h5", classes)
    assert_same(fit(loaded), fit(model))


@pytest.mark.parametrize("name", ["NovoGrad", "LazyAdam"])
def test_a_config_survives_a_round_trip(name):
    saving, kind = tf.keras.optimizers, getattr(tso.legacy, name)
    for optimizer in (kind(0.001), ADDONS.Lookahead(kind(0.001)), ADDONS.SWA(kind(0.001))):
        restored = saving.deserialize(saving.serialize(optimizer))
        assert restored.get_config() == optimizer.get_config()


def test_the_decay_of_addons_is_a_hyperparameter():
    optimizer = with_decay(tso.legacy.SGD)
    optimizer.weight_decay.assign(0.5)
    w = tf.Variable([1.0])
    optimizer.apply_gradients([(tf.ones(1), w)])
    assert_same([w], [[0.4]])
    schedule = tf.keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    config = with_decay(tso.legacy.SGD, schedule).get_config()
    assert type(optimizer).from_config(dict(config)).get_config() == config


def test_options_that_a_wrapper_bypasses():
    def step(inner):
        w = tf.Variable([1.0])
        ADDONS.Lookahead(inner).apply_gradients([(tf.constant([4.0]), w)])
        return w

    for option in ({"use_ema": True}, {"gradient_accumulation_steps": 2}, {"loss_scale_factor": 2}):
        with pytest.raises(ValueError, match=next(iter(option))):
            step(tso.legacy.SGD(**option))
    with pytest.warns(UserWarning, match="`clipnorm` has no effect"):
        assert_same(*([step(kind(0.1, clipnorm=1.0))] for kind in kinds("SGD")))
