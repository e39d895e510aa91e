"""Trains a recommender with two large tables on a cluster of two workers.

    python examples/distributed.py

starts both workers on this machine. If it has two GPUs or more, the workers share them out; if it
has one, both use it. On a real cluster, run the script once on each machine with `TF_CONFIG` set.

Keras 3's `fit` does not run under MultiWorkerMirroredStrategy, so the loop is written out. Only the
rows of each batch travel between the workers.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import zlib

WORKERS, BATCH, WIDTH = 2, 512, 16


def report(line: str) -> None:
    """Writes a line in one piece, as the workers share an output. Unbuffered, `print` takes two."""
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def train(rows: int, steps: int) -> None:
    """The work of one worker."""
    import keras
    import tensorflow as tf

    import tf_sparse_opt as tso

    gpus = tf.config.list_physical_devices("GPU")
    if gpus and "LOCAL_WORKER" in os.environ:
        share = len(gpus) // WORKERS
        gpus = gpus[int(os.environ["LOCAL_WORKER"]) * share :][: max(share, 1)]
        tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    # NCCL refuses two workers on one GPU. RING runs anywhere.
    ring = tf.distribute.experimental.CommunicationImplementation.RING
    strategy = tf.distribute.MultiWorkerMirroredStrategy(
        communication_options=tf.distribute.experimental.CommunicationOptions(implementation=ring)
    )
    worker = strategy.cluster_resolver.task_id

    with strategy.scope():
        users, items = keras.Input((), dtype="int64"), keras.Input((), dtype="int64")
        vectors = [tso.layers.Embedding(rows, WIDTH)(ids) for ids in (users, items)]
        model = keras.Model([users, items], keras.layers.Dot(axes=1)(vectors))
        optimizer = tso.LazyAdam(0.05)

    def ratings(context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Made-up ratings in which low ids are popular, as they are in a sorted vocabulary."""
        size = context.get_per_replica_batch_size(BATCH)

        def draw(number: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            uniform = tf.random.stateless_uniform([2, size], [context.input_pipeline_id, number])
            user, item = tf.unstack(tf.floor(float(rows) ** (uniform**2)) - 1)
            return tf.cast(user, tf.int64), tf.cast(item, tf.int64), tf.cos(user - item)

        return tf.data.Dataset.counter(dtype=tf.int32).map(draw)

    def on_replica(user: tf.Tensor, item: tf.Tensor, rating: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            errors = tf.square(model([user, item])[:, 0] - rating)
            loss = tf.nn.compute_average_loss(errors, global_batch_size=BATCH)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    @tf.function
    def step(batches: tf.distribute.DistributedIterator) -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(on_replica, next(batches)), axis=None)

    batches = iter(strategy.distribute_datasets_from_function(ratings))
    for number in range(1, steps + 1):
        loss = float(step(batches))
        if worker == 0 and (number in (1, steps) or number % 50 == 0):
            report(f"step {number}: loss {loss:.4f}")
    checksum = zlib.crc32(b"".join(table.tobytes() for table in model.get_weights()))
    device = f"{len(gpus)} GPU(s)" if gpus else "the CPU"
    report(f"worker {worker} on {device}: checksum of the tables {checksum:08x}")


def launch() -> int:
    """Runs this script once for each worker, and ends them all if one fails."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(WORKERS)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in sockets]}
    workers = []
    try:
        for index in range(WORKERS):
            config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
            environment = {
                "TF_CPP_MIN_LOG_LEVEL": "2",
                **os.environ,
                "TF_CONFIG": json.dumps(config),
                "LOCAL_WORKER": str(index),
                "no_grpc_proxy": "127.0.0.1",
            }
            workers.append(subprocess.Popen([sys.executable, *sys.argv], env=environment))
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
        return int(any(codes))
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows of each table")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    if "TF_CONFIG" in os.environ:
        train(arguments.rows, arguments.steps)
    else:
        sys.exit(launch())


if __name__ == "__main__":
    main()
