"""Real clusters under TensorFlow's own strategies. Their tasks are in `support.clusters`."""

import contextlib

import pytest
import tensorflow as tf

from support import harness
from support.clusters import multi_worker, parameter_server
from support.clusters.launch import Cluster

pytestmark = [pytest.mark.xdist_group("clusters"), pytest.mark.gpu, pytest.mark.slow]
SERVERS = [f"/job:ps/replica:0/task:{index}/device:CPU:0" for index in range(2)]
ONE_DEVICE = tf.distribute.get_strategy()


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with contextlib.closing(Cluster("multi_worker.py", folder, "worker", worker=2)) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("servers"), {"chief": 1, "worker": 1, "ps": 2}
    with contextlib.closing(Cluster("parameter_server.py", folder, "chief", **jobs)) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _soft_placement():
    """The one-device runs are only the yardstick, and may go wherever TensorFlow puts them."""
    tf.config.set_soft_device_placement(True)
    yield
    tf.config.set_soft_device_placement(False)


def check_workers(results, expected):
    first, second = results
    for part in ("weights", "state"):
        harness.assert_identical(first[part], second[part])
    harness.assert_close(first["weights"], expected["weights"])
    assert "CollectiveGatherV2" in first["ops"]  # Rows and their indices cross the wire.
    assert first["table_sized"] == second["table_sized"] == []


def check_fit_fails(ours, stock):
    # Once Keras's own `fit` runs here, docs/distribution.md has to say so.
    assert stock is not None and ours is not None
    assert ours.split(":")[0] == stock.split(":")[0]


@pytest.mark.parametrize("name", harness.OPTIMIZERS)
def test_two_workers_equal_one_device(workers, front, name):
    """In some steps one worker's batch is empty, and in one step both are."""
    expected = multi_worker.plain(ONE_DEVICE, front, name)
    check_workers(workers.results(f"{front}_{name}"), expected)


def test_two_workers_clip_accumulate_and_average(workers, front):
    expected = multi_worker.with_options(ONE_DEVICE, front)
    check_workers(workers.results(f"{front}_options"), expected)


def test_two_workers_stay_identical_through_overflows(workers, front):
    expected = multi_worker.overflows(ONE_DEVICE, front)
    results = workers.results(f"{front}_overflows")
    check_workers(results, expected)
    # Three skips, the last for a sum of two finite values; then two good steps and one doubling.
    assert [(result["skips"], result["scale"]) for result in results] == [(3, 128)] * 2


def test_two_workers_fit_on_keras_2(workers):
    expected = multi_worker.fit(ONE_DEVICE)
    check_workers(workers.results("fit"), expected)


def test_two_workers_admit_the_keys_of_the_joined_batch(workers):
    expected, (first, second) = multi_worker.keyed(ONE_DEVICE), workers.results("keyed")
    harness.assert_identical(first, second)
    harness.assert_identical(first[1:], expected[1:])
    harness.assert_close(first[:1], expected[:1])


def test_two_workers_share_one_folder_of_checkpoints(workers):
    assert workers.results("checkpoints") == [([1, 2, 2], [2, 2])] * 2


def check_servers(result, expected):
    harness.assert_close(result["weights"], expected["weights"])
    assert sorted(result["devices"]) == SERVERS
    assert result["table_sized"] == []


@pytest.mark.parametrize("case", parameter_server.CASES)
def test_partitioned_table_equals_whole_table(servers, case):
    with tf.device("CPU:0"):  # Where the servers keep variables, and `fused=True` needs them.
        expected = parameter_server.train(None, case)
    (result,) = servers.results(case)
    check_servers(result, expected)
    fused, portable = (set(SERVERS), set()) if case == "fused" else (set(), set(SERVERS))
    assert (result["fused_on"], result["row_writes_on"]) == (fused, portable)


def test_partitioned_table_in_fit(servers):
    expected = parameter_server.fit(ONE_DEVICE)
    (result,) = servers.results("fit")
    check_servers(result, expected)
    assert result["iterations"] == 4


@pytest.mark.parametrize("case", ["NovoGrad", "options"])
def test_partitioned_checkpoint_resumes(servers, case):
    (unbroken,) = servers.results(case)
    for built in (False, True):
        (resumed,) = servers.results(f"resumed_{case}_{built}")
        harness.assert_identical(resumed["weights"], unbroken["weights"])


def test_checkpoint_moves_between_partitioned_and_whole(servers):
    (unbroken,), (prefix,) = servers.results("NovoGrad"), servers.results("saved_NovoGrad")
    check_servers(servers.results("resumed_whole")[0], unbroken)
    whole = parameter_server.resume(None, "NovoGrad", prefix, built=False)
    harness.assert_close(whole["weights"], unbroken["weights"])


def test_servers_refuse_loss_scaling_on_keras_2(servers):
    assert "Loss scaling is not supported" in servers.results("loss_scale")[0]


def test_servers_run_a_keras_3_loop_on_a_whole_table(servers):
    expected = parameter_server.train(None, "NovoGrad", harness.KERAS_3)
    (result,) = servers.results("keras3_whole")
    harness.assert_close(result["weights"], expected["weights"])
    assert result["table_sized"] == []
    assert result["row_writes_on"] and result["row_writes_on"] <= set(SERVERS)


def test_keras_3_fit_fails_on_servers(servers):
    check_fit_fails(servers.results("keras3_fit_ours")[0], servers.results("keras3_fit_stock")[0])


def test_servers_refuse_a_partitioned_keras_3_table(servers):
    (message,) = servers.results("keras3_partitioned")
    assert "partitioned variable" in message and "tso.legacy" in message
