"""Subclasses that override Keras 2's hooks, beside the same subclass of the stock optimizer."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import tf_sparse_opt as tso
from support import harness, reference
from support.gpu_kernels import soft_placement
from support.harness import LEGACY, RATE, as_array, assert_close, assert_identical
from support.replicas import Replicas

STOCK = tf_keras.optimizers.legacy
WEIGHTS = [np.random.default_rng(0).normal(size=shape) for shape in [(7, 3), (4,)]]


def gradients(seed, factor=1.0):
    rng = np.random.default_rng(seed + 1)
    values, indices, _ = harness.random_sparse(rng, (7, 3))
    return [harness.sparse(values * factor, indices), rng.normal(size=4) * factor]


def tensors(given, dtype="float32"):
    table, vector = (harness.to_tensorflow(gradient, dtype) for gradient in given)
    return [tf.IndexedSlices(table.values, table.indices, tf.constant([7, 3], tf.int64)), vector]


def mapped(function, pairs):
    return [
        (tf.IndexedSlices(function(g.values), g.indices, g.dense_shape), v)
        if isinstance(g, tf.IndexedSlices)
        else (function(g), v)
        for g, v in pairs
    ]


def state_of(apply_state, var):
    return apply_state[var.device, var.dtype.base_dtype]


class Squashing:
    """Not linear and not zero at zero, so it shows how duplicates and the scale are treated."""

    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        grad = tf.tanh(grad) + 0.25 * tf.gather(var, indices)
        return super()._resource_apply_sparse(grad, var, indices, apply_state)

    def _resource_apply_dense(self, grad, var):
        return super()._resource_apply_dense(tf.tanh(grad), var)


class Moving:
    def _resource_apply_sparse(self, grad, var, indices):
        return super()._resource_apply_sparse(grad, var, 6 - indices)


class Decaying:
    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        self._resource_scatter_add(var, indices, -0.125 * tf.gather(var, indices))
        return super()._resource_apply_sparse(grad, var, indices, apply_state)

    def _resource_apply_dense(self, grad, var, apply_state=None):
        super()._resource_apply_dense(grad, var, apply_state)
        return var.assign(var * 0.875)


class Replacing:
    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        rate = state_of(apply_state, var)["lr_t"]
        return var.scatter_sub(tf.IndexedSlices(rate * tf.sign(grad), indices))

    def _resource_apply_dense(self, grad, var, apply_state=None):
        return tf.no_op()


class BeforeSumming:
    def _resource_apply_sparse_duplicate_indices(self, grad, var, indices, **kwargs):
        grad = tf.tanh(grad)
        return super()._resource_apply_sparse_duplicate_indices(grad, var, indices, **kwargs)


class Counting:
    def _create_slots(self, var_list):
        for var in var_list:
            self.add_slot(var, "accumulator", "ones")
            self.add_slot(var, "count", tf.ones(var.shape))

    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        count = self.get_slot(var, "count")
        count.scatter_add(tf.IndexedSlices(tf.ones_like(grad), indices))
        grad /= tf.gather(count, indices)
        return super()._resource_apply_sparse(grad, var, indices, apply_state)


class Prepared:
    def _prepare_local(self, var_device, var_dtype, apply_state):
        super()._prepare_local(var_device, var_dtype, apply_state)
        apply_state[var_device, var_dtype]["lr_t"] *= 3
        apply_state[var_device, var_dtype]["epsilon"] = tf.constant(0.5, var_dtype)


class RateByVariable:
    def _resource_apply_dense(self, grad, var, apply_state=None):
        own = {key: {**state, "lr_t": state["lr_t"] * 4} for key, state in apply_state.items()}
        return super()._resource_apply_dense(grad, var, own)


class Unaggregated:
    def _transform_unaggregated_gradients(self, pairs):
        return mapped(tf.tanh, pairs)


class Aggregating:
    def _aggregate_gradients(self, pairs):
        return mapped(tf.sin, super()._aggregate_gradients(pairs))


class Transforming:
    def _transform_gradients(self, pairs):
        return mapped(tf.tanh, super()._transform_gradients(pairs))


class Distributing:
    def _distributed_apply(self, distribution, grads_and_vars, apply_state, name):
        return super()._distributed_apply(distribution, grads_and_vars[:1], apply_state, name)


class Applying:
    def apply_gradients(self, pairs, name=None, **kwargs):
        return super().apply_gradients(list(pairs)[:1], name, **kwargs)


class Decayed:
    def _decayed_lr(self, var_dtype):
        return super()._decayed_lr(var_dtype) * tf.cast(self.iterations + 1, var_dtype)


class Passing:
    def _resource_apply_sparse(self, grad, var, indices, apply_state=None):
        return super()._resource_apply_sparse(grad, var, indices, apply_state)

    def _resource_apply_dense(self, grad, var, apply_state=None):
        return super()._resource_apply_dense(grad, var, apply_state)


class PassingAll:
    def _transform_gradients(self, pairs):
        return super()._transform_gradients(pairs)


MIXINS = [
    *(Squashing, Moving, Decaying, Replacing, BeforeSumming, Counting, Prepared, RateByVariable),
    *(Unaggregated, Aggregating, Transforming, Distributing, Applying, Decayed),
]


def each(*mixins):
    return pytest.mark.parametrize("mixin", mixins, ids=lambda mixin: mixin.__name__)


def make(mixin, package=tso.legacy, name="Adagrad", **arguments):
    return type(mixin.__name__, (mixin, getattr(package, name)), {})(RATE, **arguments)


def applier(optimizer, variables):
    def apply(given):
        optimizer.apply_gradients(zip(given, variables, strict=True))

    return apply


def train(optimizer, steps=None, compile=lambda f: f, variables=None, dtype="float32"):
    variables = variables or [LEGACY.variable(w, dtype) for w in WEIGHTS]
    apply = compile(applier(optimizer, variables))
    for given in steps or map(gradients, range(3)):
        apply(tensors(given, dtype))
    return [as_array(variable) for variable in variables]


@each(*MIXINS)
@pytest.mark.parametrize("compile", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_a_hook_is_obeyed(mixin, compile):
    optimizer = make(mixin)
    assert_close(train(optimizer, compile=compile), train(make(mixin, STOCK)))
    assert int(optimizer.iterations) == 3


@each(Squashing, Decaying, Prepared, Transforming)
def test_a_hook_is_obeyed_under_xla(mixin):
    ours = train(make(mixin), compile=tf.function(jit_compile=True))
    assert_close(ours, train(make(mixin, STOCK)))


@each(*MIXINS)
def test_a_hook_sees_unscaled_gradients_and_no_skipped_step(mixin):
    ours = tso.legacy.LossScaleOptimizer(make(mixin), initial_scale=8)
    ours.scale_loss(1.0)
    steps = [gradients(0, 8), gradients(1, np.nan), gradients(2, 4)]
    stock = tf_keras.mixed_precision.LossScaleOptimizer(make(mixin, STOCK))
    expected = train(stock, [gradients(0), gradients(1, np.nan), gradients(2)])
    assert_close(train(ours, steps, tf.function), expected)
    assert (int(ours.iterations), int(ours.skipped_steps), float(ours.loss_scale)) == (3, 1, 4)


def test_a_transformer_sees_unscaled_gradients_and_cannot_hide_an_overflow():
    arguments = {"gradient_transformers": [lambda pairs: mapped(tf.tanh, pairs)]}
    ours = tso.legacy.LossScaleOptimizer(tso.legacy.SGD(RATE, **arguments), initial_scale=8)
    ours.scale_loss(1.0)
    expected = train(STOCK.SGD(RATE, **arguments), [gradients(0)])
    assert_close(train(ours, [gradients(0, 8), gradients(1, np.inf)]), expected)


@each(Squashing, Counting, Prepared, Unaggregated, Aggregating, Transforming)
@pytest.mark.parametrize("scaled", [False, True], ids=["plain", "loss_scaled"])
def test_a_hook_is_obeyed_on_replicas(mixin, scaled, mirrored):
    def run(package, wrap):
        replicas = Replicas(LEGACY, mirrored, WEIGHTS, lambda: wrap(make(mixin, package)))
        replicas.build()
        replicas.step(gradients(0), gradients(1))
        if scaled:
            replicas.step(gradients(2), gradients(3, np.nan))
        return replicas.step(gradients(4), gradients(5))

    wrappers = tso.legacy.LossScaleOptimizer, tf_keras.mixed_precision.LossScaleOptimizer
    ours, stock = wrappers if scaled else [lambda optimizer: optimizer] * 2
    with soft_placement():  # Keras 2 pads int64 indices, which a GPU cannot.
        expected = run(STOCK, stock)
    assert_close(run(tso.legacy, ours), expected)


@each(Prepared, PassingAll)
def test_columns_on_replicas(mixin, mirrored):
    parts = [harness.random_sparse(np.random.default_rng(i), (3, 7), axis=1) for i in range(2)]
    replicas = Replicas(
        LEGACY, mirrored, [WEIGHTS[0].T], lambda: make(mixin, name="SGD", clipnorm=1.0)
    )
    expected = reference.Reference(
        "SGD", [WEIGHTS[0].T], RATE * (3 if mixin is Prepared else 1), clipnorm=1.0
    )
    expected.step([sum(reference.densify(part, (3, 7))[0] for part in parts)])
    assert_close(replicas.step(*([part] for part in parts)), expected.weights)


@harness.each_optimizer
def test_hooks_that_pass_everything_on_change_nothing(name, arguments):
    expected = reference.Reference(name, WEIGHTS, RATE, True, **arguments)
    for seed in range(3):
        expected.step(gradients(seed))
    ours = train(make(Passing, name=name, idle_rows="skip", **arguments), dtype="float64")
    assert_close(ours, expected.weights, "float64")


@each(Passing, PassingAll)
@pytest.mark.parametrize(
    "options",
    [
        {"clipvalue": 0.5, "clipnorm": 1.0, "loss_scale_factor": 4.0},
        {"global_clipnorm": 1.0, "l2": 0.25, "weight_decay": 0.5},
        {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
        {"idle_rows": "update", "fused": False},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_apply_once(mixin, options):
    known = {key: value for key, value in options.items() if key != "fused"}
    expected = reference.Reference("Adam", WEIGHTS, RATE, True, **known)
    for seed in range(3):
        expected.step(gradients(seed))
    assert_close(
        train(make(mixin, name="Adam", **{"idle_rows": "skip"} | options)), expected.weights
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_16_bit_apply_state_does_not_round_the_hyperparameters(dtype):
    plain = tso.legacy.Adam(RATE, master_weights=True)
    hooked = make(Passing, name="Adam", master_weights=True)
    steps = [[harness.sparse(np.ones((3, 3)), [1, 4, 1]), np.ones(4)]] * 2
    assert_identical(train(hooked, steps, dtype=dtype), train(plain, steps, dtype=dtype))
    assert_identical(hooked.get_weights(), plain.get_weights())


def test_a_skipped_step_under_xla():
    ours, steps = tso.legacy.LossScaleOptimizer(make(Decaying)), [gradients(0)]
    weights = train(ours, [*steps, gradients(1, np.nan)], tf.function(jit_compile=True))
    assert_close(weights, train(make(Decaying, STOCK), steps))


def test_a_hook_sees_unscaled_summed_and_clipped_values():
    seen = []

    class Watching:
        def _resource_apply_sparse(self, grad, var, indices):
            seen.extend([grad.numpy().tolist(), indices.numpy().tolist()])

    w = tf.Variable(tf.ones(3))
    gradient = tf.IndexedSlices(tf.constant([2.0, 1.0, 2.0]), tf.constant([2, 0, 2]))
    make(Watching, clipvalue=1.5, loss_scale_factor=2.0).apply_gradients([(gradient, w)])
    assert seen == [[1.5, 0.5, 0], [2, 0, 2]]
    assert_identical([w], [np.ones(3)])


def test_nothing_is_clipped_if_the_transformation_leaves_it_out():
    class Bare:
        def _transform_gradients(self, pairs):
            return pairs

    assert_close(train(make(Bare, clipnorm=0.1)), train(make(Bare, STOCK, clipnorm=0.1)))


def test_the_average_takes_in_what_a_hook_writes():
    optimizer = make(Decaying, use_ema=True, ema_momentum=0.5)
    variables = [LEGACY.variable(w) for w in WEIGHTS]
    average = train(optimizer, [gradients(0)], variables=variables)
    for seed in range(1, 4):
        weights = train(optimizer, [gradients(seed)], variables=variables)
        average = [(a + w) / 2 for a, w in zip(average, weights, strict=True)]
    optimizer.finalize_variable_values(variables)
    assert_close(variables, average)


def test_a_constraint_follows_the_dense_hook_once():
    def run(package):
        variables = [LEGACY.variable(WEIGHTS[0]), LEGACY.variable(WEIGHTS[1], constraint=tf.tanh)]
        return train(make(Decaying, package), variables=variables)

    assert_close(run(tso.legacy), run(STOCK))


@pytest.mark.parametrize(
    "name, keys", [("Adam", ["lr_t", "lr"]), ("Adam", ["lr"]), ("RMSprop", ["neg_lr_t"])]
)
def test_the_other_rates_of_apply_state(name, keys):
    class Faster:
        def _prepare(self, var_list):
            apply_state = super()._prepare(var_list)
            for state in apply_state.values():
                state.update({key: state[key] * 2 for key in keys})
            return apply_state

    ours = train(make(Faster, name=name, idle_rows="update"))
    assert_close(ours, train(make(Faster, STOCK, name)))


def test_a_changed_entry_that_follows_from_others_is_refused():
    class Uncorrected:
        def _prepare_local(self, var_device, var_dtype, apply_state):
            super()._prepare_local(var_device, var_dtype, apply_state)
            apply_state[var_device, var_dtype]["beta_1_power"] = 0.0

    with pytest.raises(tf.errors.InvalidArgumentError, match="beta_1_power"):
        train(make(Uncorrected, name="Adam"))


@pytest.mark.parametrize("hook", ["_transform_loss", "_get_gradients"])
@pytest.mark.parametrize("factor", [None, 4.0])
def test_the_hooks_of_minimize(hook, factor):
    def halved(self, tape, loss, var_list, grad_loss=None):
        return [(g / 2, v) for g, v in zip(tape.gradient(loss, var_list), var_list, strict=True)]

    hooks = {"_transform_loss": lambda self, loss: loss / 2, "_get_gradients": halved}
    w = tf.Variable(8.0)
    optimizer = make(type("Halving", (), {hook: hooks[hook]}), name="SGD", loss_scale_factor=factor)
    optimizer.minimize(lambda: w * w, [w])
    assert float(w) == 8 - RATE * 8
    with pytest.raises(ValueError, match=r"`_get_gradients`, `_transform_loss`.*loss_scale_factor"):
        make(type("Both", (), hooks), loss_scale_factor=2.0).minimize(lambda: w * w, [w])


@pytest.mark.parametrize("compile", [lambda f: f, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("method", ["scatter_add", "scatter_update", "scatter_nd_add"])
def test_a_scatter_that_counts_repeats_is_refused_with_a_fix_that_works(compile, method):
    class Scattering:
        def _resource_apply_sparse(self, grad, var, indices):
            if "nd" in method:
                return var.scatter_nd_add(indices[:, None], grad + 1)
            return getattr(var, method)(tf.IndexedSlices(grad + 1, indices))

    class Fixed(Scattering):
        def _resource_apply_sparse_duplicate_indices(self, *args, **kwargs):
            return super()._resource_apply_sparse_duplicate_indices(*args, **kwargs)

    with pytest.raises(tf.errors.InvalidArgumentError, match="also override"):
        train(make(Scattering), compile=compile)
    assert_close(train(make(Fixed), compile=compile), train(make(Scattering, STOCK)))


@pytest.mark.parametrize("compile", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_no_hook_writes_before_every_index_is_checked(compile):
    variables, optimizer = [tf.Variable(tf.ones(2)) for _ in range(2)], make(Decaying)
    given = [tf.ones(2), tf.IndexedSlices(tf.ones(2), tf.constant([0, 2]))]
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        compile(applier(optimizer, variables))(given)
    assert_identical(variables, np.ones((2, 2)))
    assert int(optimizer.iterations) == 0


def test_no_hook_writes_when_a_sum_overflows_in_the_stock_scaler():
    w = tf.Variable(tf.ones(2))
    optimizer = tf_keras.mixed_precision.LossScaleOptimizer(make(Decaying))
    with pytest.warns(UserWarning, match="Keras's own LossScaleOptimizer"):
        optimizer.apply_gradients([(tf.IndexedSlices(tf.fill([2], 3e38), tf.constant([0, 0])), w)])
    assert_identical([w], [np.ones(2)])


def test_what_cannot_be_obeyed_is_refused():
    with pytest.raises(ValueError, match=r"`_prepare_local`.*gradient_accumulation_steps"):
        train(make(Prepared, gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match=r"`_transform_gradients`.*clipping"):
        train(make(Transforming, gradient_accumulation_steps=2, clipnorm=1.0))
    columns = tso.ColumnSlices(tf.ones([2, 1]), tf.constant([0]))
    with pytest.raises(ValueError, match=r"`_resource_apply_sparse`.*ColumnSlices"):
        make(Moving).apply_gradients([(columns, tf.Variable(tf.ones([2, 2])))])
    table = tf.__internal__.distribute.ShardedVariable([tf.Variable([1.0]), tf.Variable([1.0])])
    with pytest.raises(ValueError, match="partitioned"):
        make(Passing, name="NovoGrad").apply_gradients([(tf.ones(1), v) for v in table.variables])


@each(Passing, Transforming)
def test_the_step_of_a_subclass_is_flat(mixin):
    with tf.device("CPU"):
        model = harness.table_model(LEGACY, rows=7001)
        model.compile(make(mixin, name="Adam", clipnorm=1.0), "mse")
        assert harness.table_sized(harness.train_step_graph(model), 7001) == []


@each(Squashing, Transforming)
def test_fit_on_replicas_in_mixed_precision(mixin, mirrored):
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    weights = []
    for package, scaler in ((tso.legacy, tso.legacy), (STOCK, tf_keras.mixed_precision)):
        with mirrored.scope():
            model = harness.table_model(LEGACY)
            model.compile(scaler.LossScaleOptimizer(make(mixin, package), initial_scale=8), "mse")
        with soft_placement() if package is STOCK else contextlib.nullcontext():
            model.fit(*harness.table_data(32), batch_size=16, shuffle=False, verbose=0)
        weights.append(model.get_weights())
    assert_close(*weights, slack=20)


@pytest.mark.filterwarnings("error::UserWarning:tf_sparse_opt")
@pytest.mark.parametrize("saved_model", [False, True], ids=["checkpoint", "saved_model"])
def test_slots_of_a_subclass_are_saved(saved_model, tmp_path):
    runs = [
        tf.train.Checkpoint(w=[LEGACY.variable(w) for w in WEIGHTS], optimizer=make(Counting))
        for _ in range(2)
    ]
    train(runs[0].optimizer, variables=runs[0].w)
    if saved_model:
        tf.saved_model.save(runs[0], str(tmp_path))
        runs[1].read(str(tmp_path / "variables" / "variables")).expect_partial()
    else:
        runs[1].read(runs[0].write(str(tmp_path / "run")))
    assert_identical(*(train(run.optimizer, variables=run.w) for run in runs))
