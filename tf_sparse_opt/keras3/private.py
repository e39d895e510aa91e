"""Every private name of Keras 3 that the package relies on."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_sparse_opt.core.types import Tensor
from tf_sparse_opt.storage.variables import copies
from tf_sparse_opt.tf_compat import tf_private
from tf_sparse_opt.tf_compat.replicas import ReplicaList

#: The method of a model that makes a term of the total loss from an entry of `model.losses`.
ADDED_LOSS = "_aggregate_additional_loss"
#: The method through which Keras's own steps call `compute_loss`.
STEP_LOSS = "_compute_loss"
#: The method that gives the mean and the variance of a `BatchNormalization`'s inputs.
MOMENTS = "_moments"
#: The function of targets and predictions whose mean a `MeanMetricWrapper` takes.
METRIC_FUNCTION = "_fn"
#: The attributes through which code can read the table of an `Embedding`.
TABLE_ATTRIBUTES = frozenset({"embeddings", "_embeddings"})
#: The names of an optimizer's children in a checkpoint: its list of variables, and its counters.
VARIABLES_CHILD, COUNTER_CHILDREN = "_variables", ("_iterations", "_learning_rate")
#: A checkpoint with any of these children was written by a stock optimizer.
STOCK_CHILDREN = [
    "_momentums",
    "momentums",
    "_velocities",
    "_accumulators",
    "_m",
    "_accumulated_grads",
    "_accumulated_gradients",
    "_model_variables_moving_average",
]


def tf_variable(variable: Any) -> Any:
    """The TensorFlow variable inside a Keras one, without a read and without autocasting.

    None while the variable has no value yet, as during a symbolic build.
    """
    return variable._value if isinstance(variable, keras.Variable) else variable


def create_around(add: Callable[[], Any], make: Callable[[dict[str, Any]], tf.Variable]) -> Any:
    """Calls `add`, which creates a Keras variable, and puts our own `tf.Variable` inside that.

    `make` creates the inner variable, from the arguments that Keras would have given to
    `tf.Variable`. In a symbolic build, it is called only when that build ends.
    """
    pending = [make]

    def creator(create: Callable[..., Any], **arguments: Any) -> Any:
        return pending.pop()(arguments) if pending else create(**arguments)

    def initialize(initializer: Any) -> None:
        del variable._initialize_with_initializer
        with tf.variable_creator_scope(creator):
            variable._initialize_with_initializer(initializer)

    with tf.variable_creator_scope(creator):
        variable = add()
    if pending:
        variable._initialize_with_initializer = initialize
    return variable


def once_initialized(variable: Any, action: Callable[[], None]) -> None:
    """Calls `action` now or, in a symbolic build, as soon as the variable has a value."""
    if tf_variable(variable) is not None:
        action()
        return

    def initialize() -> None:
        del variable._deferred_initialize
        variable._deferred_initialize()
        action()

    variable._deferred_initialize = initialize


def replace_value(variable: Any, new: tf.Variable) -> None:
    """Puts another TensorFlow variable inside a Keras one. Optimizers treat it as the old one."""
    copies(new)[0]._unique_id = variable._value._unique_id
    variable._value, variable._shape = new, tuple(new.shape)


def h5_group(store: Any) -> Any:
    """The HDF5 group behind the store that Keras hands to a layer. None for other stores."""
    from keras.src.saving import saving_lib

    return store._h5_entry_group if type(store) is saving_lib.H5IOStore else None


def h5_dataset(group: Any, key: str) -> Any:
    """Opens a dataset without reading it, with Keras's checks for untrusted files."""
    from keras.src.saving import saving_lib

    return getattr(saving_lib, "safe_get_h5_dataset", operator.getitem)(group, key)


