"""Saves time in a process that runs tests, mostly what TensorFlow spends on help with debugging."""

import functools
import gc

import tensorflow as tf
from tensorflow.python.framework import ops


def _without_autotuner(dataset):
    """Freeing an old iterator may wait a minute for the autotuner's thread to wake."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def speed_up():
    # Tracing makes many small objects, and each full collection would walk all of TensorFlow.
    gc.freeze()
    gc.set_threshold(200_000, 20, 50)
    tf.debugging.disable_traceback_filtering()  # It wraps every call.
    # Each op of a graph would record the whole Python stack.
    ops._create_c_op = functools.partial(ops._create_c_op, extract_traceback=False)
    tf.data.Dataset._apply_debug_options = _without_autotuner  # Each new iterator calls it.


def with_room_for_frames(function, *arguments):
    """Calls the function with half a megabyte of room for Python's frames.

    Python 3.11 keeps frames in blocks of 16 KiB, and maps and unmaps a block whenever a call
    crosses the end of one. Tracing does so all the time. This function claims a frame of just over
    512 KiB, so Python gives it a block of 1 MiB, and the deeper calls use the rest.
    """
    return function(*arguments)


with_room_for_frames.__code__ = with_room_for_frames.__code__.replace(co_stacksize=2**16)
