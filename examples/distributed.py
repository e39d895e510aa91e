"""Trains a recommender with `fit` on a cluster whose workers each hold a share of the tables.

    python examples/distributed.py

starts two workers on this machine, in a network of their own. If there are GPUs, the workers share
them out. On a real cluster, run the script once on each machine with `TF_CONFIG` set.
"""

from __future__ import annotations

import argparse
import os
import sys

import local_cluster

BATCH, HISTORY, WIDTH, STEPS = 512, 8, 16, 50


def report(line: str) -> None:
    """Writes a line in one piece, as the workers share an output. Unbuffered, `print` takes two."""
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def train(rows: int, epochs: int, checkpoints: str | None) -> None:
    """The work of one worker."""
    import keras
    import tensorflow as tf

    import tf_sparse_opt as tso

    gpus = tf.config.list_physical_devices("GPU")
    if gpus and "LOCAL_WORKER" in os.environ:
        index, workers = map(int, os.environ["LOCAL_WORKER"].split("/"))
        share = len(gpus) // workers
        gpus = gpus[index * share :][: max(share, 1)]
        tf.config.set_visible_devices(gpus, "GPU")
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    # NCCL refuses two workers on one GPU. RING runs anywhere.
    ring = tf.distribute.experimental.CommunicationImplementation.RING
    strategy = tso.distribute.MultiWorkerMirroredStrategy(
        communication_options=tf.distribute.experimental.CommunicationOptions(implementation=ring)
    )

    with strategy.scope():
        history, item = keras.Input((HISTORY,), dtype="int64"), keras.Input((), dtype="int64")
        taste = tso.layers.EmbeddingBag(rows, WIDTH, placement="sharded")(history)
        vector = tso.layers.Embedding(rows, WIDTH, placement="sharded")(item)
        model = keras.Model([history, item], keras.layers.Dot(axes=1)([taste, vector]))
        model.compile(tso.Adam(0.05), "mse")

    def ratings(seed: int) -> tf.data.Dataset:
        """Made-up ratings in which low ids are popular. Each worker takes its part of a batch."""

        def draw(number: tf.Tensor) -> tuple[tuple[tf.Tensor, tf.Tensor], tf.Tensor]:
            uniform = tf.random.stateless_uniform([BATCH, HISTORY + 1], [seed, number])
            ids = tf.floor(float(rows) ** (uniform**2)) - 1
            rating = tf.reduce_mean(tf.cos(ids[:, 1:] - ids[:, :1]), 1, keepdims=True)
            return (tf.cast(ids[:, 1:], tf.int64), tf.cast(ids[:, 0], tf.int64)), rating

        return tf.data.Dataset.counter(dtype=tf.int32).map(draw)

    def log(epoch: int, logs: dict[str, float]) -> None:
        report(f"epoch {epoch + 1}: loss {logs['loss']:.4f}, held out {logs['val_loss']:.4f}")

    worker = strategy.cluster_resolver.task_id
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=log)] if worker == 0 else []
    callbacks += [tso.callbacks.IncrementalCheckpoint(checkpoints)] if checkpoints else []
    held_out = ratings(1).take(4)
    model.fit(
        ratings(0),
        epochs=epochs,
        steps_per_epoch=STEPS,
        validation_data=held_out,
        callbacks=callbacks,
        shuffle=False,
        verbose=0,
    )
    predictions = model.predict(held_out, verbose=0)  # Every worker gets all of them.
    device = f"{len(gpus)} GPU(s)" if gpus else "the CPU"
    report(f"worker {worker} on {device}: mean prediction {predictions.mean():.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows of each table")
    parser.add_argument("--epochs", type=int, default=4, help=f"each has {STEPS} steps")
    parser.add_argument("--workers", type=int, default=2, help="how many to start on this machine")
    parser.add_argument("--checkpoints", help="a folder to save the run in, and to resume it from")
    parser.add_argument(
        "--open-ports",
        action="store_true",
        help="do without a network of their own: anyone who reaches this machine can then run code",
    )
    arguments = parser.parse_args()
    if min(arguments.rows, arguments.epochs, arguments.workers) < 1:
        parser.error("--rows, --epochs and --workers must be at least 1")
    if "TF_CONFIG" in os.environ:
        train(arguments.rows, arguments.epochs, arguments.checkpoints)
        return
    command = [sys.executable, *sys.argv]
    try:
        sys.exit(local_cluster.run(command, arguments.workers, arguments.open_ports))
    except local_cluster.NoPrivateNetworkError as error:
        sys.exit(
            f"The workers cannot get a network of their own: {error}. Without one, anyone who "
            "reaches this machine can run code on it while they train. On a network that you "
            "trust, pass --open-ports."
        )


if __name__ == "__main__":
    main()
