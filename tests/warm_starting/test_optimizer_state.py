"""Which optimizer state a warm start takes, and how the rest starts."""

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

import tf_sparse_opt as tso
from support.harness import as_array, assert_close, assert_identical
from support.warm_starts import WIDTH, as_source, keyed, make, slots, state, table, train, weights
from tf_sparse_opt.checkpointing.lineage import calls_of

KEPT = "users", "users_head"
EVERYTHING = {"use_ema": True, "ema_overwrite_frequency": 3, "gradient_accumulation_steps": 2}
OPTIMIZERS = {
    "adam": lambda: tso.Adam(0.1, **EVERYTHING),
    "deferring": lambda: tso.AdamW(0.1, weight_decay=0.1, idle_rows="defer"),
    "novograd": lambda: tso.NovoGrad(0.1),
    "wrapped": lambda: tso.LossScaleOptimizer(
        tso.SplitOptimizer(tso.RowwiseAdagrad(0.1), keras.optimizers.Adam(0.1)), 8, 2
    ),
    "stock": lambda: keras.optimizers.Nadam(0.1, use_ema=True, gradient_accumulation_steps=2),
}


@pytest.mark.parametrize(
    "name, kind",
    [(name, "folder") for name in OPTIMIZERS]
    + [("deferring", "model"), ("adam", "model"), ("wrapped", "file")],
)
def test_a_kept_table_is_unchanged_and_trains_as_in_an_unbroken_run(name, kind, tmp_path):
    old = train(make(OPTIMIZERS[name](), users=300, gone=9), 5)
    new = make(OPTIMIZERS[name](), 1, cities=9, users=300)
    fresh = weights(new, "cities", "cities_head")
    report = tso.warm_start(new, as_source(old, kind, tmp_path))
    assert (report.loaded, report.fresh) == ([*KEPT], ["cities", "cities_head"])
    assert report.unused == ["gone", "gone_head"] and "not taken" not in str(report)
    assert_identical(state(new, *KEPT), state(old, *KEPT))
    assert_identical(weights(new, "cities", "cities_head"), fresh)
    assert calls_of(new.optimizer) == 5
    assert_close(weights(train(new, seed=1), *KEPT), weights(train(old, seed=1), *KEPT))


@hypothesis.settings(max_examples=10)
@hypothesis.given(
    st.sampled_from([tso.Adam, tso.Adagrad, tso.RowwiseAdam, tso.NovoGrad, tso.Ftrl]),
    st.sampled_from([{}, EVERYTHING]),
    st.integers(8, 400),
    st.integers(4, 400),
)
def test_another_size_is_as_after_a_resize(rule, options, old_size, size):
    old, new = (make(rule(0.1, **options), n, users=n) for n in (old_size, size))
    own = as_array(table(new))
    tso.warm_start(new, train(old))
    tso.resize(old, {"users": size})
    old.get_layer("users").assign_rows(np.arange(old_size, size), own[old_size:])
    assert_identical(weights(new, *KEPT), weights(old, *KEPT))
    for model in (old, new):
        train(model, 2, 1, among=size).optimizer.finalize_variable_values(model.weights)
    assert_close(weights(new, *KEPT), weights(old, *KEPT))


@pytest.mark.parametrize("rule", [tso.Adagrad, keras.optimizers.Adagrad])
def test_new_rows_get_fresh_slots_in_a_model_that_has_trained(rule):
    def model(rows):
        return make(rule(0.1, 0.5), rows, users=keras.layers.Embedding(rows, WIDTH, name="users"))

    old, new = train(model(8), 2), train(model(12), 5, among=12)
    own = as_array(table(new))
    assert "12 rows, and the source 8" in str(tso.warm_start(new, old))
    assert_identical([as_array(table(new))], [np.concatenate([as_array(table(old)), own[8:]])])
    ours, theirs = (as_array(each.optimizer.variables[2]) for each in (new, old))
    assert_identical([ours], [np.concatenate([theirs, np.full((4, WIDTH), 0.5)])])
    assert int(new.optimizer.iterations) == 2  # No other layer depends on it.


