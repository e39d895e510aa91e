"""What the keyed layers have in common: their arguments, their weights and their methods."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_sparse_opt.backends.portable.keys import unknown_draws
from tf_sparse_opt.core import keys as layout
from tf_sparse_opt.core.arguments import check_integer
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.keys import FIRST, Header, KeyWeights, Policy
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Tensor
from tf_sparse_opt.keras3 import initial_values, keyed_tables, map_weights, weight_files
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import keep_on_host, require_tensorflow, table_of
from tf_sparse_opt.layers import raw_keys, vocabularies
from tf_sparse_opt.layers.table_owner import TableOwner
from tf_sparse_opt.state.description import Layer
from tf_sparse_opt.state.fitting import misfit
from tf_sparse_opt.state.models import meaning_of
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.variables import invalidate, read
from tf_sparse_opt.tables import key_editing
from tf_sparse_opt.tables.keys import loading
from tf_sparse_opt.tables.keys.key_map import KeyMap
from tf_sparse_opt.tf_compat import tf_private, tf_views


class KeyedTable(TableOwner):
    _table_names, _size_name = ("embeddings",), "capacity"
    built: bool
    #: The salt that the table was made with, for the header, which is made after it.
    _first_salt: int

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        *,
        key_dtype: str = "int64",
        min_count: int = 1,
        evict: str | None = "lru",
        max_idle_steps: int | None = None,
        mask_key: Any = None,
        seed: int | None = None,
        placement: str = "replicated",
        admit: bool = True,
        **kwargs: Any,
    ) -> None:
        require_tensorflow(type(self).__name__)
        super().__init__(**kwargs)
        keras_private.leave_inputs_alone(self)
        self._place(placement)
        self.supports_jit, self.supports_masking = False, True
        for name, value, allowed in (
            ("key_dtype", key_dtype, raw_keys.KEY_DTYPES),
            ("evict", evict, layout.POLICIES),
        ):
            if value not in allowed:
                raise ValueError(f"`{name}` must be one of {allowed}. Received: {name}={value!r}")
        if not isinstance(admit, bool):
            raise TypeError(f"`admit` must be True or False. Received: admit={admit!r}")
        self.admit = admit
        self.capacity = check_integer("capacity", capacity, 1, layout.MOST_CAPACITY)
        self.output_dim = check_integer("output_dim", output_dim, 1, 2**31 - 1)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        initial_values.by_draws(self.embeddings_initializer, self.output_dim)  # It may raise.
        self.key_dtype = "string" if key_dtype == "string" else "int64"
        self.seed = None if seed is None else check_integer("seed", seed, -(2**63), 2**63 - 1)
        if max_idle_steps is not None:
            max_idle_steps = check_integer("max_idle_steps", max_idle_steps, 0, 2**62)
        min_count = check_integer("min_count", min_count, 1, layout.MOST_MIN_COUNT)
        self._policy = Policy(min_count, evict, max_idle_steps)
        self.mask_key: int | str | None = None
        if mask_key is not None:
            self._set_mask_key(mask_key)

    def _set_mask_key(self, mask_key: Any) -> None:
        with tf.init_scope():
            key = raw_keys.checked(mask_key, self.key_dtype, self.name)
            if key.shape.rank:
                raise ValueError(f"`mask_key` must be one key. Received: mask_key={mask_key!r}")
            self._policy = replace(self._policy, mask_key=int(raw_keys.as_int64(key)[0]))
            is_text = self.key_dtype == "string"
            self.mask_key = key.numpy().decode() if is_text else self._policy.mask_key

    min_count = property(lambda self: self._policy.min_count)
    evict = property(lambda self: self._policy.evict)
    max_idle_steps = property(lambda self: self._policy.max_idle_steps)

    def get_config(self) -> dict[str, Any]:
        names = "capacity", "output_dim", "key_dtype", "min_count", "evict", "max_idle_steps"
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in (*names, "mask_key", "seed")},
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            **({} if self.admit else {"admit": False}),
        }

    # Weights.

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        if isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy):
            raise ValueError(
                f"Layer '{self.name}' needs workers that step together, as those of "
                "`MultiWorkerMirroredStrategy` do and those of `ParameterServerStrategy` do not."
            )
        shape = self.capacity + FIRST, self.output_dim
        self.embeddings = self.add_weight(shape=shape, initializer="zeros", name="embeddings")
        self._declare_table(self.embeddings)
        shapes = layout.shapes(self.capacity, self.min_count)
        for name, shape, dtype in zip(KeyWeights._fields, shapes, layout.DTYPES, strict=True):
            add = functools.partial(
                self.add_weight, shape=shape, initializer="zeros", dtype=dtype.name, name=name
            )
            make = functools.partial(self._new_key_weight, name, shape, dtype)
            weight = keras_private.create_around(functools.partial(add, trainable=False), make)
            setattr(self, f"_{name}", keep_on_host(weight))
        keras_private.once_initialized(weight, self._connect)
        self.built = True

    def _keras_makes_table(self, shape: tuple[int, ...]) -> bool:
        return False

    def _first_table(self, initializer: Any, shape: tuple[int, ...], like: Any) -> tf.Variable:
        """It is zero, except for the unknown row, which is drawn as the row of a key is."""
        table = super()._first_table(initializer, shape, like)
        new_rows = initial_values.by_draws(self.embeddings_initializer, self.output_dim)
        with tf.init_scope(), tf_private.without_second_trace(), tf.device(HOST):
            self._first_salt = self._draw_salt()
            draws = unknown_draws(Header(salt=integer(self._first_salt)), self.output_dim)
            rows.write(table, integer([layout.UNKNOWN]), new_rows(draws))
        return table

    def _new_key_weight(self, name: str, shape: Any, dtype: tf.DType, _: Any) -> tf.Variable:
        with tf.init_scope(), tf_private.without_second_trace(), tf.device(HOST):
            value = tf.zeros(shape, dtype)
            if name == "header":
                value = integer(list(Header(layout.FIRST_STEP, self._first_salt)))
            return tf_views.unmirrored(value, name, trainable=False)

    def _draw_salt(self) -> int:
        seeds = self.seed, self.embeddings_initializer.get_config().get("seed")
        seed = next((each for each in seeds if isinstance(each, int)), None)
        seed = random.getrandbits(63) if seed is None else seed
        salt = np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64).view(np.int64)[0]
        # A strategy gives every worker the first one's value.
        return int(read(tf.Variable(integer(int(salt)), trainable=False)))

    def _key_weights(self) -> list[Any]:
        return [getattr(self, f"_{name}") for name in KeyWeights._fields]

    def _encoded_weights(self) -> dict[int, str]:
        """A role that names its encoding for each weight that may be cleared, by its `id`."""
        bits = (self.min_count - 1).bit_length()
        return {id(self._key_weights()[-1]): f"counters of {bits} bits"} if self.built else {}

    def _connect(self) -> None:
        table, weights = (
            table_of(self.embeddings),
            map(keras_private.tf_variable, self._key_weights()),
        )
        new_rows = initial_values.by_draws(self.embeddings_initializer, self.output_dim)
        key_map = KeyMap(self.name, table.variable, KeyWeights(*weights), self._policy, new_rows)
        table.set_keys(key_map)
        self.embeddings.__class__ = keyed_tables.Variable
        for name in loading.LINKED:
            map_weights.link(getattr(self, f"_{name}"), table)

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes all of the weights or none. A row that changes its key gets fresh state."""
        shapes = [tuple(variable.shape) for variable in self.weights]
        if (given := [tuple(np.shape(value)) for value in weights]) != shapes:
            raise ValueError(
                f"Layer '{self.name}' has weights of shapes {shapes}. Received: {given}"
            )
        write = functools.partial(super().set_weights, weights)
        is_direct = tf.executing_eagerly() and not keras_private.in_stateless_scope()
        uninterrupted(write) if is_direct else write()

    def _table(self) -> tuple[Any, Any]:
        return self.embeddings, keras.initializers.Zeros()

    def _goes_in_parts(self) -> bool:
        return bool(self.built)

    def _file_layout(self) -> dict[str, Any]:
        """What a file records besides the weights."""
        encoding = self._encoded_weights()[id(self._counters)]
        return {"meaning": meaning_of(self), "counters": encoding}

    def save_own_variables(self, store: Any) -> None:
        if self.built:  # It comes first, so that no file that was cut short passes for format 1.
            weight_files.Store(store).set_layout(self._file_layout())
        super().save_own_variables(store)

    def load_own_variables(self, store: Any) -> None:
        entries, variables = weight_files.Store(store), keras_private.layer_variables(self)
        recorded, values = entries.layout(), entries.values()
        if not self.built or len(values) != len(variables):
            super().load_own_variables({str(place): value for place, value in enumerate(values)})
            return
        own = self._file_layout()
        recorded = recorded or own  # Format 1 records nothing.
        if reason := misfit(*(Layer((), meaning=each["meaning"]) for each in (recorded, own))):
            raise ValueError(
                f"Layer '{self.name}' was not loaded, since {reason}. Create it with the "
                "`key_dtype` and the `mask_key` that it was saved with."
            )
        if (saved := values[0].shape) != self.embeddings.shape:
            raise ValueError(
                f"Layer '{self.name}' has a capacity of {self.capacity} and a width of "
                f"{self.output_dim}, and in the file {saved[0] - FIRST} and {saved[1]}. Load the "
                "file at its own capacity, and then call `tso.resize`."
            )
        if recorded["counters"] != own["counters"] or values[-1].shape != self._counters.shape:
            values[-1] = np.zeros(self._counters.shape, np.int32)
        uninterrupted(functools.partial(self._load, values, entries.source()))

    def _load(self, values: Sequence[Any], source: Hashable) -> None:
        """The map is read first, so that a damaged one changes nothing."""
        table, read_map = table_of(self.embeddings), {}
        for variable, value in zip(self._key_weights(), values[1:], strict=True):
            if value.shape != variable.shape:
                raise ValueError(
                    f"Variable '{variable.path}' has shape {variable.shape}, and {value.shape} in "
                    "the file."
                )
            with tf.device(HOST):
                read_map[variable.name] = tf.constant(
                    weight_files.read_whole(value), variable.dtype
                )
        weight_files.assign(self.embeddings, values[0])
        self._key_map("load_weights").loader.replace(table, read_map, source)

    def _resized(self, capacity: int, table: tf.Variable) -> Callable[[], None]:
        """Fills a new table. Returns the function that puts it in place, with a map to match."""
        old = self._key_map("resize").weights
        with tf.device(HOST):
            new, kept = key_editing.resized(self.name, old, self._policy, capacity)

        def install() -> None:
            weights = self.embeddings, *self._key_weights()
            for variable, value in zip(weights, (table, *new), strict=True):
                keras_private.replace_value(variable, value)
            for variable in old:
                invalidate(variable)
            self.capacity = capacity
            self._declare_table(self.embeddings)
            self._connect()

        return table_of(self.embeddings).resize(table, install, kept)

    def _fitted(self, values: Sequence[Any]) -> list[Any]:
        """The layer's weights from before a resize, as they would be at its capacity."""
        with tf.device(HOST):
            old = KeyWeights(*map(tf.convert_to_tensor, values[1:]))
            new, kept = key_editing.resized(self.name, old, self._policy, self.capacity)
        spare = self.capacity + FIRST - len(kept)
        return [np.pad(values[0][kept.numpy()], [(0, spare), (0, 0)]), *(v.numpy() for v in new)]

    # Keys and rows, by hand.

    def _key_map(self, action: str) -> Any:
        if not tf.executing_eagerly():
            raise RuntimeError(f"`{action}` cannot be called inside `tf.function`.")
        if not self.built:
            self.build()
        return table_of(self.embeddings).keys

    def _given(self, keys: Any) -> tuple[Tensor, Any]:
        """Keys for an edit, as an int64 vector, and their shape."""
        is_fingerprints = self.key_dtype == "string" and getattr(keys, "dtype", None) == np.uint64
        keys = raw_keys.checked(keys, "int64" if is_fingerprints else self.key_dtype, self.name)
        if not isinstance(keys, tf.Tensor):
            raise TypeError(f"`keys` must be a list or an array. Received: {type(keys).__name__}")
        return raw_keys.as_int64(keys), keys.shape

    def items(self) -> tuple[Any, Any]:
        """An array of the keys that have rows, and one of those rows.

        Strings are not stored. In their place come their fingerprints, as uint64, which `assign`
        and `remove` take too.
        """
        with tf.device(HOST):
            keys, values = key_editing.items(self._key_map("items"), table_of(self.embeddings))
        return keys.view(np.uint64 if self.key_dtype == "string" else np.int64), values

    def assign(self, keys: Any, values: Any) -> None:
        """Gives keys these rows. A key that had one keeps its optimizer's state.

        New keys are admitted whatever `min_count`, and evict others if they must. If there is no
        room for all, it raises and changes nothing.

        Args:
            keys: Distinct keys, of any shape.
            values: A row for each key, or one for all.
        """
        key_map, table = self._key_map("assign"), table_of(self.embeddings)
        with tf.device(HOST):
            (keys, shape), width = self._given(keys), self.output_dim
            values = tf.convert_to_tensor(values, dtype_hint=table.variable.dtype)
            if values.shape not in ([width], [*shape, width]) and (len(keys) or tf.size(values)):
                raise ValueError(
                    f"`values` must have shape {[*shape, width]} or [{width}]. "
                    f"Received: {values.shape}"
                )
            if not (values.dtype.is_floating or values.dtype.is_integer):
                raise TypeError(f"`values` must be numbers. Received: {values.dtype.name}")
            if len(tf.unique(keys).y) < len(keys):
                raise ValueError("`keys` has the same key more than once. Give each one row.")
            if self.mask_key is not None and self._policy.mask_key in keys.numpy():
                raise ValueError(f"Key {self.mask_key!r} is the `mask_key`, which has no row.")
            values = tf.broadcast_to(tf.reshape(values, [-1, width]), [len(keys), width])
            key_editing.assign(key_map, table, keys, values)

    def remove(self, keys: Any) -> None:
        """Forgets keys, with their rows, counts and optimizer's state. Unknown ones are ignored."""
        key_map = self._key_map("remove")
        with tf.device(HOST):
            key_editing.remove(key_map, table_of(self.embeddings), self._given(keys)[0])

    def stats(self) -> dict[str, int]:
        """The `keys` that have rows now, the `capacity`, and counts since training began.

        Those are the `steps`; the keys `admitted`, `evicted` or expired, and `removed`; the
        sightings in training that got the `unknown` row; and the keys `turned_away` for lack of
        room, once for each lookup.
        """
        with tf.device(HOST):
            return key_editing.stats(self._key_map("stats"))

    @classmethod
    def from_lookup(cls, lookup: Any, embedding: Any, **arguments: Any) -> Any:
        """A keyed layer that gives what a trained pair of layers gives.

        Several out-of-vocabulary rows become their mean, and padding gives zeros.

        Args:
            lookup: A `keras.layers.IntegerLookup` or `StringLookup`.
            embedding: The `Embedding` or `EmbeddingBag` after it.
            **arguments: For the new layer. The default `capacity` is twice the vocabulary.
        """
        vocabulary = vocabularies.read(lookup, embedding)
        defaults = {"capacity": max(2 * len(vocabulary.keys), 1), "dtype": embedding.dtype_policy}
        layer = cls(**defaults | vocabulary.arguments | cls._arguments_like(embedding) | arguments)
        layer.assign(vocabulary.keys, vocabulary.rows)
        if len(vocabulary.unknown):
            unknown = vocabulary.unknown.mean(0, keepdims=True)
            table_of(layer.embeddings).assign_rows(integer([layout.UNKNOWN]), unknown)
        return layer

    @classmethod
    def _arguments_like(cls, embedding: Any) -> dict[str, Any]:
        return {}

    def assign_rows(self, ids: Any, values: Any = None) -> None:
        raise TypeError(f"The rows of layer '{self.name}' belong to keys. Use `assign`.")
