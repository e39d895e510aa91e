"""The Keras 3 files of the first release open and resume."""

import keras
import pytest

import support
import tf_sparse_opt as tso
from support import harness, saved_runs
from support.harness import assert_close, assert_identical
from support.saved_runs import arrays
from support.weight_files import loaded, train, trained

FIXTURES = support.FIXTURES / "keras3"
strict = pytest.mark.filterwarnings("error:.*optimizer")


@strict
@pytest.mark.parametrize("loader", ["keras", "weights", "checkpoint"])
def test_files_of_format_1_open_whole(loader):
    model = saved_runs.LOADERS[loader](FIXTURES)
    assert_identical(saved_runs.state(model), arrays(FIXTURES / "state.npz"))


@strict
def test_a_file_of_format_1_trains_on_as_it_did():
    resumed = saved_runs.fit(saved_runs.LOADERS["keras"](FIXTURES), initial_epoch=1)
    assert_close(resumed, arrays(FIXTURES / "resumed.npz"), slack=50)


@strict
@pytest.mark.parametrize("case", range(len(harness.CASES)))
def test_format_1_of_every_optimizer_resumes_on_the_portable_path(case):
    name, arguments = harness.CASES[case]
    variant = harness.reference.RULES[name][1].index(arguments)
    kind, path = getattr(tso, name), FIXTURES / f"{name}{variant}.weights.h5"
    if not path.exists():
        pytest.skip("this optimizer is newer than format 1")
    expected = train(trained(kind(0.1, **arguments))).get_weights()
    assert_close(train(loaded(kind(0.1, fused=False, **arguments), path)).get_weights(), expected)


def test_the_name_still_tells_the_rule_of_format_1():
    with pytest.warns(UserWarning, match="is tso.adam, another rule than tso.adamax"):
        model = loaded(tso.Adamax(), FIXTURES / "Adam0.weights.h5")
    assert int(model.optimizer.iterations) == 0


@strict
def test_rowwise_adagrad_of_format_1_keeps_its_accumulators():
    """The default of their first value was 0.1."""
    model = keras.saving.load_model(support.FIXTURES / "split/model.keras")
    assert model.optimizer.inner_optimizer.tables.initial_accumulator_value == 0.1
    optimizer = tso.RowwiseAdagrad(0.1, epsilon=0.01)
    expected = train(trained(tso.RowwiseAdagrad(0.1, 0.1, 0.01))).get_weights()
    model = loaded(optimizer, FIXTURES / "RowwiseAdagrad0.weights.h5")
    assert_close(train(model).get_weights(), expected)
