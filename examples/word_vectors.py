"""Train subword word vectors in a table of a million rows, with sparse NovoGrad.

A word's vector is the mean of the rows that the word and its character n-grams hash to. Training
is skip-gram with negative sampling: tell a word that stood nearby from words drawn at random.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

import keras
import numpy as np
import tensorflow as tf

import tf_sparse_opt as tso
from text_corpus import read_text, split_corpus, split_words

NGRAM_SIZES = (3, 4, 5)
MAX_PIECES = 32
WINDOW = 5
NEGATIVES = 5
SUBSAMPLING = 1e-3
DEFAULT_WORDS = ("exception", "integer", "loop", "dictionary", "argument", "debuger")

Batch = tuple[tuple[np.ndarray, np.ndarray], np.ndarray]


def hash_pieces(words: Any, rows: int) -> tf.Tensor:
    """The table rows of each word and of its character n-grams, padded with row 0."""
    marked = "<" + tf.convert_to_tensor(words, tf.string) + ">"
    ngrams = tf.strings.ngrams(tf.strings.unicode_split(marked, "UTF-8"), NGRAM_SIZES, separator="")
    pieces = tf.concat([marked[:, None], ngrams], axis=1)
    ids = 1 + tf.strings.to_hash_bucket_fast(pieces, rows - 1)
    return ids.to_tensor(shape=[None, MAX_PIECES])


def batches(
    text: np.ndarray, counts: np.ndarray, pieces: np.ndarray, size: int, rng: np.random.Generator
) -> Iterator[Batch]:
    """Endless batches of a word's pieces and its candidates, of which the first stood near it."""
    # As in word2vec, common words are thinned out, and noise follows frequency to the power 3/4.
    keep = np.sqrt(SUBSAMPLING * counts.sum() / counts)
    keep /= min(keep.max(), 1)  # The rarest word is always kept, even in a tiny vocabulary.
    noise = np.cumsum((counts * np.minimum(keep, 1)) ** 0.75)
    labels = np.zeros((size, 1 + NEGATIVES), np.float32)
    labels[:, 0] = 1
    while True:
        thinned = text[rng.random(len(text)) < keep[text]]
        if len(thinned) <= WINDOW:
            thinned = text
        for _ in range(1 + len(thinned) // size):
            at = rng.integers(len(thinned), size=size)
            reach = rng.integers(1, WINDOW + 1, size)
            offset = rng.integers(1, reach + 1) * rng.choice([-1, 1], size)
            near = thinned[(at + offset) % len(thinned)]
            random = np.searchsorted(noise, noise[-1] * rng.random((size, NEGATIVES)))
            yield (pieces[thinned[at]], np.column_stack([near, random])), labels


class SkipGram(keras.Model):
    """Scores how likely each candidate is to stand near a word."""

    def __init__(self, rows: int, vocabulary_size: int, width: int) -> None:
        super().__init__()
        self.pieces = tso.layers.Embedding(rows, width, name="pieces")
        self.contexts = tso.layers.Embedding(vocabulary_size, width, name="contexts")
        self.train_graph: tf.Graph | None = None

    def encode(self, pieces: tf.Tensor) -> tf.Tensor:
        present = tf.cast(pieces > 0, self.compute_dtype)
        weights = present / tf.reduce_sum(present, axis=1, keepdims=True)
        return tf.einsum("bp,bpd->bd", weights, self.pieces(pieces))

    def call(self, inputs: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        pieces, candidates = inputs
        return tf.einsum("bd,bcd->bc", self.encode(pieces), self.contexts(candidates))

    def train_step(self, data: Any) -> Any:
        self.train_graph = tf.compat.v1.get_default_graph()
        return super().train_step(data)

    def update_path(self) -> str:
        """Which path the optimizer took, read from the graph that `fit` traced and ran."""
        assert self.train_graph is not None, "Call `fit` first."
        graph = self.train_graph.as_graph_def()
        nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
        if any(node.op == "TsoApply" for node in nodes):
            return "fused (the train step holds the TsoApply op)"
        return "portable (the train step holds no TsoApply op)"


def pair_loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits), axis=1)


