"""Makes Numba's cache optional, and safe to share between processes.

Numba raises if no cache directory is writable, the disk is full or a cache file is truncated, and after a
failed write it loads the previous source's code. Here such a kernel is recompiled. Numba has no setting for
this, so its hook for `cache=True` is replaced.
"""

import glob
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.dispatcher import Dispatcher

_FILE_ERRORS = (OSError, EOFError, UnpicklingError)
# Several times the longest compilation. After it, the lock holder is assumed to hang.
_LOCK_TIMEOUT_SECONDS = 60


class _OptionalCache(FunctionCache):
    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(*_FILE_ERRORS):
            return super().load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        index = Path(self._cache_file._index_path)
        try:
            # The index is written first. If this process is killed then, it must not refer to stale code.
            if not self._cache_file._load_index():
                for code in index.parent.glob(f"{glob.escape(index.stem)}.*.nbc"):
                    code.unlink()
            super().save_overload(signature, compiled)
        except _FILE_ERRORS:
            with suppress(OSError):
                index.unlink()


def _compile_with_lock(compile: Callable[[Any], Any], lock_file: str, signature: Any) -> Any:
    """Wait for any process that is compiling the same kernel, and then load its result from the cache."""
    # A kernel's lock is acquired before those of its callees, which rules out deadlock.
    with global_compiler_lock, ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # Includes a timeout, and a file system without locks.
            stack.enter_context(FileLock(lock_file, _LOCK_TIMEOUT_SECONDS))
        return compile(signature)


def _enable_caching(kernel: Any) -> None:
    with suppress(RuntimeError):  # No cache directory is writable.
        kernel._cache = _OptionalCache(kernel.py_func)
        lock_file = f"{kernel._cache._cache_file._index_path}.lock"
        kernel.compile = partial(_compile_with_lock, kernel.compile, lock_file)


def is_uncached(kernel: Any) -> bool:
    """Whether a cache is available for `kernel`, but has no entry for its current source."""
    with suppress(AttributeError, *_FILE_ERRORS):
        return not kernel._cache._cache_file._load_index()
    return False


def patch_numba_cache() -> None:
    Dispatcher.enable_caching = _enable_caching  # type: ignore[method-assign, assignment]