def layer_variables(layer: keras.Layer) -> list[Any]:
    """The layer's own variables, in the order in which Keras saves them."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def stateless_value(variable: Any) -> Any:
    """The tensor that stands in for the variable within `keras.StatelessScope`, or None."""
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    scope = get_stateless_scope()
    return scope and scope.state_mapping.get(id(variable))


def variable_in_use(variable: Any) -> Any:
    """The TensorFlow variable that a read uses: the inner one, or its stand-in in `standing_in`."""
    stand_in = stateless_value(variable)
    return stand_in if isinstance(stand_in, tf.Variable) else tf_variable(variable)


def in_stateless_scope() -> bool:
    from keras.src.backend.common.stateless_scope import get_stateless_scope

    return get_stateless_scope() is not None


class _WithinThisFunction(dict[int, Any]):
    """A state mapping that is empty for each `tf.function` which the current one calls.

    Such a function keeps its trace, so it would go on using the stand-ins in training.
    """

    def __init__(self) -> None:
        self._function = tf_private.function_being_traced()

    def get(self, key: int, default: Any = None) -> Any:
        is_within = tf_private.function_being_traced() is self._function
        return super().get(key, default) if is_within else default


@contextlib.contextmanager
def standing_in(pairs: Sequence[tuple[Any, tf.Variable]]) -> Iterator[None]:
    """In the block, this thread uses the second variable of each pair in place of the first."""
    with keras.StatelessScope(initialize_variables=False) as scope:
        scope.state_mapping = _WithinThisFunction()
        scope.state_mapping.update((id(variable), other) for variable, other in pairs)
        yield
    for variable, other in pairs:
        if (assigned := scope.state_mapping[id(variable)]) is not other:
            other.assign(assigned)


def export_signature(model: keras.Model, given: Any) -> list[Any]:
    """Returns the arguments with which to trace the model for an export.

    They are the specs of `given` if there is one, else the model's symbolic inputs, else the specs
    that Keras infers. `model.export` itself would make ragged and sparse inputs dense.
    """
    from keras.src.export import export_utils

    def spec(x: Any) -> Any:
        return x if isinstance(x, tf.TypeSpec) else export_utils.make_tf_tensor_spec(x)

    first = model  # A `Sequential` with several inputs has no graph, but its first layer may.
    while isinstance(first, keras.Sequential) and graph_of(first) is None and first.layers:
        first = first.layers[0]
    if given is None and (graph := graph_of(first)) is not None:
        return [inputs_of(graph)]
    given = export_utils.get_input_signature(model) if given is None else given
    return list(keras.tree.map_structure(spec, given))


def start_fit_at(model: keras.Model, epoch: int | None) -> None:
    """From `on_train_begin`, sets the epoch at which `fit` starts. None leaves that to `fit`."""
    model._initial_epoch = epoch


def leave_inputs_alone(layer: keras.Layer) -> None:
    """Makes Keras pass lists and arrays to the layer's `call` without converting them."""
    layer._convert_input_args, layer._allow_non_tensor_positional_args = False, True


class NoticesModelCalls(keras.Layer):
    """Mixin for a layer that must know when a new call of its model begins."""

    def _on_model_call(self) -> None:
        raise NotImplementedError

    def _clear_losses(self) -> None:
        super()._clear_losses()
        self._on_model_call()


def unpickler(kind: type[keras.Layer]) -> Callable[..., keras.Layer]:
    """The function with which `pickle` loads a layer, bound to that class."""
    return kind._unpickle_model


def embedding_table(layer: keras.Layer) -> Any:
    """The table of an `Embedding`, or None. Its `embeddings` property would add LoRA to it."""
    return getattr(layer, "_embeddings", None)


def has_own_table(kind: Any) -> bool:
    """Whether a subclass of `Embedding` overrides `embeddings`, and so looks up something else."""
    return kind.embeddings is not keras.layers.Embedding.embeddings


def once_per_load(key: int, make: Callable[[], Any]) -> Any:
    """Returns the result of `make`, which is called once for each key while a file is loaded."""
    from keras.src.saving import serialization_lib

    made = serialization_lib.get_shared_object(key)
    if made is None:
        serialization_lib.record_object_after_deserialization(made := make(), key)
    return made


def all_layers(model: keras.Model) -> list[Any]:
    """The model and every layer within it, each once."""
    return list(model._flatten_layers())


def all_metrics(owner: Any) -> list[Any]:
    """Every metric within a model or a metric, each once."""
    direct = owner.metrics if isinstance(owner, keras.Layer) else owner._metrics
    return list({id(m): m for each in direct for m in (each, *all_metrics(each))}.values())


def sublayers(layer: keras.Layer) -> list[Any]:
    """The layers directly within a layer or a model."""
    return list(layer._layers)


