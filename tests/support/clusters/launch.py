"""Starts the processes of a cluster on this machine, and brings the tests their results."""

import contextlib
import os
import pickle
import subprocess
import sys
import time
import traceback
import warnings
from pathlib import Path

import tensorflow as tf

import local_cluster
from support import processes

HERE = Path(__file__).parent
TIME_LIMIT = 900


def gpu_for(index):
    """One of the GPUs that this process sees, if any. Tasks share them when there are too few."""
    count = len(tf.config.list_physical_devices("GPU"))
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(count)))).split(",")
    return names[index % count] if count else "-1"


class Cluster:
    """Runs `script` once for each task. The tasks of the job `reporting` end; the others serve."""

    #: The task that is meant to die.
    victim = None

    def __init__(self, script, folder, reporting, *arguments, **jobs):
        folder.mkdir(exist_ok=True)
        self.folder, self.deadline = folder, time.monotonic() + TIME_LIMIT
        self.reporters = [f"{reporting}{index}" for index in range(jobs[reporting])]
        self.processes, self._network = {}, contextlib.ExitStack()
        try:
            prefix = self._network.enter_context(local_cluster.private_network())
        except local_cluster.NoPrivateNetworkError as error:
            warnings.warn(f"The cluster's ports are open to the network: {error}", stacklevel=2)
            prefix = []
        for (job, index), variables in local_cluster.tasks(jobs).items():
            task, gpu = f"{job}{index}", "-1" if job == "ps" else gpu_for(index)
            python = sys.executable, "-X", "faulthandler"
            with open(folder / f"{task}.log", "w") as log:
                self.processes[task] = subprocess.Popen(
                    [*prefix, *python, HERE / script, folder / task, *map(str, arguments)],
                    env=processes.environment(CUDA_VISIBLE_DEVICES=gpu, **variables),
                    stdout=log,
                    stderr=log,
                )

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()
        self._network.close()

    def log(self, task):
        return (self.folder / f"{task}.log").read_text()

    def results(self, key):
        """What each reporting task recorded under `key`, as soon as it is there."""
        return [self._result(task, key) for task in self.reporters if task != self.victim]

    def _result(self, task, key):
        file = self.folder / task / key
        while not file.exists():
            failed = any(p.poll() for name, p in self.processes.items() if name != self.victim)
            over = self.processes[task].poll() is not None or time.monotonic() > self.deadline
            if (failed or over) and not file.exists():
                tails = "\n-----\n".join(self.log(name)[-3000:] for name in self.processes)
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