class Progress(keras.callbacks.Callback):
    """Times each step, and prints a line ten times in a run."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps = steps
        self.seconds: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.started = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])
        self.seconds.append(time.perf_counter() - self.started)
        if (batch + 1) % max(self.steps // 10, 1) == 0:
            print(f"  step {batch + 1:>6}/{self.steps}  mean training loss {loss:.3f}", flush=True)


def word_vectors(model: SkipGram, words: Any) -> tf.Tensor:
    return model.encode(hash_pieces(words, model.pieces.input_dim))


def print_neighbours(model: SkipGram, vocabulary: list[str], words: list[str]) -> None:
    known = word_vectors(model, vocabulary)
    # Negative sampling gives all vectors a common part, which says nothing about any one word.
    centre = tf.reduce_mean(known, axis=0)
    known, asked = (
        tf.math.l2_normalize(vectors - centre, axis=1).numpy()
        for vectors in (known, word_vectors(model, words))
    )
    print("Nearest neighbours:")
    for word, vector in zip(words, asked, strict=True):
        nearest = [vocabulary[i] for i in np.argsort(-known @ vector)[:7] if vocabulary[i] != word]
        note = "" if word in vocabulary else " (not in the vocabulary)"
        print(f"  {word}{note}: {', '.join(nearest[:6])}")


def export_and_check(model: SkipGram, words: list[str], folder: Path) -> None:
    """Writes a SavedModel whose `serve` maps strings to vectors, and compares it with `model`."""
    archive = keras.export.ExportArchive()
    archive.track(model.pieces)
    archive.add_endpoint(
        "serve",
        lambda words: word_vectors(model, words),
        input_signature=[tf.TensorSpec([None], tf.string, name="words")],
    )
    archive.write_out(str(folder), verbose=False)
    loaded = tf.saved_model.load(str(folder))
    served = loaded.serve(tf.constant(words))
    np.testing.assert_allclose(served, word_vectors(model, words), rtol=1e-5, atol=1e-6)
    print(f"Exported {folder}; loaded again, it gives the same vectors for {len(words):,} words.")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="text files (default: Python's language reference)")
    add("--encoding", help="of the files, such as cp1252 or utf-16 (default: UTF-8)")
    add("--words", nargs="+", help="words to show the neighbours of")
    add("--rows", type=int, default=1_000_000, help="rows of the table (default: %(default)s)")
    add("--width", type=int, default=64, help="length of a vector (default: %(default)s)")
    add("--steps", type=int, default=3000, help="training steps (default: %(default)s)")
    add("--batch-size", type=int, default=512, help="word pairs a step (default: %(default)s)")
    add("--learning-rate", type=float, default=0.4, help="at the start (default: %(default)s)")
    add("--weight-decay", type=float, default=5e-4, help="NovoGrad's (default: %(default)s)")
    add("--portable", action="store_true", help="do not use the fused kernel")
    add("--out", type=Path, default=Path("out/word_vectors"), help="default: %(default)s")
    args = parser.parse_args(argv)
    minimums = {"rows": 2, "width": 1, "steps": 1, "batch_size": 1}
    for name, least in {**minimums, "learning_rate": 0, "weight_decay": 0}.items():
        if not least <= getattr(args, name) < float("inf"):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    texts = [read_text(path, args.encoding) for path in args.files] or list(topics.values())
    vocabulary, training, held_out = split_corpus(texts)
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"Cannot write to {args.out}: {error.strerror}.") from None
    print(
        f"{len(training):,} words to train on, {len(held_out):,} held out, "
        f"{len(vocabulary):,} different. Table: {args.rows:,} x {args.width}."
    )

    keras.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    counts, pieces = np.bincount(training), hash_pieces(vocabulary, args.rows).numpy()
    test_x, test_y = next(batches(held_out, counts, pieces, 20_000, rng))

    model = SkipGram(args.rows, len(vocabulary), args.width)
    optimizer = tso.NovoGrad(
        keras.optimizers.schedules.CosineDecay(args.learning_rate, args.steps),
        weight_decay=args.weight_decay,
        fused=False if args.portable else None,
    )
    model.compile(optimizer=optimizer, loss=pair_loss)

    before = model.evaluate(test_x, test_y, batch_size=2000, verbose=0)
    print(f"Held-out loss before: {before:.3f}", flush=True)
    progress = Progress(args.steps)
    model.fit(
        batches(training, counts, pieces, args.batch_size, rng),
        steps_per_epoch=args.steps,
        shuffle=False,
        callbacks=[progress],
        verbose=0,
    )
    after = model.evaluate(test_x, test_y, batch_size=2000, verbose=0)
    blind = np.log(1 + NEGATIVES) + NEGATIVES * np.log(1 + 1 / NEGATIVES)
    print(f"Held-out loss after: {after:.3f} (the best constant score gives {blind:.3f})")
    print(f"Step time: {1000 * np.median(progress.seconds):.1f} ms (median)")
    print(f"Update path: {model.update_path()}")

    fairly_common = vocabulary[len(vocabulary) // 20 :][:6]
    words = split_words(" ".join(args.words or ([] if args.files else DEFAULT_WORDS)))
    words = words or fairly_common
    print_neighbours(model, vocabulary, words)
    export_and_check(model, [*words, *vocabulary], args.out)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # The output's encoding may lack a letter.
    main()
