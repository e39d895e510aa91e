"""Keras's formats record an optimizer's rule, so its name does not matter."""

import json

import h5py
import keras
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from support.harness import assert_identical
from support.saved_runs import state
from support.weight_files import read, trained, write

pytestmark = pytest.mark.filterwarnings("error:.*[oO]ptimizer")
each_file = pytest.mark.parametrize("file", ["model.weights.h5", "checkpoint"])
each_stage = pytest.mark.parametrize("build", [True, False])
WRAPPERS = {
    "plain": lambda optimizer: optimizer,
    "tables": lambda optimizer: tso.SplitOptimizer(optimizer, tso.SGD()),
    "dense": lambda optimizer: tso.SplitOptimizer(tso.SGD(), optimizer),
}


def resumed(optimizer, path, build=True):
    model = read(optimizer, path, build)
    optimizer.build(model.trainable_variables)
    return model


def is_fresh(optimizer):
    return not any(v.numpy().any() for v in optimizer.variables if v.name != "learning_rate")


@each_file
@each_stage
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_rule_decides_and_not_the_name(wrap, build, file, tmp_path):
    write(model := trained(wrap(tso.Adam(name="adamax"))), path := tmp_path / file)
    assert_identical(state(resumed(wrap(tso.Adam()), path, build)), state(model))
    with pytest.warns(UserWarning, match="is tso.adam, another rule than tso.adamax"):
        resumed(wrap(other := tso.Adamax(name="adamax")), path, build)
    assert is_fresh(other)


@each_file
@pytest.mark.parametrize("first", ["model.weights.h5", "checkpoint"])
@pytest.mark.parametrize("module", [keras.optimizers, tso], ids=["stock", "ours"])
def test_state_that_waits_is_saved_with_its_rule(module, first, file, tmp_path):
    write(trained(module.Adam(name="adam"), keras.layers.Embedding), tmp_path / first)
    expected = state(resumed(tso.Adam(), tmp_path / first))
    write(read(tso.Adam(name="x"), tmp_path / first, False), path := tmp_path / file)
    assert_identical(state(resumed(tso.Adam(), path)), expected)
    with pytest.warns(UserWarning, match="another rule"):
        resumed(other := tso.Adamax(name="x"), path)
    assert is_fresh(other)


@each_file
def test_a_stock_optimizer_with_a_name_resumes_only_under_that_name(file, tmp_path):
    write(trained(keras.optimizers.Adam(name="x"), keras.layers.Embedding), tmp_path / file)
    with pytest.warns(UserWarning, match="a stock one named 'x'.*pass the same `name`"):
        assert is_fresh(resumed(tso.Adam(), tmp_path / file).optimizer)
    assert int(resumed(tso.Adam(name="x"), tmp_path / file).optimizer.iterations) == 1


@each_file
@pytest.mark.parametrize("module", [keras.optimizers, tso], ids=["stock", "ours"])
def test_a_saved_rate_is_not_taken_for_a_slot(module, file, tmp_path):
    write(trained(module.Adam(), keras.layers.Embedding), tmp_path / file)
    optimizer = tso.Adam(keras.optimizers.schedules.CosineDecay(0.1, 10))
    with pytest.warns(UserWarning, match="was not loaded"):
        resumed(optimizer, tmp_path / file)
    assert is_fresh(optimizer)


def test_a_stock_part_does_not_take_other_slots_of_the_same_shapes(tmp_path):
    def split(**arguments):
        return tso.SplitOptimizer(tso.SGD(), keras.optimizers.RMSprop(**arguments))

    write(trained(split(centered=True)), path := tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="keeps .*average_gradient.*keeps .*momentum"):
        assert is_fresh(resumed(split(momentum=0.5), path).optimizer.dense)


@pytest.mark.parametrize("names_when_saved", [True, False])
def test_a_stock_part_resumes_in_a_release_that_names_its_slots_otherwise(
    names_when_saved, tmp_path
):
    class Optimizer(keras.optimizers.Adam):
        def add_variable_from_reference(self, reference_variable, name=None, *args, **kwargs):
            if self.has_names:
                return super().add_variable_from_reference(reference_variable, name)
            return self.add_variable(reference_variable.shape, name=name)

    def split(has_names):
        dense = Optimizer()
        dense.has_names = has_names
        return tso.SplitOptimizer(tso.SGD(), dense)

    write(model := trained(split(names_when_saved)), path := tmp_path / "model.weights.h5")
    assert_identical(state(resumed(split(not names_when_saved), path)), state(model))


def test_the_layout_names_the_rule_and_the_weight_of_each_slot(tmp_path):
    optimizer = tso.SplitOptimizer(tso.AdamW(), keras.optimizers.SGD(momentum=0.5))
    write(trained(optimizer), path := tmp_path / "model.weights.h5")
    with h5py.File(path) as file:
        tables, dense = (
            json.loads(file[f"optimizer/vars/{part}_layout"][()].tobytes())
            for part in ("tables", "dense")
        )
    keys = "version", "rule", "roles", "owners"
    assert [tables[key] for key in keys] == [2, "tso.adam", ["m", "v"], [0, 0]]
    assert [dense[key] for key in keys] == [2, "keras.optimizers.SGD", ["momentum"] * 2, [0, 1]]


def test_the_rule_adds_no_value_to_a_checkpoint(tmp_path):
    optimizer = trained(tso.Adam()).optimizer
    path = tf.train.Checkpoint(optimizer=optimizer).write(str(tmp_path / "checkpoint"))
    keys = [key for key, _ in tf.train.list_variables(path)]
    assert not any("rule" in key for key in keys)
    assert f"optimizer/_variables/{len(optimizer.variables) - 1}/.ATTRIBUTES/VARIABLE_VALUE" in keys
