"""Starts the tasks of a TensorFlow cluster on this machine, out of the network's reach.

A TensorFlow server listens on every interface, even when its address is 127.0.0.1, and lets anyone
who connects run code. So the tasks get a network namespace of their own, which has only a loopback
interface. That takes Linux, with user namespaces allowed, and `unshare` and `nsenter`.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

#: Brings the loopback interface up (SIOCSIFFLAGS), and keeps the namespace until its input ends.
_HOLDER = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
print("up", flush=True)
sys.stdin.read()
"""


class NoPrivateNetworkError(RuntimeError):
    """This system gives no network namespace."""


@contextlib.contextmanager
def private_network() -> Iterator[list[str]]:
    """Gives the words to put before a command, so that it runs in the one new namespace."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        raise NoPrivateNetworkError("`unshare` or `nsenter` is not installed")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _HOLDER]
    pipes: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise NoPrivateNetworkError(holder.communicate()[1].strip())
        yield ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]


def tasks(jobs: Mapping[str, int]) -> dict[tuple[str, int], dict[str, str]]:
    """For each task of these jobs, the environment variables that tell it of the cluster."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(sum(jobs.values()))]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        free = iter([f"127.0.0.1:{each.getsockname()[1]}" for each in sockets])
    cluster = {job: [next(free) for _ in range(count)] for job, count in jobs.items()}
    return {
        (job, index): {
            "TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}}),
            "no_grpc_proxy": "127.0.0.1",
        }
        for job, count in jobs.items()
        for index in range(count)
    }


def run(command: Sequence[str], workers: int, open_ports: bool = False) -> int:
    """Runs the command once for each worker, and ends them all if one fails. Returns 0 or 1."""
    with contextlib.ExitStack() as stack:
        prefix = [] if open_ports else stack.enter_context(private_network())
        started = []
        for (_, index), variables in tasks({"worker": workers}).items():
            own = {"TF_CPP_MIN_LOG_LEVEL": "2", **os.environ, "LOCAL_WORKER": f"{index}/{workers}"}
            process = subprocess.Popen([*prefix, *command], env=own | variables)
            stack.enter_context(process)
            stack.callback(process.kill)
            started.append(process)
        while None in (codes := [process.poll() for process in started]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
