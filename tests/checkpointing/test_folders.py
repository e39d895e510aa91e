"""Entries are written beside strays, and where a folder cannot be synced."""

import errno
import os
import uuid
from pathlib import Path

import pytest
import tensorflow as tf

from tf_sparse_opt.files.folder import Folder

gfile = tf.io.gfile
ID = "0123456789abcdef" * 2


def add(folder, number=None):
    number = number or folder.next_number()
    with folder.creating(folder.entry(number)) as path, gfile.GFile(path, "w") as file:
        file.write("entry")
    return number


def attach(folder, number):
    with folder.attaching(path := folder.attachment(number, ID, "part")):
        Path(path).write_text("part")


def make_folder(path):
    path.mkdir(), (path / "inside").touch()


def link_to_folder(path):
    make_folder(target := path.with_name("elsewhere")), path.symlink_to(target)


def dangling(path):
    path.symlink_to("nowhere")


def loop(path):
    path.symlink_to(path.name)


@pytest.mark.parametrize(
    "name, make",
    [
        ("save-3.npz", Path.touch),
        ("save-000000003.npz", Path.touch),
        ("save-00000000.npz", Path.touch),
        ("save-00000003 (copy).npz", Path.touch),
        ("save-00000003.npz\n", Path.touch),
        ("save-0000000\N{ARABIC-INDIC DIGIT NINE}.npz", Path.touch),
        (os.fsdecode(b"save-\xff.npz"), Path.touch),
        ("save-00000002", make_folder),
        ("save-00000009", make_folder),
        ("save-00000009", Path.touch),
        ("save-00000009.npz", make_folder),
        ("save-00000009.npz", dangling),
        (f"save-draft-{ID}", Path.touch),
        (f"save-draft-{ID}", link_to_folder),
        (f"save-00000001.{ID}", Path.touch),
        (f"save-00000001.{ID}", link_to_folder),
        (f"save-1.{ID}", make_folder),
    ],
)
def test_a_stray_is_neither_counted_nor_deleted(tmp_path, name, make):
    make(tmp_path / name)
    strays, folder = set(tmp_path.rglob("*")), Folder(tmp_path, "save-")
    assert folder.entries() == folder.numbers() == []
    assert [add(folder) for _ in range(3)] == folder.numbers() == [1, 2, 3]
    folder.drop_attachments(lambda number, id: False)
    assert set(tmp_path.rglob("*")) == strays | {Path(folder.entry(n)) for n in (1, 2, 3)}


@pytest.mark.parametrize("make", [make_folder, link_to_folder, dangling, loop, os.mkfifo])
def test_the_number_of_a_stray_is_skipped(tmp_path, make):
    make(stray := tmp_path / "save-00000002.npz")
    before, folder = stray.lstat().st_ino, Folder(tmp_path, "save-")
    assert [add(folder) for _ in range(3)] == folder.numbers() == [1, 3, 4]
    assert stray.lstat().st_ino == before


def test_links_to_entries_and_long_numbers_count(tmp_path):
    folder = Folder(tmp_path, counts_folders=True)
    (tmp_path / "00000002.npz").symlink_to(folder.entry(add(folder)))
    link_to_folder(tmp_path / "00000003"), make_folder(tmp_path / "99999999")
    add(folder)
    assert folder.numbers() == [1, 2, 3, 10**8 - 1, 10**8]


def test_another_writers_entry_is_not_skipped(tmp_path):
    folder = Folder(tmp_path)
    own, _ = add(folder), add(Folder(tmp_path))
    with pytest.raises(RuntimeError, match="Another writer"):
        add(folder, folder.next_number(after=own))


def test_a_store_is_asked_once_whether_an_entry_is_a_file(monkeypatch):
    folder = Folder(f"ram://{uuid.uuid4().hex}", "save-")
    strays = ["save-00000002.npz/inside", "save-00000009/inside", "save-7.npz", f"save-draft-{ID}"]
    for stray in (strays := [gfile.join(folder.path, name) for name in strays]):
        gfile.makedirs(os.path.dirname(stray))
        with gfile.GFile(stray, "w") as file:
            file.write("stray")
    assert [add(folder) for _ in range(3)] == folder.numbers() == [1, 3, 4]
    assert all(map(gfile.exists, strays))
    asked, isdir = [], gfile.isdir
    monkeypatch.setattr(gfile, "isdir", lambda path: asked.append(path) or isdir(path))
    assert (folder.numbers(), asked) == ([1, 3, 4], [folder.entry(2)])
    gfile.rmtree(folder.path)


def fail(monkeypatch, call, code, applies):
    """Makes a function of `os` fail for the paths or descriptors that `applies` picks."""
    real = getattr(os, call)

    def failing(target, *arguments, **keywords):
        if applies(target):
            raise OSError(code, os.strerror(code))
        return real(target, *arguments, **keywords)

    monkeypatch.setattr(os, call, failing)


def test_a_parent_that_cannot_be_listed_is_no_obstacle(tmp_path, monkeypatch):
    for call in ("open", "scandir", "listdir"):  # Permissions would not hold for root.
        fail(monkeypatch, call, errno.EACCES, lambda path: str(path) == str(tmp_path))
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.stat(descriptor).st_ino))
    add(folder := Folder(tmp_path / "run"))
    assert synced == [os.stat(path).st_ino for path in (folder.entry(1), folder.path)]


@pytest.mark.parametrize("call", ["open", "fsync"])
@pytest.mark.parametrize("code", [errno.EINVAL, errno.ENOTSUP, errno.EACCES, errno.EROFS])
def test_folders_that_cannot_be_synced_are_no_obstacle(tmp_path, monkeypatch, call, code):
    fail(monkeypatch, call, code, os.path.isdir)
    attach(folder := Folder(tmp_path, counts_folders=True), 1), add(folder)
    with folder.creating(folder.entry(2, "")) as path:
        make_folder(Path(path))
    assert folder.numbers() == [1, 2]


@pytest.mark.parametrize(
    "code, of_folders",
    [(errno.EINVAL, False), (errno.EIO, False), (errno.EIO, True), (errno.ENOSPC, True)],
)
def test_any_other_failure_to_sync_raises_and_adds_no_entry(
    tmp_path, monkeypatch, code, of_folders
):
    fail(monkeypatch, "fsync", code, lambda descriptor: os.path.isdir(descriptor) == of_folders)
    for write in (add, attach):
        with pytest.raises(OSError, match=os.strerror(code)):
            write(Folder(tmp_path), 1)
    assert os.listdir(tmp_path) == [f"00000001.{ID}"]
