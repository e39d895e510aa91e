"""`KeyedTable`: the arguments, weights, files and public methods that the keyed layers share."""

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
from tf_sparse_opt.core.arguments import check_choice, check_integer
from tf_sparse_opt.core.interrupts import uninterrupted
from tf_sparse_opt.core.keys import FIRST, Header, KeyWeights, Policy
from tf_sparse_opt.core.scalars import integer
from tf_sparse_opt.core.types import HOST, Array, Tensor
from tf_sparse_opt.keras3 import initial_values, keyed_tables, weight_files
from tf_sparse_opt.keras3 import private as keras_private
from tf_sparse_opt.keras3.variables import adopt, pass_through_host, table_of
from tf_sparse_opt.layers import raw_keys, vocabularies
from tf_sparse_opt.layers.table_owner import TableOwner
from tf_sparse_opt.state.description import Layer
from tf_sparse_opt.state.fitting import misfit
from tf_sparse_opt.state.models import meaning_of
from tf_sparse_opt.storage import rows
from tf_sparse_opt.storage.variables import invalidate, read
from tf_sparse_opt.tables import key_editing
from tf_sparse_opt.tables import placement as placements
from tf_sparse_opt.tables.keys.key_map import KeyMap
from tf_sparse_opt.tf_compat import tf_private, tf_views


