"""Runs a SavedModel in TensorFlow's C++ loader, which is the one that TF-Serving uses."""

import ctypes
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

Pointer, Int, Size = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t
TSTRING_BYTES = 24


class Output(ctypes.Structure):
    _fields_ = (("operation", Pointer), ("index", Int))


def call_c_api(name, *arguments, returns=Pointer):
    (library,) = Path(tf.sysconfig.get_lib()).glob("libtensorflow_cc*.2*")
    function = getattr(ctypes.CDLL(str(library)), name)
    function.restype = returns
    result = function(*arguments)
    return Pointer(result) if returns is Pointer else result


@contextmanager
def check_status():
    status = call_c_api("TF_NewStatus")
    yield status
    assert not call_c_api("TF_GetCode", status, returns=Int), call_c_api(
        "TF_Message", status, returns=ctypes.c_char_p
    )


def create_tensor(info, values):
    """Return `values` with the dtype and shape of the TensorInfo `info`."""
    is_string = info.dtype == tf.string.as_datatype_enum
    values = np.ascontiguousarray(values, tf.as_dtype(info.dtype).as_numpy_dtype)
    sizes = [dimension.size for dimension in info.tensor_shape.dim]
    values = values if values.ndim == len(sizes) else values.reshape(sizes)
    shape = (ctypes.c_int64 * values.ndim)(*values.shape)
    byte_count = values.size * TSTRING_BYTES if is_string else values.nbytes
    tensor = call_c_api("TF_AllocateTensor", info.dtype, shape, values.ndim, Size(byte_count))
    data = call_c_api("TF_TensorData", tensor)
    if not is_string:
        ctypes.memmove(data, values.tobytes(), byte_count)
        return tensor
    for index, text in enumerate(values.flat):
        element = Pointer(data.value + index * TSTRING_BYTES)
        call_c_api("TF_StringInit", element, returns=None)
        call_c_api("TF_StringCopy", element, text.encode(), Size(len(text.encode())), returns=None)
    return tensor


def predict_in_cpp(directory, inputs):
    """Return the only output as [rows, classes]. `inputs` maps aliases to arrays, or is the only array."""
    graph, tags = call_c_api("TF_NewGraph"), (ctypes.c_char_p * 1)(b"serve")
    with check_status() as status:
        options = call_c_api("TF_NewSessionOptions")
        session = call_c_api(
            "TF_LoadSessionFromSavedModel", options, None, bytes(directory), tags, 1, graph, None, status
        )

    def find_outputs(infos):
        names = [info.name.split(":") for info in infos]
        outputs = [
            Output(call_c_api("TF_GraphOperationByName", graph, name.encode()), int(index))
            for name, index in names
        ]
        return (Output * len(outputs))(*outputs)

    saved = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes())
    signature = saved.meta_graphs[0].signature_def["serving_default"]
    inputs = inputs if isinstance(inputs, dict) else dict.fromkeys(signature.inputs, inputs)
    infos, (output_info,) = [signature.inputs[alias] for alias in inputs], signature.outputs.values()
    tensors = (Pointer * len(infos))(*map(create_tensor, infos, inputs.values(), strict=True))
    fetched = Pointer()
    with check_status() as status:
        feeds = find_outputs(infos), tensors, len(infos)
        fetches = find_outputs([output_info]), ctypes.byref(fetched), 1
        call_c_api("TF_SessionRun", session, None, *feeds, *fetches, None, 0, None, status)
    size = call_c_api("TF_TensorByteSize", fetched, returns=Size)
    scores = np.frombuffer(ctypes.string_at(call_c_api("TF_TensorData", fetched), size), np.float32)
    with check_status() as status:
        call_c_api("TF_DeleteSession", session, status)
    return scores.reshape(len(next(iter(inputs.values()))), -1)
