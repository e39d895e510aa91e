"""Starts the processes of a cluster on this machine, and brings the tests their results."""

import contextlib
import json
import os
import pickle
import signal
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
        self._start([*prefix, sys.executable, "-X", "faulthandler", HERE / script], arguments, jobs)

    def _start(self, command, arguments, jobs):
        for (job, index), variables in local_cluster.tasks(jobs).items():
            task, gpu = f"{job}{index}", "-1" if job == "ps" else gpu_for(index)
            with open(self.folder / f"{task}.log", "w") as log:
                self.processes[task] = subprocess.Popen(
                    [*command, self.folder / task, *map(str, arguments)],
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


class ForkedCluster(Cluster):
    """For many tasks, on the CPU. The script runs once, and calls `fork` after its imports.

    Every task reports, in the order of `jobs`.
    """

    def _start(self, command, arguments, jobs):
        tasks = {f"{job}{index}": env for (job, index), env in local_cluster.tasks(jobs).items()}
        with open(self.folder / "parent.log", "w") as log:
            self._parent = subprocess.Popen(
                [*command, self.folder, *map(str, arguments)],
                env=processes.environment(CUDA_VISIBLE_DEVICES="-1", TASKS=json.dumps(tasks)),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self.reporters = list(tasks)
        self.processes = dict.fromkeys(["parent", *tasks], self._parent)
        for task in tasks:
            (self.folder / f"{task}.log").touch()

    def close(self):
        self._parent.communicate()
        self._network.close()


def fork(work):
    """Runs `work` in a child for each task, until one of them dies or the test closes the input."""
    children = []
    for task, variables in json.loads(os.environ["TASKS"]).items():
        if pid := os.fork():
            children.append(pid)
            continue
        try:
            sys.argv[1] = os.path.join(sys.argv[1], task)
            log = os.open(f"{sys.argv[1]}.log", os.O_WRONLY | os.O_CREAT)
            os.dup2(log, 1), os.dup2(log, 2)
            os.environ.update(variables)
            work()
            sys.stdin.read()  # The other tasks may still be fetching from this one.
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    children.remove(os.wait()[0])
    for pid in children:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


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
