import contextlib
import os
import re
import runpy
import signal
import subprocess
import sys
from unittest import mock

import pytest

import local_cluster
from support import ROOT

EXAMPLE = ROOT / "examples" / "distributed.py"


def has_private_network():
    with contextlib.suppress(local_cluster.NoPrivateNetworkError), local_cluster.private_network():
        return True
    return False


@pytest.mark.slow
def test_example_learns_and_its_workers_agree(tmp_path):
    command = [
        sys.executable,
        EXAMPLE,
        "--rows",
        "1000",
        "--epochs",
        "2",
        "--checkpoints",
        tmp_path,
    ]
    command += [] if has_private_network() else ["--open-ports"]
    unbuffered = {**os.environ, "PYTHONUNBUFFERED": "1"}  # Each write reaches the shared pipe.
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True, env=unbuffered
    )
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        with contextlib.suppress(ProcessLookupError):  # After a time-out, its workers too.
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode == 0
    assert len(output.splitlines()) == 4, output
    losses = r"^epoch \d+: loss (\d+\.\d{4}), held out (\d+\.\d{4})$"
    (first, _), (_, last) = re.findall(losses, output, re.M)
    assert float(last) < float(first) / 2
    assert len(list(tmp_path.glob("save-00000002.*/worker-*.npz"))) == 2
    mean = r"^worker [01] on (?:the CPU|\d+ GPU\(s\)): mean prediction (\S+)$"
    one, other = re.findall(mean, output, re.M)
    assert one == other


@pytest.mark.skipif(not has_private_network(), reason="This system gives no network namespace.")
def test_the_workers_network_has_only_a_loopback_interface():
    with local_cluster.private_network() as prefix:
        code = "import socket; print(*(name for _, name in socket.if_nameindex()))"
        done = subprocess.run([*prefix, sys.executable, "-c", code], capture_output=True, text=True)
        own = subprocess.check_output([*prefix, "readlink", "/proc/self/ns/net"], text=True)
    assert own.strip() != os.readlink("/proc/self/ns/net")
    assert "lo" in done.stdout.split() and not re.search(r"\b(eth|en|wl)", done.stdout)


@pytest.mark.parametrize("unshare", [None, "echo Operation not permitted >&2; exit 1"])
def test_without_a_namespace_it_asks_for_a_flag(tmp_path, unshare):
    for name in ("unshare", "nsenter") if unshare else ():
        (tmp_path / name).write_text(f"#!/bin/sh\n{unshare}\n")
        (tmp_path / name).chmod(0o755)
    bare = {**os.environ, "PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, EXAMPLE], env=bare, capture_output=True, text=True)
    assert done.returncode == 1 and "--open-ports" in done.stderr
    assert ("not permitted" if unshare else "not installed") in done.stderr


def test_a_line_is_one_write():
    """The run above shows a line written in pieces only if the workers happen to collide."""
    with contextlib.redirect_stdout(mock.Mock()) as stdout:
        runpy.run_path(str(EXAMPLE))["report"]("a line")
    assert stdout.mock_calls == [mock.call.write("a line\n"), mock.call.flush()]
