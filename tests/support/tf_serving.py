"""A stand-in for TensorFlow Serving, which loads one version and answers Predict requests.

It follows TensorFlow's cc/saved_model/loader.cc, and Serving's predict_util.cc and json_tensor.cc.
It has no batching, and of the two REST formats it has only "inputs". A request that Serving
refuses before it runs the graph raises `Refused`. An error in the graph is a `tf.errors.OpError`.
"""

import json
import math

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.python.saved_model.loader_impl import parse_saved_model

INIT_OP = "__saved_model_init_op"
# JSON has no mapping for the other dtypes, among them float16, bfloat16 and uint16.
JSON_DTYPES = {
    *("float32", "float64", "bool", "string"),
    *("int8", "int16", "int32", "int64", "uint8", "uint32", "uint64"),
}


class Refused(ValueError):
    """TensorFlow Serving would answer the request with an error of its own."""


class Replica:
    """One loaded version of a model. As in Serving, no shape is checked against a signature."""

    def __init__(self, export_path):
        path = str(export_path)
        graphs = parse_saved_model(path).meta_graphs
        [meta] = [graph for graph in graphs if set(graph.meta_info_def.tags) == {"serve"}]
        self.signatures = meta.signature_def
        self._calls = {}
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(meta.graph_def, name="")
        self._session = tf.compat.v1.Session(graph=graph)

        assets = {a.tensor_info.name: f"{path}/assets/{a.filename}" for a in meta.asset_file_def}
        variables = f"{path}/variables/variables"
        # Without the index, the loader takes the model for one that has no variables.
        if tf.io.gfile.exists(f"{variables}.index"):
            saver = meta.saver_def
            feeds = {saver.filename_tensor_name: variables, **assets}
            self._session.run(saver.restore_op_name, feeds)
        if INIT_OP in self.signatures:
            self._session.run(self.signatures[INIT_OP].outputs[INIT_OP].name, assets)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._calls.clear()
        self._session.close()

    def grpc(self, signature, /, **arrays):
        """Returns the signature's outputs by name. Each array must have its input's dtype."""
        spec = self._find(signature)
        arrays = {**{name: tf.make_ndarray(x) for name, x in spec.defaults.items()}, **arrays}
        if set(arrays) != set(spec.inputs):
            raise Refused(f"The inputs are {sorted(spec.inputs)}, but got {sorted(arrays)}.")
        inputs, outputs = sorted(spec.inputs), sorted(spec.outputs)
        feeds = [np.asarray(arrays[name], order="C") for name in inputs]
        for name, array in zip(inputs, feeds, strict=True):
            expected = tf.as_dtype(spec.inputs[name].dtype)
            if tf.as_dtype(array.dtype) != expected:
                raise Refused(f"The input {name} is {expected.name}, but got {array.dtype}.")
        if signature not in self._calls:
            # `Session.run` checks shapes in Python, and a callable does not.
            self._calls[signature] = self._session._make_callable_from_options(
                CallableOptions(
                    feed=[spec.inputs[name].name for name in inputs],
                    fetch=[spec.outputs[name].name for name in outputs],
                )
            )
        results = self._calls[signature](*feeds)
        return {name: np.asarray(x) for name, x in zip(outputs, results, strict=True)}

    def rest(self, signature, json_text):
        """Returns the reply's "outputs" for a request body of the form {"inputs": ...}.

        A signature with one output gives its bare value, and one with more gives a dict.
        """
        spec = self._find(signature)
        if not spec.inputs:
            raise Refused(f"REST cannot call {signature}, which has no inputs.")
        body = json.loads(json_text)
        if not isinstance(body, dict) or "inputs" not in body:
            raise Refused('The body of the request has no "inputs".')
        given = body["inputs"]
        if not isinstance(given, dict):
            if len(spec.inputs) > 1:
                raise Refused(f"The inputs of {signature} must be given by name.")
            given = dict.fromkeys(spec.inputs, given)
        # REST uses no defaults, and it ignores names that the signature does not have.
        if missing := set(spec.inputs) - set(given):
            raise Refused(f"The request lacks the inputs {sorted(missing)}.")
        arrays = {
            name: _array_from_json(given[name], tf.as_dtype(info.dtype))
            for name, info in spec.inputs.items()
        }
        outputs = {name: _array_to_json(x) for name, x in self.grpc(signature, **arrays).items()}
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    def _find(self, signature):
        if signature not in self.signatures:
            raise Refused(f"The model has no signature named {signature}.")
        return self.signatures[signature]


def _array_from_json(value, dtype):
    """The shape comes from the lists alone, so `[]` has the shape (0,) for an input of any rank."""
    shape, items = [], [value]
    while items and isinstance(items[0], list):
        shape.append(len(items[0]))
        if not all(isinstance(item, list) and len(item) == shape[-1] for item in items):
            raise Refused("The lists at one level of an input differ in length.")
        items = [x for item in items for x in item]
    for item in items:
        if not _is_readable(item, dtype):
            raise Refused(f"REST cannot read the value {item!r} as {dtype.name}.")
    parsed = np.int32 if dtype.is_integer and dtype.size < 4 else dtype.as_numpy_dtype
    return np.array(items, parsed).astype(dtype.as_numpy_dtype).reshape(shape)


def _is_readable(value, dtype):
    if dtype.name not in JSON_DTYPES:
        return False
    if dtype.is_integer:
        # Serving reads the narrow integers as int32, and then lets them wrap around.
        limits = tf.int32 if dtype.size < 4 else dtype
        return type(value) is int and limits.min <= value <= limits.max
    if dtype.is_floating:
        # Serving refuses an integer that may lose digits, and a finite number that overflows.
        limits = np.finfo(dtype.as_numpy_dtype)
        if type(value) is int:
            return abs(value) < 2 ** (limits.nmant + 1)
        return type(value) is float and not float(limits.max) < abs(value) < math.inf
    return type(value) is (bool if dtype.is_bool else str)


def _array_to_json(array):
    dtype = tf.as_dtype(array.dtype)
    if array.size and dtype.name not in JSON_DTYPES:
        raise Refused(f"REST cannot write an output of {dtype.name}. The signature has been run.")
    # Serving writes enough digits for a float to be read back exactly in its own dtype.
    return json.loads(json.dumps(array.tolist(), default=bytes.decode))