def attributes_of_sublayers(layer: keras.Layer) -> dict[int, str]:
    """Maps the `id` of each sublayer to its path: the attribute, and its keys in any dicts."""
    found: dict[int, str] = {}

    def search(value: Any, path: tuple[Any, ...]) -> None:
        if isinstance(value, keras.Layer):
            keys = (key for key in path if isinstance(key, str) and key != value.name)
            found.setdefault(id(value), "/".join(keys))
        elif isinstance(value, dict | list | tuple):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                search(each, (*path, key))

    for name, value in sorted(vars(layer).items()):
        if name != "_layers" and not name.startswith("_self_"):
            search(value, (name,))
    return found


def seeds_of(layer: keras.Layer) -> list[Any]:
    """The variables of the layer's own seed generators."""
    return [generator.state for generator in layer._seed_generators]


@functools.cache
def to_snake_case(class_name: str) -> str:
    from keras.src.utils import naming

    return naming.to_snake_case(class_name)


def graph_of(layer: keras.Layer) -> Any:
    """The functional model behind a layer: itself, or that of a built `Sequential`. Else None."""
    graph = getattr(layer, "_functional", None) if isinstance(layer, keras.Sequential) else layer
    return graph if isinstance(graph, keras.Function) and hasattr(graph, "_inputs") else None


def inputs_of(graph: Any) -> Any:
    """The symbolic inputs of a functional model, in their dicts and lists."""
    return graph._inputs_struct


def call_behind(tensor: keras.KerasTensor) -> tuple[Any, list[Any], list[Any]]:
    """The layer or op that gave a symbolic tensor, with all inputs and outputs of that call."""
    operation, index, _ = tensor._keras_history
    node = operation._inbound_nodes[index]
    return operation, node.input_tensors, node.outputs


def layers_before(inputs: Any) -> list[Any]:
    """The layers that some symbolic tensors came through, and the layers within those."""
    waiting, nodes, layers = keras.tree.flatten(inputs), set(), []
    while waiting:
        if history := getattr(waiting.pop(), "_keras_history", None):
            operation = history.operation
            if id(node := operation._inbound_nodes[history.node_index]) not in nodes:
                nodes.add(id(node))
                waiting += node.input_tensors
                layers += all_layers(operation) if isinstance(operation, keras.Layer) else []
    return layers


def symbolic_inputs(layer: keras.Layer) -> list[Any]:
    """For each call of the layer in a functional model, its first symbolic input."""
    return [node.input_tensors[0] for node in layer._inbound_nodes if node.input_tensors]


def turn_xla_off(model: keras.Model) -> None:
    """Sets `jit_compile=False`, also in the config that `compile` keeps for saving."""
    model.jit_compile = False
    if hasattr(model, "_compile_config"):
        model._compile_config.config["jit_compile"] = False


def replace_sublayer(layer: keras.Layer, name: str, new: Any) -> None:
    """Replaces the sublayer in attribute `name`, even if the layer is built and thus locked."""
    old = getattr(layer, name)
    layer._tracker.replace_tracked_value("layers", old, new)
    layer._track_trackable(new, name, overwrite=True)
    vars(layer)[name] = new


def has_compiled_metrics(model: keras.Model) -> bool:
    return getattr(model, "_compile_metrics", None) is not None


def forget_traces(model: keras.Model) -> None:
    """Drops the traced steps of a model and its submodels.

    New functions are made at once, since a `fit` may be under way.
    """
    for layer in all_layers(model):
        for kind in ("train", "test", "predict") if isinstance(layer, keras.Model) else ():
            if getattr(layer, f"{kind}_function", None) is not None:
                getattr(layer, f"make_{kind}_function")(force=True)


def change_class(layer: keras.Layer, kind: type) -> None:
    """Changes the class of a layer in place."""
    was_stock = type(layer) is keras.layers.Embedding
    object.__setattr__(layer, "__class__", kind)
    # Older releases bind the stock `quantize` to each layer, and that refuses other classes.
    if was_stock and "quantize" in vars(layer):
        vars(layer)["quantize"] = functools.partial(layer.quantize, type_check=False)


def note_optimizer(model: keras.Model) -> None:
    """Records the model's current optimizer in the config that `compile` keeps for saving."""
    if hasattr(model, "_compile_config"):
        model._compile_config.config["optimizer"] = model.optimizer


