"""Starts the processes of a cluster on 127.0.0.1, and carries their results back to the tests."""

import contextlib
import json
import os
import pickle
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import tensorflow as tf

from support import processes

HERE = Path(__file__).parent
TIME_LIMIT = 300


def addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]


def gpu_for(index):
    """One of the GPUs that this process sees, if any. Tasks share them when there are too few."""
    count = len(tf.config.list_physical_devices("GPU"))
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return names[index % count] if count else "-1"


class Cluster:
    """Runs `script` once for each task. The tasks of the job `reporting` end; the others serve."""

    def __init__(self, script, folder, reporting, **jobs):
        free = iter(addresses(sum(jobs.values())))
        spec = {job: [next(free) for _ in range(count)] for job, count in jobs.items()}
        self.folder, self.deadline = folder, time.monotonic() + TIME_LIMIT
        self.reporters = [f"{reporting}{index}" for index in range(jobs[reporting])]
        self.processes = {}
        for job, count in jobs.items():
            for index in range(count):
                task = {"cluster": spec, "task": {"type": job, "index": index}}
                environment = processes.environment(
                    TF_CONFIG=json.dumps(task),
                    CUDA_VISIBLE_DEVICES="-1" if job == "ps" else gpu_for(index),
                    no_grpc_proxy="127.0.0.1",
                )
                with open(folder / f"{job}{index}.log", "w") as log:
                    self.processes[f"{job}{index}"] = subprocess.Popen(
                        [
                            sys.executable,
                            "-X",
                            "faulthandler",
                            HERE / script,
                            folder / f"{job}{index}",
                        ],
                        env=environment,
                        stdout=log,
                        stderr=log,
                    )

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()

    def results(self, key):
        """What each reporting task recorded under `key`, as soon as it is there."""
        return [self._result(task, key) for task in self.reporters]

    def _result(self, task, key):
        file = self.folder / task / key
        while not file.exists():
            failed = any(process.poll() for process in self.processes.values())
            over = self.processes[task].poll() is not None or time.monotonic() > self.deadline
            if (failed or over) and not file.exists():
                logs = [(self.folder / f"{name}.log").read_text() for name in self.processes]
                tails = "\n-----\n".join(log[-3000:] for log in logs)
                raise AssertionError(f"Task {task} gave no result for {key}.\n{tails}")
            time.sleep(0.05)
        succeeded, value = pickle.loads(file.read_bytes())
        assert succeeded, value
        return value


def own_folder():
    folder = Path(sys.argv[1])
    folder.mkdir(exist_ok=True)
    return folder


def record(key, function, *args, **kwargs):
    """In a task: keeps the function's result, or its traceback, for `Cluster.results`."""
    try:
        outcome = True, function(*args, **kwargs)
    except Exception:
        outcome = False, traceback.format_exc()
    draft = own_folder() / "draft"
    draft.write_bytes(pickle.dumps(outcome))
    draft.rename(own_folder() / key)


def error_of(function, *args):
    """The message of the error that the function raises; None if it raises none."""
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None
