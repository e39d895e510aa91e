"""A new server can always start from the folder, which stays small and uses no number twice."""

import os
import shutil
import uuid

import numpy as np
import pytest
import tensorflow as tf

import tf_sparse_opt as tso
from daily_serving import follow
from support.increments import ROWS, WIDTH, make
from support.serving import assert_serves, names_in, number_of
from support.tf_serving import Replica
from tf_sparse_opt.serving import server
from tf_sparse_opt.serving.catalog import Catalog

gfile = tf.io.gfile
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model, and a folder for it of two exports with two updates each."""
    publisher = tso.Publisher(model := make(), folder := tmp_path_factory.mktemp("published"))
    for number in range(1, 7):
        model.layers[0].assign_rows([number]), publisher.publish(full=number == 4)
    return model, folder


@pytest.fixture
def folder(published, tmp_path):
    return shutil.copytree(published[1], tmp_path / "served")


@pytest.fixture
def store():
    yield (path := f"ram://{uuid.uuid4().hex}/served")
    for file in gfile.glob(f"{path}*"):
        gfile.remove(file)


def flip_a_bit(path, offset):
    data = bytearray(path.read_bytes())
    data[offset(data)] ^= 1
    path.write_bytes(data)


DATA = "00000004/variables/variables.data-00000-of-00001"
LOSSES = {
    "export": lambda f: shutil.rmtree(f / "00000004"),
    "export and updates": lambda f: (
        shutil.rmtree(f / "00000004") or [os.remove(f / f"0000000{n}.npz") for n in (5, 6)]
    ),
    "graph": lambda f: os.remove(f / "00000004/saved_model.pb"),
    "middle update": lambda f: os.remove(f / "00000005.npz"),
    "last update": lambda f: os.remove(f / "00000006.npz"),
    "bit of an export": lambda f: flip_a_bit(f / DATA, lambda data: len(data) // 2),
    "bit of an update": lambda f: flip_a_bit(
        f / "00000005.npz", lambda data: data.index(b"\n", data.index(b"values_2.npy") + 40) + 2
    ),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_lost_or_damaged_entry_leads_to_an_export_with_a_new_number(published, folder, loss):
    LOSSES[loss](folder)
    assert tso.Publisher(published[0], folder).publish() == str(folder / "00000007")


def test_a_running_publisher_notices_losses_and_outlasts_an_emptied_folder(published, folder):
    publisher = tso.Publisher(published[0], folder)
    assert publisher.publish() == str(folder / "00000007.npz")
    os.remove(folder / "00000005.npz")
    assert publisher.publish() == str(folder / "00000008")
    first, _ = publisher.publish(), publisher.publish()
    os.truncate(first, 1000)
    assert publisher.publish() == str(folder / "00000011")
    shutil.rmtree(folder)
    assert publisher.publish() == str(folder / "00000012")


def test_a_server_follows_a_folder_that_was_taken_back_or_started_anew(published, folder):
    served = follow(folder)
    shutil.move(folder / "00000004", folder / "00000004.bak")
    served = follow(folder, served)
    assert int(served.last_update()) == 3
    shutil.rmtree(folder)
    tso.Publisher(other := make(seed=1), folder).publish()
    assert_serves(follow(folder, served), other)


def test_a_broken_export_does_not_count_among_those_that_stay(published, folder):
    shutil.rmtree(folder / "00000004/variables")
    tso.Publisher(published[0], folder).publish()
    assert list(map(number_of, names_in(folder))) == list(range(1, 8))


def test_an_export_follows_once_the_updates_outweigh_the_last(tmp_path):
    publisher, rng = tso.Publisher(model := make(rows=8000), tmp_path), np.random.default_rng(0)
    size = sum(p.stat().st_size for p in tmp_path.joinpath(publisher.publish()).rglob("*.*"))
    while sum(sizes := [path.stat().st_size for path in tmp_path.glob("*.npz")]) <= size:
        model.layers[0].assign_rows(np.arange(4000), rng.normal(size=(4000, WIDTH)))
        assert publisher.publish().endswith(".npz")
    assert len(sizes) > 1 and not tso.Publisher(model, tmp_path).publish().endswith(".npz")


@pytest.mark.parametrize(
    "arguments, first", [({}, 4), ({"max_to_keep": 1}, 7), ({"max_to_keep": None}, 1)]
)
def test_the_newest_exports_stay_with_their_updates(published, folder, arguments, first):
    tso.Publisher(published[0], folder, **arguments).publish(full=True)
    assert list(map(number_of, names_in(folder))) == list(range(first, 8))


def test_a_server_that_has_fallen_behind_is_told_to_load_the_newest_export(published, folder):
    served = tf.saved_model.load(folder / "00000004")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"is at.*load the newest export"):
        served.update(**np.load(folder / "00000006.npz"))
    publisher = tso.Publisher(published[0], folder, max_to_keep=1)
    publisher.publish(full=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="Load the newest export"):
        served.update(**np.load(publisher.publish()))
    assert int(served.last_update()) == 4
    served = follow(folder, served)
    assert int(served.last_update()) == 8
    assert_serves(served, published[0])


def test_a_server_refuses_the_updates_of_a_folder_that_was_put_back(published, folder, tmp_path):
    backup, other = shutil.copytree(folder, tmp_path / "backup"), make(seed=1)
    tso.Publisher(other, folder).publish()
    served, publisher = follow(folder), tso.Publisher(published[0], backup)
    publisher.publish()
    with pytest.raises(tf.errors.InvalidArgumentError, match="not the one that was applied"):
        served.update(**np.load(publisher.publish()))
    assert_serves(served, other)


def test_nothing_is_deleted_that_no_publisher_wrote(published, tmp_path):
    (served := tmp_path / "served").mkdir()
    tf.saved_model.save(tf.train.Checkpoint(v=tf.Variable(1.0)), served / "00000001")
    (served / "00000002").symlink_to(shutil.copytree(published[1] / "00000001", tmp_path / "mine"))
    (served / "20270101").mkdir(), (served / "20270101/clicks.csv").write_text("1")
    np.savez(served / "20270102.npz", clicks=[1]), (served / "20270103.npz").write_text("notes")
    before = set(tmp_path.rglob("*.*"))
    path = tso.Publisher(published[0], served, max_to_keep=1).publish()
    assert number_of(path) == 20270104 and before <= set(tmp_path.rglob("*.*"))


def test_an_update_raises_if_another_writer_has_published_meanwhile(published, folder, monkeypatch):
    def racing(self, parent=None, real=Catalog.next_number):
        monkeypatch.undo(), tso.Publisher(published[0], folder).publish(full=True)
        return real(self, parent)

    monkeypatch.setattr(Catalog, "next_number", racing)
    with pytest.raises(RuntimeError, match="Another writer"):
        tso.Publisher(published[0], folder).publish()
    assert names_in(folder)[-2:] == ["00000006.npz", "00000007"]


def test_no_reader_takes_a_part_of_a_version_from_a_store(store, monkeypatch):
    """After each move or deletion of a file, every version with a graph has all its variables."""
    seen = []

    def watched(call):
        def watching(*arguments):
            call(*arguments)
            for export in (f"{store}/{name}" for name in names_in(store) if name.isdigit()):
                names = "saved_model.pb", "variables/variables.index", DATA[9:]
                seen.append([gfile.exists(f"{export}/{name}") for name in names])

        return watching

    for name in ("rename", "remove"):
        monkeypatch.setattr(gfile, name, watched(getattr(gfile, name)))
    model, served = make(), None
    for number in range(1, 5):
        model.layers[0].assign_rows([ROWS - number])
        tso.Publisher(model, store, max_to_keep=1).publish(full=number == 3)
        assert_serves(served := follow(store, served), model)
    assert names_in(store) == ["00000003", "00000004.npz"]
    assert [False, True, True] in seen and all(all(files) for files in seen if files[0])


def test_an_export_that_a_kill_has_torn_on_a_store_is_replaced(published, store, monkeypatch):
    def dying(source, target, real=gfile.rename):
        if target.endswith("saved_model.pb"):
            raise KeyboardInterrupt
        real(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gfile, "rename", dying)
        tso.Publisher(published[0], store).publish()
    with pytest.raises(OSError, match="does not exist"):
        Replica(f"{store}/00000001")
    tso.Publisher(published[0], store, max_to_keep=None).publish()
    assert names_in(store) == ["00000002"]


def test_a_version_that_is_copied_without_its_variables_does_not_load(folder):
    """TensorFlow Serving skips the restore then, and would report the model as ready."""
    os.remove(folder / "00000004/variables/variables.index")
    assert not server.takes_updates(str(folder / "00000004"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="without its variables"):
        Replica(folder / "00000004")