def variable_key(optimizer: keras.Optimizer, variable: Any) -> Hashable:
    return keras.Optimizer._var_key(optimizer, tf_variable(variable))


class KeyedByInnerVariable:
    """Mixin for an optimizer, which then finds a Keras variable also by its TensorFlow variable."""

    def _var_key(self, variable: keras.Variable) -> Hashable:
        return variable_key(self, variable)


def call_counter(optimizer: keras.Optimizer) -> Any:
    """The variable that counts the optimizer's calls. `iterations` divides it by accumulation."""
    return optimizer._iterations


def rate_variable(optimizer: keras.Optimizer) -> Any:
    """The variable that holds the learning rate; None if that is a schedule or a function."""
    rate = optimizer._learning_rate
    return rate if isinstance(rate, keras.Variable) else None


def rate(optimizer: keras.Optimizer) -> Any:
    """The learning rate in a form that a constructor takes: a float, a schedule or a function."""
    variable = rate_variable(optimizer)
    return optimizer._learning_rate if variable is None else float(variable.numpy())


def convert_in_place(optimizer: keras.Optimizer, fresh: keras.Optimizer) -> None:
    """Turns a stock optimizer into one like `fresh`, which is ours and is not built.

    The object keeps its identity, its name, its strategy, its exclusions from weight decay, and the
    variables of its step count and learning rate. If it is not built, it also keeps any restored
    values that wait for its other variables.
    """
    from keras.src.utils import tracking

    counters = [v for v in (call_counter(optimizer), rate_variable(optimizer)) if v is not None]
    kept = {"_lock", "name", "_iterations", "_learning_rate", "_distribution_strategy"}
    kept |= {"_tracker", "_variables"}
    kept |= {name for name in vars(optimizer) if name.startswith(("_self_", "_exclude_from_"))}
    for name in vars(optimizer).keys() - kept:
        delattr(optimizer, name)
    if len(optimizer._variables) > len(counters):
        del optimizer._tracker
        optimizer._variables = list(counters)
        store = (lambda x: isinstance(x, keras.Variable), optimizer._variables)
        optimizer._tracker = tracking.Tracker({"variables": store})
    optimizer.__class__ = type(fresh)
    for variable in own_variables(fresh)[len(counters) :]:
        optimizer._track_variable(variable)
    for name, value in vars(fresh).items():
        if name not in kept and not name.startswith("_self_"):
            keras.Optimizer.__setattr__(optimizer, name, value)


def saved_name(store: Any) -> str | None:
    """The name of the layer or optimizer that wrote to Keras's store."""
    group = h5_group(store)
    return None if group is None else group.attrs.get("name")


def averages(optimizer: keras.Optimizer) -> list[Any]:
    """With `use_ema`, the moving average of each variable that the optimizer was built with."""
    return list(optimizer._model_variables_moving_average)


def set_averages(optimizer: keras.Optimizer, new: object) -> None:
    """Gives the optimizer the list of averages that `keras.callbacks.SwapEMAWeights` reads."""
    optimizer._model_variables_moving_average = new


def listed_state(optimizer: keras.Optimizer, variable: Any) -> list[Any]:
    """A stock optimizer's state for one variable, from its lists with an entry for each."""
    own, count = set(map(id, own_variables(optimizer))), len(built_variables(optimizer))
    lists = (x for x in vars(optimizer).values() if isinstance(x, list) and len(x) == count)
    place = optimizer._get_variable_index(variable)
    found = (each[place] for each in lists if each is not optimizer._variables)
    return [entry for entry in found if id(entry) in own]


