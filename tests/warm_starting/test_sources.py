"""What a warm start reads, where it writes, and how the run goes on after it."""

import keras
import numpy as np
import pytest

import tf_sparse_opt as tso
from support import FIXTURES, increments, placed, replicas
from support.clusters import fits, sharded
from support.harness import as_array, assert_close, assert_identical
from support.saved_runs import arrays
from support.warm_starts import WIDTH, as_source, keyed, make, state, train, weights
from tf_sparse_opt.storage import rows
from tf_sparse_opt.warm_starting import copying

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def test_a_save_is_chosen_by_its_number_or_label_and_increments_count(tmp_path):
    old, states = make(increments.deferring(), users=2000), []
    manager = tso.CheckpointManager(old, tmp_path)
    for day in range(3):
        train(old, 1, day), manager.save(f"day {day}"), states.append(state(old, "users"))
    assert len(increments.manifest(tmp_path, 3)["parents"]) == 2
    for source, save, day in [(manager, None, 2), (tmp_path, 2, 1), (str(tmp_path), "day 0", 0)]:
        tso.warm_start(new := make(increments.deferring(), 1, users=2000), source, save)
        assert_close(state(new, "users"), states[day])


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_the_saves_of_each_format(version):
    folder = FIXTURES.parent / version / "increments"
    report = tso.warm_start(old := increments.of_fixture(), folder / "run")
    assert (len(report.loaded), report.fresh, report.unused) == (3, [], [])
    increments.assert_same(increments.state(old), arrays(folder / "state.npz"), exact=False)

    ids = keras.Input((), dtype="int64")
    tables = (
        tso.layers.Embedding(2000, WIDTH),
        tso.layers.KeyedEmbedding(99, old.layers[2].output_dim),
    )
    new = keras.Model(ids, [table(ids) for table in tables])
    new.compile(increments.deferring(), "mse")
    assert tso.warm_start(new, folder / "run").fresh == []
    tso.resize(old, {old.layers[2]: 99})
    for ours, theirs in zip(tables, old.layers[1:], strict=False):
        found = (
            [as_array(v)[:99] for v in (t.embeddings, m.optimizer.get_slot(t.embeddings, "v"))]
            for m, t in ((new, ours), (old, theirs))
        )
        assert_identical(*found)
    assert int(new.optimizer.iterations) == 9


def test_the_saves_of_two_workers_in_format_1():
    tso.warm_start(model := sharded.of_saves(fits.ONE_DEVICE), FIXTURES / "sharded_saves/run")
    assert_close(sharded.state(model), arrays(FIXTURES / "sharded_saves/saved.npz"))


def test_bad_input_raises_and_changes_nothing(tmp_path):
    old, new = train(make(tso.Adam(), users=20, items=20)), make(tso.Adam(), 1, users=20, towns=20)
    folder, before = as_source(old, "folder", tmp_path / "run"), new.get_weights()
    (tmp_path / "empty").mkdir()
    for error, words, source, arguments in [
        (FileNotFoundError, "no save in", tmp_path / "empty", {}),
        (FileNotFoundError, "no save in", tmp_path / "missing", {}),
        (FileNotFoundError, "no file", tmp_path / "missing.keras", {}),
        (ValueError, "give that model as `source`", tmp_path / "model.weights.h5", {}),
        (ValueError, "give the run's folder", increments.path_of(folder, 1), {}),
        (TypeError, "`source` must be", old.get_layer("users"), {}),
        (ValueError, "is not built", keras.Sequential([keras.layers.Dense(1)]), {}),
        (ValueError, "Leave `save` out", old, {"save": 1}),
        (ValueError, "no save with the label", folder, {"save": "monday"}),
        (TypeError, "`optimizer` must be", old, {"optimizer": "adam"}),
        (TypeError, "`rename` must map", old, {"rename": ["users"]}),
        (ValueError, "source has no layers", old, {"rename": {"users": "people"}}),
        (ValueError, "model has no layers", old, {"rename": {"people": "users"}}),
        (ValueError, "source twice", old, {"rename": {"users": "items", "towns": "items"}}),
        (ValueError, "No layer of the source fits", make(people=20), {}),
    ]:
        with pytest.raises(error, match=words):
            tso.warm_start(new, source, **arguments)
    path = increments.path_of(folder, 1)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="damaged"):
        tso.warm_start(new, folder)
    assert_identical(new.get_weights(), before)
    assert not new.optimizer.built and not (tmp_path / "missing").exists()


def begin_fit(model, folder):
    """As much of `fit` as decides whether the model belongs in the folder, and then a save."""
    callback = tso.callbacks.IncrementalCheckpoint(folder)
    callback.set_model(model), callback.set_params({"epochs": 1})
    callback.on_train_begin(), callback.on_train_end()