@pytest.mark.parametrize("is_added", [True, False])
def test_wrappers_may_come_and_go(is_added):
    wrapped = tso.LossScaleOptimizer(tso.SplitOptimizer(tso.Adam(0.5), tso.Adam(0.25)), 8, 2)
    optimizers = [tso.Adam(0.125), wrapped][:: 1 if is_added else -1]
    old, new = train(make(optimizers[0])), make(optimizers[1], 1)
    tso.warm_start(new, old)
    assert_identical(state(new, *KEPT), state(old, *KEPT))
    assert calls_of(new.optimizer) == 3
    assert float(new.optimizer.learning_rate) == (0.25 if is_added else 0.125)
    assert float(wrapped.inner_optimizer.tables.learning_rate) == 0.5
    assert float(wrapped.dynamic_scale) == (8 if is_added else 16)


def test_each_part_takes_the_state_of_its_own_rule_and_the_loss_scale_comes_along():
    old = train(make(tso.LossScaleOptimizer(tso.Adam(), 8, 2)))
    split = tso.SplitOptimizer(tso.Adam(), tso.Adagrad())
    new = make(tso.LossScaleOptimizer(split, 2), 1)
    report = " ".join(str(tso.warm_start(new, old)).split())
    assert report.count("optimizer state was not taken") == 1
    assert "tso.adam, another rule than tso.adagrad" in report
    assert_identical(state(new, "users"), state(old, "users"))
    assert [int(each.iterations) for each in (split, split.tables, split.dense)] == [3, 3, 0]
    assert (float(new.optimizer.dynamic_scale), int(new.optimizer.step_counter)) == (16, 1)


@pytest.mark.parametrize(
    "rule",
    [
        lambda: tso.Adam(amsgrad=True),
        lambda: tso.NovoGrad(gradient_accumulation_steps=2),
        keras.optimizers.Ftrl,
        keras.optimizers.Adafactor,
    ],
)
def test_a_layer_whose_state_is_not_taken_loses_that_of_its_earlier_weights(rule):
    old, new, untrained = train(make(tso.Adam())), train(make(rule(), 1)), make(rule())
    assert "optimizer state was not taken" in str(tso.warm_start(new, old))
    untrained.optimizer.build(untrained.trainable_variables)
    ours, expected = (each.optimizer.variables[1:] for each in (new, untrained))
    assert_identical(list(map(as_array, ours)), list(map(as_array, expected)))
    assert_identical(weights(new, *KEPT), weights(old, *KEPT))


def test_adafactor_takes_its_state_only_if_all_fits():
    old, same = (make(keras.optimizers.Adafactor(), seed) for seed in range(2))
    tso.warm_start(same, train(old))
    assert_identical(*(list(map(as_array, each.optimizer.variables)) for each in (same, old)))
    other = make(keras.optimizers.Adafactor(), users=20, cities=20)
    assert "optimizer state was not taken" in str(tso.warm_start(other, old))
    assert not any(as_array(v).any() for v in other.optimizer.variables if "rate" not in v.name)


@pytest.mark.parametrize("rule", [tso.SGD, keras.optimizers.SGD])
@pytest.mark.parametrize("had_average", [True, False])
def test_an_average_that_is_not_taken_starts_from_the_weights(rule, had_average):
    old = train(make(rule(0.1, 0.5, use_ema=had_average), users=8))
    new = make(rule(0.0, 0.5, use_ema=True, ema_momentum=0.5), 1, users=12, cities=8)
    tso.warm_start(new, old)
    assert int(new.optimizer.iterations) == 3
    before = weights(new, "cities", "cities_head"), as_array(table(new))
    if not had_average:
        new.optimizer.finalize_variable_values(new.trainable_variables)
        assert_close([as_array(table(new))], [before[1]])
    train(new, 1, among=4).optimizer.finalize_variable_values(new.trainable_variables)
    assert_close(weights(new, "cities", "cities_head"), before[0])
    assert_close([as_array(table(new))[8:]], [before[1][8:]])


def test_an_average_overwrites_the_weights_although_the_source_never_did():
    old = train(make(tso.SGD(0.1, use_ema=True, ema_momentum=0.5)))
    new = make(tso.SGD(0.0, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4), 1)
    tso.warm_start(new, old)
    average = as_array(old.optimizer.get_slot(table(old), "average"))
    assert_close([as_array(table(train(new, 1, among=1)))], [(average + as_array(table(old))) / 2])