def built_variables(optimizer: keras.Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def own_variables(optimizer: keras.Optimizer) -> list[Any]:
    """The optimizer's variables, without those of an inner one."""
    return list(optimizer._variables)


def variable_list(optimizer: keras.Optimizer) -> Any:
    """The list object that holds `own_variables`. Checkpoints track that very object."""
    return optimizer._variables


def decays(optimizer: keras.Optimizer, variable: Any) -> bool:
    return bool(optimizer._use_weight_decay(variable))


def strategy(optimizer: keras.Optimizer) -> tf.distribute.Strategy:
    return optimizer._distribution_strategy


@contextlib.contextmanager
def creating_variables(
    strategy: tf.distribute.Strategy, colocated_with: Any = None
) -> Iterator[None]:
    """The scope in which to create an optimizer's variables, even outside that of `strategy`."""
    with contextlib.ExitStack() as scopes:
        scopes.enter_context(tf.init_scope())
        scopes.enter_context(tf_private.without_second_trace())
        if not tf.distribute.has_strategy():
            scopes.enter_context(strategy.scope())
        elif not tf.distribute.in_cross_replica_context():  # Loaded state is assigned here.
            scopes.enter_context(tf_private.across_replicas())
        if colocated_with is not None:
            scopes.enter_context(
                tf.distribute.get_strategy().extended.colocate_vars_with(colocated_with)
            )
        yield


def member_for(optimizer: keras.Optimizer, variable: Any) -> Any:
    """The member of a `MultiOptimizer` that trains the variable; any other optimizer as it is."""
    if not _is_multi(optimizer):
        return optimizer
    # Once it is built the map is not asked again, and a callable may answer differently.
    place = getattr(optimizer, "_var_to_optimizer_idx", {}).get(variable_key(optimizer, variable))
    return optimizer._optimizer_map(variable) if place is None else optimizer.optimizers[place]


def members(optimizer: keras.Optimizer) -> list[Any]:
    """The optimizers inside a `MultiOptimizer`. Any other optimizer is its own only member."""
    return list(optimizer.optimizers) if _is_multi(optimizer) else [optimizer]


def _is_multi(optimizer: keras.Optimizer) -> bool:
    return isinstance(optimizer, getattr(keras.optimizers, "MultiOptimizer", ()))


def model_from_config(config_json: str, custom_objects: dict[str, Any]) -> Any:
    """The model that a `.keras` file's config describes, in safe mode and not compiled."""
    from keras.src.saving import saving_lib

    return saving_lib._model_from_config(config_json, custom_objects, False, True)


def custom_objects_in_scope() -> dict[str, Any]:
    """The objects that `keras.saving.custom_object_scope` has declared in this thread."""
    from keras.src.backend.common import global_state

    return dict(global_state.get_global_attribute("custom_objects_scope_dict", {}))


def attributes_to_save(saveable: Any) -> Iterator[tuple[str, Any]]:
    """The attributes of a layer or an optimizer that Keras visits when it saves, in its order."""
    from keras.src.saving import saving_lib

    return saving_lib._walk_saveable(saveable)


def note_shape_inference() -> None:
    """Declares a dry run, if Keras is tracing a layer only to learn its shapes or to build it.

    Keras does that within a `SymbolicScope`, in a graph of which it makes no function. A
    `tf.function` that the layer calls keeps its trace, and so is no dry run.
    """
    from keras.src.backend.common import symbolic_scope

    if symbolic_scope.in_symbolic_scope() and tf_private.in_graph_without_function():
        tf_private.declare_dry_run()


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    from keras.src.backend.common import AutocastScope

    return AutocastScope(None)


def comes_from_input(tensor: keras.KerasTensor) -> bool:
    """Whether a symbolic tensor comes from a `keras.Input` without a change of dtype."""
    waiting, seen = [tensor], set()
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and each.dtype == tensor.dtype and hasattr(each, "_keras_history"):
            seen.add(id(each))
            operation, inputs, _ = call_behind(each)
            if isinstance(operation, keras.layers.InputLayer):
                return True
            waiting += inputs
    return False


def is_predict_step(function: Any) -> bool:
    """Whether Keras has made the function to run some model's `predict_step` on each replica."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    inner = keras.Model.make_predict_function.__code__.co_consts
    return code is not None and any(code is each for each in inner)


def keep_losses_apart(model: keras.Model) -> None:
    """Gives each replica its own list of the losses that the model's `add_loss` calls collect."""
    for layer in all_layers(model):
        if not isinstance(layer._losses, ReplicaList):
            vars(layer)["_losses"] = ReplicaList(layer._losses)


def has_added_losses(model: keras.Model) -> bool:
    """Whether the model's last call has called `add_loss`. Penalties on weights do not count."""
    return any(len(layer._losses) for layer in all_layers(model))


def outermost_layer() -> Any:
    """The outermost layer or model whose call is under way, or None."""
    from keras.src.backend.common import global_state

    return getattr(global_state.get_global_attribute("current_call_ctx"), "entry_layer", None)


def loss_tracker(model: keras.Model) -> Any:
    """The metric that is logged as `loss`. None before `compile`."""
    return getattr(model, "_loss_tracker", None)


def compiled_loss(model: keras.Model) -> Any:
    """The object that adds up the losses given to `compile`, and has a metric for each; or None."""
    return getattr(model, "_compile_loss", None)


def call_with_losses(
    compiled: Any,
    call_loss: Callable[..., Tensor],
    for_metric: Callable[[Any], Any],
    *arguments: Any,
) -> Any:
    """Calls a `compiled_loss` on `arguments`, with each output's loss and metric replaced.

    Each loss is called through `call_loss`, which gets the loss and then its arguments.
    `for_metric` returns the replacement of a metric, or None.
    """
    if not compiled.built:
        compiled.build(*arguments[:2])
    stand_in = object.__new__(type(compiled))
    vars(stand_in).update(vars(compiled), _metrics=list(map(for_metric, compiled.metrics)))
    vars(stand_in)["_flat_losses"] = [
        each._replace(loss=lambda *args, loss=each.loss: call_loss(loss, *args))
        for each in compiled._flat_losses
    ]
    return type(compiled).call(stand_in, *arguments)


def mask_of(tensor: Any) -> Tensor | None:
    from keras.src.backend.common.masking import get_keras_mask

    return get_keras_mask(tensor)


def masked_weights(sample_weight: Any, mask: Tensor | None, dtype: Any) -> Tensor | None:
    """The sample weights, with zeros where the mask is false. None if there is neither."""
    from keras.src.losses.loss import apply_mask

    return apply_mask(sample_weight, mask, dtype, "sum")


class Feed:
    """The data of one call of `fit` or `evaluate`, before any of it has been read."""

    def __init__(self, epoch_iterator: Any) -> None:
        self._iterator, self._adapter = epoch_iterator, epoch_iterator.data_adapter

    @property
    def distributed(self) -> Any:
        """The distributed dataset that the call will read."""
        return self._iterator._distributed_dataset

    @distributed.setter
    def distributed(self, dataset: Any) -> None:
        self._iterator._distributed_dataset = dataset

    @property
    def is_from_python(self) -> bool:
        """Whether the batches come from a generator or a `PyDataset`."""
        return hasattr(self._adapter, "generator") or hasattr(self._adapter, "py_dataset")

    @property
    def has_queue(self) -> bool:
        """Whether they come from a `PyDataset` with threads or processes."""
        return getattr(self._adapter, "enqueuer", None) is not None

    def dataset(self) -> tf.data.Dataset:
        """The batches as one device would get them."""
        return self._adapter.get_tf_dataset()


def before_first_look(prepare: Callable[[Any, Feed], Any]) -> None:
    """Makes every `fit` and `evaluate` call `prepare`, before they read a batch to build on.

    `prepare` gets the model and its data. If it returns a batch, which may consist of specs, Keras
    builds the model on that and reads none.
    """
    build = keras.Model._maybe_symbolic_build

    @functools.wraps(build)
    def prepared(model: keras.Model, iterator: Any = None, data_batch: Any = None) -> None:
        if iterator is not None and (batch := prepare(model, Feed(iterator))) is not None:
            iterator, data_batch = None, batch
        build(model, iterator=iterator, data_batch=data_batch)

    keras.Model._maybe_symbolic_build = prepared


def count_distributed_batches(holds_for: Callable[[tf.distribute.Strategy], bool]) -> None:
    """Makes an epoch as long as the distributed dataset, and not its source.

    That applies under each strategy for which `holds_for` is true.
    """
    from keras.src.backend.tensorflow.trainer import TFEpochIterator

    initialize = TFEpochIterator.__init__

    @functools.wraps(initialize)
    def counting(iterator: Any, *args: Any, **kwargs: Any) -> None:
        initialize(iterator, *args, **kwargs)
        adapter = iterator.data_adapter
        is_dataset = isinstance(getattr(adapter, "_dataset", None), tf.data.Dataset)
        if is_dataset and holds_for(iterator._distribute_strategy):
            adapter._dataset = iterator._distributed_dataset
            iterator._num_batches = adapter.num_batches

    TFEpochIterator.__init__ = counting