class KeyedTable(TableOwner):
    """The base class of the keyed layers. Its weights are the table and then the key map.

    `KeyedLookup` adds the lookups. The arguments are described at `KeyedEmbedding`.
    """

    _size_name, _initializer_name = "capacity", "embeddings_initializer"
    _size_range = 1, layout.MOST_CAPACITY
    built: bool
    #: The salt with which the unknown row was drawn. The map's header, created later, takes it.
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
        super().__init__(placement=placement, **kwargs)
        keras_private.leave_inputs_alone(self)
        self.supports_jit, self.supports_masking = False, True
        check_choice("key_dtype", key_dtype, raw_keys.KEY_DTYPES)
        check_choice("evict", evict, layout.POLICIES)
        if not isinstance(admit, bool):
            raise TypeError(f"`admit` must be True or False. Received: admit={admit!r}")
        self.admit = admit
        self.capacity = check_integer("capacity", capacity, 1, layout.MOST_CAPACITY)
        self.output_dim = check_integer("output_dim", output_dim, 1, 2**31 - 1)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        # This raises now, and not in `build`, for an initializer that cannot make single rows.
        initial_values.rows_from_draws(self.embeddings_initializer, self.output_dim)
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
        self._home = placements.resolve(self.placement, self.name)
        shape = self.capacity + FIRST, self.output_dim
        self.embeddings = self._add_weight_from(self._first_table, name="embeddings", shape=shape)
        adopt(self.embeddings)
        shapes = layout.shapes(self.capacity, self.min_count)
        for name, shape, dtype in zip(KeyWeights._fields, shapes, layout.DTYPES, strict=True):
            make = functools.partial(self._first_key_weight, name, shape, dtype)
            weight = self._add_weight_from(
                make, name=name, shape=shape, dtype=dtype.name, trainable=False
            )
            setattr(self, f"_{name}", weight)
        # Of all the weights, the counters are the last to get a value.
        keras_private.once_initialized(self._counters, self._connect)
        self.built = True

    def _table_variable(self) -> keras.Variable:
        return self.embeddings

    def _add_weight_from(self, make: Callable[..., tf.Variable], **kwargs: Any) -> keras.Variable:
        """Adds a weight whose `tf.Variable` is created by `make`, from Keras's arguments."""
        add = functools.partial(self.add_weight, initializer="zeros", **kwargs)
        return pass_through_host(keras_private.create_around(add, make))

    def _first_table(self, arguments: dict[str, Any]) -> tf.Variable:
        """Creates a table of zeros, except that the unknown row is drawn as a key's row is."""
        shape = self.capacity + FIRST, self.output_dim
        table = initial_values.new_table(keras.initializers.Zeros(), shape, self._home, arguments)
        new_rows = initial_values.rows_from_draws(self.embeddings_initializer, self.output_dim)
        with tf.init_scope(), tf_private.without_second_trace(), tf.device(HOST):
            self._first_salt = self._draw_salt()
            draws = unknown_draws(Header(salt=integer(self._first_salt)), self.output_dim)
            rows.write(table, integer([layout.UNKNOWN]), new_rows(draws))
        return table

    def _first_key_weight(self, name: str, shape: Any, dtype: tf.DType, _: Any) -> tf.Variable:
        """Creates a variable of an empty key map. It lies once on the host, under any strategy."""
        with tf.init_scope(), tf_private.without_second_trace(), tf.device(HOST):
            value = tf.zeros(shape, dtype)
            if name == "header":
                value = integer(list(Header(layout.FIRST_STEP, self._first_salt)))
            return tf_views.unmirrored(value, name, trainable=False)

    def _draw_salt(self) -> int:
        """The salt of the map's hash: from the layer's seed, the initializer's, or a random one."""
        seeds = self.seed, self.embeddings_initializer.get_config().get("seed")
        seed = next((each for each in seeds if isinstance(each, int)), None)
        seed = random.getrandbits(63) if seed is None else seed
        salt = np.random.SeedSequence(seed % 2**64).generate_state(1, np.uint64).view(np.int64)[0]
        # Workers must agree, and a strategy gives a new variable the chief's value on all of them.
        return int(read(tf.Variable(integer(int(salt)), trainable=False)))

    def _key_weights(self) -> list[keras.Variable]:
        """The variables of the key map, in the order of `KeyWeights`."""
        return [getattr(self, f"_{name}") for name in KeyWeights._fields]

    def encoded_weights(self) -> dict[int, str]:
        """Names the encoding of each weight whose encoding depends on an argument, by its `id`.

        `state/models.py` uses the name as the weight's role. A restore clears such a weight if it
        was saved with another encoding.
        """
        bits = (self.min_count - 1).bit_length()
        return {id(self._counters): f"counters of {bits} bits"} if self.built else {}

    def _connect(self) -> None:
        """Gives the table a `KeyMap` over the layer's variables, after a build or a resize."""
        table = table_of(self.embeddings)
        weights = KeyWeights(*map(keras_private.tf_variable, self._key_weights()))
        new_rows = initial_values.rows_from_draws(self.embeddings_initializer, self.output_dim)
        table.set_keys(KeyMap(self.name, table.variable, weights, self._policy, new_rows))
        keyed_tables.connect(self.embeddings, self._key_weights())

    def set_weights(self, weights: Sequence[Array]) -> None:
        """Sets all weights or none. A row that passes to another key gets fresh optimizer state."""
        shapes = [tuple(variable.shape) for variable in self.weights]
        if (given := [tuple(np.shape(value)) for value in weights]) != shapes:
            raise ValueError(
                f"Layer '{self.name}' has weights of shapes {shapes}. Received: {given}"
            )
        write = functools.partial(super().set_weights, weights)
        is_direct = tf.executing_eagerly() and not keras_private.in_stateless_scope()
        uninterrupted(write) if is_direct else write()

    # Weight files.

    def _goes_in_chunks(self) -> bool:
        return bool(self.built)

    def _file_layout(self) -> dict[str, Any]:
        """What a weight file records about the layer, so that a load can tell whether it fits."""
        encoding = self.encoded_weights()[id(self._counters)]
        return {"meaning": meaning_of(self), "counters": encoding}

    def save_own_variables(self, store: Any) -> None:
        if self.built:
            # The layout goes first, or a file that was cut short would look like format 1.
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
        """Writes the weights from a file. It reads the map first, so a damaged one changes nothing.

        `source` identifies this reading of the file: see `weight_files.Store.source`.
        """
        read_map = {}
        for variable, entry in zip(self._key_weights(), values[1:], strict=True):
            weight_files.check_shape(variable, entry)
            value = weight_files.read_whole(entry)
            with tf.device(HOST):
                read_map[variable.name] = tf.constant(value, variable.dtype)
        weight_files.assign(self.embeddings, values[0])
        self._key_map("load_weights").loader.replace(table_of(self.embeddings), read_map, source)

    # Resizing.

    def _prepare_other_size(self, variable: keras.Variable, size: int) -> Callable[[], None]:
        """Prepares a table and a key map for a capacity of `size`, with the keys that fit."""
        table = self._table_of_size(size + FIRST, keras.initializers.Zeros())
        old = self._key_map("resize").weights
        with tf.device(HOST):
            new, kept = key_editing.resized(self.name, old, self._policy, size)

        def install() -> None:
            for weight, value in zip((variable, *self._key_weights()), (table, *new), strict=True):
                keras_private.replace_value(weight, value)
            for weight in old:
                invalidate(weight)
            self.capacity = size
            adopt(variable)
            self._connect()

        return table_of(variable).resize(table, install, kept)

    def fit_earlier_weights(self, weights: Sequence[Array]) -> list[Array]:
        """The table and the key map from before a resize, as a resize would make them now."""
        with tf.device(HOST):
            old = KeyWeights(*map(tf.convert_to_tensor, weights[1 : len(self.weights)]))
            new, kept = key_editing.resized(self.name, old, self._policy, self.capacity)
        spare = self.capacity + FIRST - len(kept)
        return [np.pad(weights[0][kept.numpy()], [(0, spare), (0, 0)]), *(v.numpy() for v in new)]

    # Listing and editing keys.

    def _key_map(self, action: str) -> KeyMap:
        """The key map, for the eager method named `action`. It builds the layer if need be."""
        if not tf.executing_eagerly():
            raise RuntimeError(f"`{action}` cannot be called inside `tf.function`.")
        if not self.built:
            self.build()
        return keyed_tables.key_map_of(self.embeddings)

    def _keys_to_edit(self, keys: Any) -> tuple[Tensor, tf.TensorShape]:
        """The keys given to `assign` or `remove` as an int64 vector, and their former shape."""
        is_fingerprints = self.key_dtype == "string" and getattr(keys, "dtype", None) == np.uint64
        keys = raw_keys.checked(keys, "int64" if is_fingerprints else self.key_dtype, self.name)
        if not isinstance(keys, tf.Tensor):
            raise TypeError(f"`keys` must be a list or an array. Received: {type(keys).__name__}")
        return raw_keys.as_int64(keys), keys.shape

    def items(self) -> tuple[Array, Array]:
        """Returns two arrays: the keys that have rows, and their rows in the same order.

        Strings are not stored. In their place come their fingerprints, as uint64, which `assign`
        and `remove` take too.
        """
        with tf.device(HOST):
            keys, values = key_editing.items(self._key_map("items"), table_of(self.embeddings))
        return keys.view(np.uint64 if self.key_dtype == "string" else np.int64), values

    def assign(self, keys: Any, values: Any) -> None:
        """Writes the rows of some keys. A key that already had a row keeps its optimizer state.

        New keys are admitted whatever `min_count`, and evict others if they must. If there is no
        room for all, it raises and changes nothing.

        Args:
            keys: Distinct keys, of any shape.
            values: A row for each key, or one for all.
        """
        key_map, width = self._key_map("assign"), self.output_dim
        with tf.device(HOST):
            keys, shape = self._keys_to_edit(keys)
            values = tf.convert_to_tensor(values, dtype_hint=self.embeddings.dtype)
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
            key_editing.assign(key_map, table_of(self.embeddings), keys, values)

    def remove(self, keys: Any) -> None:
        """Forgets keys, with their rows, counts and optimizer state. Unknown keys are ignored."""
        key_map = self._key_map("remove")
        with tf.device(HOST):
            key_editing.remove(key_map, table_of(self.embeddings), self._keys_to_edit(keys)[0])

    def stats(self) -> dict[str, int]:
        """Returns the layer's counts, by name.

        `keys` is the number of keys that have rows now, out of the `capacity`. The others count
        since training began: the `steps`; the keys `admitted`, `evicted` or expired, and `removed`;
        the sightings that got the `unknown` row; and the keys `turned_away` for lack of room, once
        for each lookup.
        """
        with tf.device(HOST):
            return key_editing.stats(self._key_map("stats"))

    @classmethod
    def from_lookup(
        cls, lookup: keras.Layer, embedding: keras.layers.Embedding, **arguments: Any
    ) -> KeyedTable:
        """Makes a keyed layer that gives the same rows as a lookup layer and its trained embedding.

        The unknown row is the mean of the out-of-vocabulary rows, and masked padding gives zeros.

        Args:
            lookup: A `keras.layers.IntegerLookup` or `StringLookup`.
            embedding: The `Embedding` or `EmbeddingBag` that takes the ids of `lookup`.
            **arguments: Passed to the new layer. The default `capacity` is twice the vocabulary.
        """
        vocabulary = vocabularies.read(lookup, embedding)
        layer = cls(**vocabulary.arguments | cls._arguments_like(embedding) | arguments)
        layer.assign(vocabulary.keys, vocabulary.rows)
        if len(vocabulary.unknown):
            unknown = vocabulary.unknown.mean(0, keepdims=True)
            table_of(layer.embeddings).assign_rows(integer([layout.UNKNOWN]), unknown)
        return layer

    @classmethod
    def _arguments_like(cls, embedding: keras.layers.Embedding) -> dict[str, Any]:
        """The arguments of a subclass that `from_lookup` copies from the embedding layer."""
        return {}

    def assign_rows(self, ids: Any, values: Any = None) -> None:
        raise TypeError(f"The rows of layer '{self.name}' belong to keys. Use `assign`.")