@pytest.mark.parametrize("then, now", [(2, None), (None, 2), (2, 3)])
def test_other_accumulation_keeps_the_count_of_updates_and_drops_what_waits(then, now, tmp_path):
    old = train(make(tso.Adam(gradient_accumulation_steps=then)), 5)
    new = make(tso.Adam(gradient_accumulation_steps=now), 1)
    tso.warm_start(new, as_source(old, "folder", tmp_path))
    ours, theirs = (slots(each, table(each)) for each in (new, old))
    assert_identical([ours.pop("m"), ours.pop("v")], [theirs["m"], theirs["v"]])
    assert not any(value.any() for value in ours.values())
    updates = int(old.optimizer.iterations)
    assert int(train(new, (now or 1) - 1).optimizer.iterations) == updates
    assert int(train(new, 1).optimizer.iterations) == updates + 1


@pytest.mark.parametrize("then, now", [(True, True), (True, False), (False, True)])
def test_master_weights(then, now):
    def model(seed, master):
        users = tso.layers.Embedding(20, WIDTH, name="users", dtype="bfloat16")
        return train(make(tso.Adam(0.01, master_weights=master), seed, users=users))

    old, new = model(0, then), model(1, now)
    tso.warm_start(new, old)
    ours, theirs = (slots(each, table(each)) for each in (new, old))
    assert_identical(weights(new, *KEPT), weights(old, *KEPT))
    assert_identical(ours.values(), [theirs.get(role, 0 * ours[role]) for role in ours])


def test_the_step_count_stays_while_other_layers_depend_on_it():
    old = train(make(tso.Adam(0.1, use_ema=True)), 2)
    new = train(make(tso.Adam(0.1, use_ema=True), 1, users=20, cities=9), 4)
    others = state(new, "cities", "cities_head")
    assert "the step count stays" in str(tso.warm_start(new, old))
    assert int(new.optimizer.iterations) == 4
    assert_identical(state(new, "cities", "cities_head"), others)
    found = [as_array(new.optimizer.get_slot(table(new), name)) for name in ("m", "average")]
    assert_identical(found, [slots(old, table(old))["m"], as_array(table(old))])


@pytest.mark.parametrize("side", [0, 1])
def test_a_layer_that_is_frozen_on_one_side(side):
    old, new = models = make(tso.Adam()), make(tso.Adam(), 1)
    models[side].get_layer("users").trainable = False
    report = tso.warm_start(new, train(old))
    assert report.loaded == [*KEPT] and ("not taken" in str(report)) == (side == 0)
    assert_identical(weights(new, "users"), weights(old, "users"))
    assert not any(value.any() for value in slots(new, table(new)).values())
    assert_identical(state(new, "users_head"), state(old, "users_head"))


def test_an_optimizer_that_is_given_or_absent():
    old, new, optimizer = train(make(tso.Adam())), make(None, 1), tso.Adam()
    assert "the model has none" in " ".join(str(tso.warm_start(new, old)).split())
    assert_identical(new.get_weights(), old.get_weights())
    tso.warm_start(new, old, optimizer=optimizer)
    assert_identical(*(list(map(as_array, each.variables)) for each in (optimizer, old.optimizer)))


def test_an_optimizer_of_the_model_around_a_tower_forgets_the_loaded_layers():
    old, whole = train(make(tso.Adam())), train(make(tso.Adam(), 1, users=20, cities=9))
    others = state(whole, "cities")
    tso.warm_start(keras.Model(whole.input["users_id"], whole.get_layer("users").output), old)
    assert_identical(weights(whole, "users"), weights(old, "users"))
    assert not any(value.any() for value in slots(whole, table(whole)).values())
    assert_identical(state(whole, "cities"), others)


def test_a_layer_that_the_source_shares_stays_and_takes_its_slots():
    old = train(make(tso.AdamW(0.1, idle_rows="defer"), users=keyed(20)))
    before = state(old, *KEPT)
    new = make(tso.AdamW(0.1), 1, users=old.get_layer("users"))
    assert tso.warm_start(new, old).loaded == tso.warm_start(old, old).loaded == [*KEPT]
    assert_close(state(old, *KEPT), before)
    assert_identical(state(new, *KEPT), state(old, *KEPT))
