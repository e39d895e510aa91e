"""Tables that are sharded over real processes. Their part is in `support.clusters.sharded`."""

import contextlib
import functools
import shutil

import numpy as np
import pytest

from support import FIXTURES, harness, increments
from support.clusters import feeding, fits, many, multi_worker, sharded
from support.clusters.launch import Cluster, ForkedCluster
from support.saved_runs import arrays

pytestmark = [pytest.mark.xdist_group("workers"), pytest.mark.gpu]

#: What runs on so many workers with so many devices each, in this order.
PLAN = {
    (2, 1): [
        *sharded.CHECKS,
        *sharded.RULES,
        *sharded.TRACED,
        "with_validation",
        "with_ragged_strings",
        "by_hand",
        "saving",
        "keras_2",
        "in_a_branch",
        "another_strategy",
        "from_python",
    ],
    (3, 1): [
        *sharded.WITH_OPTIONS,
        "faults",
        "bad_id_in_fit",
        *(case for case in fits.CASES if case not in ("with_ragged_strings", "with_padding")),
        "resuming",
        "from_files",
    ],
    (2, 2): [
        "option_together",
        "faults",
        "shares",
        "in_functions",
        "with_weights",
        "with_padding",
        "resuming",
    ],
}
SAVED = FIXTURES / "sharded_saves"


def runs(cases):
    found = [(*shape, case) for shape, planned in PLAN.items() for case in planned if case in cases]
    return pytest.mark.parametrize("workers, devices, case", found)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Each is started when it is first needed, beside a copy of saves that two workers wrote."""
    with contextlib.ExitStack() as started:

        @functools.cache
        def start(workers, devices):
            folder, cases = tmp_path_factory.mktemp("workers"), PLAN[workers, devices]
            shutil.copytree(SAVED / "run", folder / "earlier")
            tasks = Cluster("sharded.py", folder, "worker", devices, *cases, worker=workers)
            return started.enter_context(contextlib.closing(tasks))

        yield start


@runs(sharded.RULES | sharded.WITH_OPTIONS | sharded.TRACED | sharded.CHECKS)
def test_each_worker_passes_its_checks_and_all_agree(cluster, workers, devices, case):
    first, *others = cluster(workers, devices).results(case)
    for other in others:
        harness.assert_identical(other, first)


@pytest.mark.slow
@runs(fits.CASES)
def test_fit_equals_one_device(cluster, workers, devices, case):
    for result in cluster(workers, devices).results(case):
        fits.assert_same(result, fits.on_one_device(case))


@pytest.mark.slow
@runs(["from_files", "from_python"])
def test_data_of_any_source_is_read_as_on_one_device(cluster, tmp_path, workers, devices, case):
    expected = getattr(feeding, case)(fits.ONE_DEVICE, tmp_path)
    for result in cluster(workers, devices).results(case):
        fits.assert_same(result, expected)


if "CPU" in harness.CUDA_DEVICES:

    @pytest.mark.slow
    def test_overflows_bad_ids_and_short_batches_in_the_compiled_cuda_calls(tmp_path):
        """With `TSO_CUDA=1` and no `-k`, all the other cases run on the stand-in too."""
        cases = "faults", "bad_id_in_fit", "with_ragged_strings"
        tasks = Cluster("sharded.py", tmp_path, "worker", 2, *cases, worker=2)
        with contextlib.closing(tasks):
            for case in cases[:2]:
                harness.assert_identical(*tasks.results(case))
            for result in tasks.results(cases[2]):
                fits.assert_same(result, fits.on_one_device(cases[2]))


@pytest.mark.slow
def test_twelve_workers_equal_one_device_and_other_tasks_only_watch(tmp_path):
    """TensorFlow ranks worker 10 before worker 2."""
    jobs = {"chief": 1, "worker": 11, "evaluator": 1, "ps": 1}
    with contextlib.closing(ForkedCluster("many.py", tmp_path / "all", "worker", **jobs)) as tasks:
        expected = many.train(fits.ONE_DEVICE, tmp_path / "one")
        *workers, evaluator, ps = tasks.results("outcome")
    assert len(workers) == 12
    for result in workers:
        fits.assert_same(result, expected)
    loss = np.mean((expected["trained"][-1][:, 0] - many.TARGETS) ** 2)
    for result in (evaluator, ps):
        fits.assert_same(result, {"restored": expected["restored"], "loss": [loss]})


@pytest.mark.slow
def test_writes_resizing_and_whole_files(cluster, tmp_path):
    for result in cluster(2, 1).results("by_hand"):
        fits.assert_same(result, sharded.by_hand(fits.ONE_DEVICE, tmp_path))


@pytest.mark.slow
def test_keras_2_fits_too(cluster):
    for result in cluster(2, 1).results("keras_2"):
        fits.assert_same(result, sharded.keras_2(fits.ONE_DEVICE))


@pytest.mark.slow
def test_hooks_and_stock_optimizers_of_keras_2_survive_empty_batches(cluster):
    expected = multi_worker.in_a_branch(fits.ONE_DEVICE)
    for result in cluster(2, 1).results("in_a_branch"):
        fits.assert_same(result, expected)


@pytest.mark.slow
def test_a_second_strategy_in_each_process(cluster):
    harness.assert_identical(*cluster(2, 1).results("another_strategy"))


@pytest.mark.slow
def test_each_worker_saves_what_has_changed_in_its_share(cluster, tmp_path):
    two = cluster(2, 1)
    saved, expected = two.results("saving")[0], sharded.saving(fits.ONE_DEVICE, tmp_path)
    fits.assert_same(saved, expected)
    run = two.folder / "run"
    assert increments.manifest(run, 1)["changes"][0] is None
    for worker in range(2):
        full, *later = (f.stat().st_size for f in sorted(run.glob(f"*/worker-{worker}.npz")))
        assert len(later) == 2 and max(later) < full / 5
    fits.assert_same(sharded.resuming(fits.ONE_DEVICE, run), saved)


def released(folder=SAVED):
    return {name: arrays(folder / f"{name}.npz") for name in ("saved", "resumed")}


@pytest.mark.slow
@runs(["resuming"])
def test_saves_of_two_workers_resume_on_other_shards(cluster, workers, devices, case):
    for result in cluster(workers, devices).results(case):
        fits.assert_same(result, released())


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_saves_of_two_workers_resume_on_one(tmp_path, version):
    folder = FIXTURES.parent / version / SAVED.name
    run = shutil.copytree(folder / "run", tmp_path / "run")
    fits.assert_same(sharded.resuming(fits.ONE_DEVICE, run), released(folder))
    assert [path.name for path in run.iterdir()] == ["save-00000004.npz"]