@pytest.mark.parametrize("folder", ["run", "new"])
def test_the_run_goes_on_in_the_same_folder_or_in_a_new_one(folder, tmp_path):
    source = as_source(train(make(tso.Adam(0.5))), "folder", tmp_path / "run")
    new, resumed = (make(tso.Adam(0.25), seed, users=30, cities=9) for seed in (1, 2))
    tso.warm_start(new, source)
    before = state(new, "users", "cities")
    begin_fit(new, tmp_path / folder)
    tso.CheckpointManager(resumed, tmp_path / folder).restore()
    for model in (new, resumed):
        assert_identical(state(model, "users", "cities"), before)
        assert float(model.optimizer.learning_rate) == 0.25


def test_nothing_is_restored_over_a_warm_start(tmp_path):
    folder = as_source(make(tso.Adam()), "folder", tmp_path)
    tso.warm_start(new := make(tso.Adam(), 1), make(None, 2))
    with pytest.raises(RuntimeError, match="of another run"):
        begin_fit(new, folder)


def test_a_model_stays_in_its_run_when_it_takes_a_table_of_another(tmp_path):
    model = make(tso.Adam(), users=20, cities=9)
    own = as_source(model, "folder", tmp_path / "own")
    other = as_source(make(None, 1), "folder", tmp_path / "other")
    tso.warm_start(model, other)
    begin_fit(model, own)
    assert increments.numbers(own) == [1, 2]
    with pytest.raises(RuntimeError, match="of another run"):
        begin_fit(model, other)


def interrupt(*arguments):
    raise KeyboardInterrupt


def test_an_interrupted_warm_start_is_not_saved_until_it_is_repeated(tmp_path, monkeypatch):
    old, new = train(make(tso.Adam())), make(tso.Adam(), 1, users=20, cities=9)
    manager = tso.CheckpointManager(new, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(copying, "copy", interrupt)
        tso.warm_start(new, old)
    tso.warm_start(new, make(cities=9))
    with pytest.raises(RuntimeError, match="interrupted"):
        manager.save()
    tso.warm_start(new, old)
    assert manager.save() == 1
    assert_identical(state(new, "users"), state(old, "users"))


def test_only_all_layers_mend_an_interrupted_restore(tmp_path, monkeypatch):
    manager = tso.CheckpointManager(model := make(None, users=20, cities=9), tmp_path)
    manager.save()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tso.checkpointing.saves, "load", interrupt)
        manager.restore()
    tso.warm_start(model, make())
    with pytest.raises(RuntimeError, match="interrupted"):
        manager.save()
    tso.warm_start(model, tmp_path)
    assert manager.save() == 2


@pytest.mark.parametrize("kind", ["model", "folder", "file"])
def test_tables_and_slots_move_in_parts(kind, tmp_path, monkeypatch):
    """Each of their values comes through `rows.write`, which gets no more than a part."""

    def model(size, seed):
        tables = {"users": size, "items": keyed(size, "items")}
        return make(tso.Adam(use_ema=True), seed, **tables)

    old, new, sizes, write = train(model(900, 0), 1), model(1000, 1), {}, rows.write
    source = as_source(old, kind, tmp_path)

    def watch(variable, ids, values):
        if variable.shape[1:] == [WIDTH] and variable.shape[0] >= 1000:
            sizes.setdefault(id(variable), []).append(len(values))
        write(variable, ids, values)

    (
        monkeypatch.setattr(rows, "CHUNK_ELEMENTS", 100 * WIDTH),
        monkeypatch.setattr(rows, "write", watch),
    )
    tso.warm_start(new, source)
    assert sorted(map(sum, sizes.values())) == [900] + [1000] * 3 + [1002] * 4
    assert max(map(max, sizes.values())) == 101
    assert_identical([weights(new, "users")[0][:900]], weights(old, "users"))


@pytest.mark.parametrize(
    "then, now, kind",
    [
        ((1, "replicated"), (2, "replicated"), "folder"),
        ((2, "replicated"), (3, "sharded"), "model"),
        ((3, "sharded"), (2, "host"), "model"),
    ],
)
def test_strategies_and_placements(then, now, kind, tmp_path):
    def optimizer():
        return tso.Adam(0.1, use_ema=True, gradient_accumulation_steps=2)

    old = placed.steps(placed.model_on(*then, optimizer))
    new = placed.model_on(*now, optimizer, placed.ROWS + 4, seed=1)
    tso.warm_start(new, as_source(old, kind, tmp_path))
    if now[1] == "replicated":
        variables = [*new.variables, *new.optimizer.variables]
        replicas.assert_replicas_identical(placed.strategy_of(2), variables)
    ours, theirs = (placed.train(each, 1).get_weights() for each in (new, old))
    assert_close([ours[0][: placed.ROWS], *ours[1:]], theirs, slack=10)
    assert np.isfinite(ours[0]).all()
