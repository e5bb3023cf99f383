"""A SavedModel loaded in graph mode, as TF-Serving loads it."""

import functools
import glob
import importlib
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from whyserve_server.errors import UnusableModel
from whyserve_server.graph.op_types import collect_signature_op_types, list_called_functions
from whyserve_server.graph.tf_internals import (
    SavedModelLoader,
    compact_loader,
    is_op_registered,
    make_callable,
    run_session,
)

_CALLABLE_CACHE_SIZE = 32  # Each holds an optimised graph, and callers choose their outputs freely.

# Each session gets its own intra-op thread pool, so that its ops never queue behind another model's.
os.environ.setdefault("TF_OVERRIDE_GLOBAL_THREADPOOL", "true")


class RunLimits(NamedTuple):
    """A run stops after `seconds`. A RunMetadata in `metadata` receives a trace."""

    seconds: float | None
    metadata: Any

    def create_options(self) -> Any:
        return tf.compat.v1.RunOptions(
            timeout_in_ms=0 if self.seconds is None else min(int(1000 * self.seconds) + 1, 2**31),
            trace_level="NO_TRACE" if self.metadata is None else "SOFTWARE_TRACE",
        )


type RunController = Callable[[], AbstractContextManager[RunLimits]]
_run_controller = ContextVar[RunController | None]("run_controller", default=None)


@contextmanager
def control_runs(controller: RunController) -> Iterator[None]:
    """In this block, each `Servable.run` of this thread runs inside `controller()`, with its limits."""
    with _run_controller.set(controller):
        yield


class Servable:
    """Runs any signature of a SavedModel, from many threads. Freed with the last reference to it."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.graph = tf.Graph()
        config = tf.compat.v1.ConfigProto(use_per_session_threads=True)  # The inter-op pool.
        self.session = tf.compat.v1.Session(graph=self.graph, config=config)
        try:
            with self.graph.as_default(), _make_glob_safe_path(directory) as path:
                loader = SavedModelLoader(path)
                meta_graph = loader.get_meta_graph_def_from_tags(["serve"])
                _drop_unused_functions(meta_graph)
                _register_text_ops(meta_graph)
                compact_loader(loader)
                loader.load(self.session, ["serve"])
        except (OSError, RuntimeError, ValueError, KeyError, DecodeError, tf.errors.OpError) as error:
            cause = _get_first_line(error).replace(str(directory), directory.name)
            raise UnusableModel("UNREADABLE_MODEL", f"TensorFlow cannot open it: {cause}") from error
        self.definitions = {
            name: type(signature).FromString(signature.SerializeToString())  # A view would pin the graph.
            for name, signature in meta_graph.signature_def.items()
        }
        self.signatures = {
            name: definition for name, definition in self.definitions.items() if not name.startswith("__")
        }
        self.op_types = collect_signature_op_types(meta_graph)
        self._get_callable = functools.lru_cache(_CALLABLE_CACHE_SIZE)(
            functools.partial(make_callable, self.session)
        )

    def run(self, fetches: Any, feeds: Mapping[Any, Any] | None = None) -> Any:
        """Like `Session.run`, but raises UnusableModel with a message that contains no input data."""
        try:
            if (controller := _run_controller.get()) is None:
                return self.session.run(fetches, feeds)
            with controller() as limits:
                return self.session.run(fetches, feeds, limits.create_options(), limits.metadata)
        except tf.errors.FailedPreconditionError as error:
            raise UnusableModel(
                "NOT_SERVABLE",
                "Its variables or tables are missing in graph mode, so TF-Serving cannot run it either. "
                "Export a Keras 3 model with model.export(), not tf.saved_model.save(), "
                "and check that `variables/` was copied whole.",
            ) from error
        except tf.errors.OpError as error:
            node = f" in `{error.node_def.name}`" if error.node_def else ""
            raise UnusableModel("MODEL_FAILED", f"The model failed{node}: {type(error).__name__}.") from error

    def run_unchecked(self, fetches: Sequence[str], feeds: Mapping[str, np.ndarray]) -> list[np.ndarray]:
        """Run as TF-Serving does: inputs are neither cast nor shape-checked, and OpErrors propagate."""
        outputs = self._get_callable(tuple(feeds), tuple(fetches))(*feeds.values())
        return _convert_to_arrays(outputs)

    def run_with_timeout(
        self, fetches: Sequence[str], feeds: Mapping[str, np.ndarray], seconds: float | None, metadata: Any
    ) -> list[np.ndarray]:
        """Like `run_unchecked`, but stop after `seconds`. A RunMetadata in `metadata` receives a trace."""
        options = RunLimits(seconds, metadata).create_options()
        return _convert_to_arrays(run_session(self.session, fetches, feeds, options, metadata))

    def run_once(
        self, fetches: Sequence[tf.Tensor], feeds: Mapping[tf.Tensor, np.ndarray]
    ) -> list[np.ndarray]:
        """Run without caching an optimized graph, which `run` does per set of fetches. OpErrors propagate."""
        names = (tuple(tensor.name for tensor in tensors) for tensors in (feeds, fetches))
        return make_callable(self.session, *names)(*feeds.values())

    def predict(self, signature: str, output: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return `output` of `signature`. `inputs` is keyed by the signature's aliases."""
        definition = self.signatures[signature]
        feeds = {definition.inputs[name].name: value for name, value in inputs.items()}
        return self.run(definition.outputs[output].name, feeds)


def _convert_to_arrays(outputs: Sequence[Any]) -> list[np.ndarray]:
    return [np.asarray(output, object if isinstance(output, bytes) else None) for output in outputs]


def _drop_unused_functions(meta_graph: Any) -> None:
    """Keras 2 saves every layer's functions, and a session copies them for each set of fetches."""
    library = meta_graph.graph_def.library
    functions = {function.signature.name: function for function in library.function}
    used, pending = (
        {name for pair in library.gradient for name in (pair.function_name, pair.gradient_func)},
        list(meta_graph.graph_def.node),
    )
    pending += [node for name in used for node in functions[name].node_def]
    while pending:
        node = pending.pop()
        for name in functions.keys() & {node.op, *list_called_functions(node)} - used:
            used.add(name)
            pending += functions[name].node_def
    for index in reversed(range(len(library.function))):
        if library.function[index].signature.name not in used:
            del library.function[index]
    meta_graph.ClearField("object_graph_def")


def _register_text_ops(meta_graph: Any) -> None:
    """TF-Serving has tensorflow-text's ops built in. Here they are imported only where needed."""
    used = {op.name for op in meta_graph.meta_info_def.stripped_op_list.op}
    if unknown := sorted(name for name in used if not is_op_registered(name)):
        try:
            importlib.import_module("tensorflow_text")
        except ImportError as error:
            raise UnusableModel(
                "MISSING_OPS",
                f"TensorFlow itself has no op `{unknown[0]}`. If it is one of tensorflow-text's, install "
                'whyserve with the extra `text`: pip install ".[text]"',
            ) from error


@contextmanager
def _make_glob_safe_path(directory: Path) -> Iterator[str]:
    """TensorFlow globs checkpoint paths, so a path with glob characters is replaced by a symlink."""
    if glob.escape(str(directory)) == str(directory):
        yield str(directory)
        return
    with tempfile.TemporaryDirectory() as aliases:
        Path(aliases, directory.name).symlink_to(directory.resolve())
        yield str(Path(aliases, directory.name))


def _get_first_line(error: Exception) -> str:
    return (getattr(error, "message", None) or str(error)).strip().partition("\n")[0][:300]
