"""Kernels run whatever the state of Numba's cache."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.tools import run_command

pytestmark = pytest.mark.slow

KERNEL = """
import numba, whyserve_explainers

@numba.njit(cache=True)
def get_value():
    return {}
"""
# Too small for the compiled code, and large enough for the index that refers to it.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
KILLED_AFTER_THE_INDEX = (
    "import os, numba.core.caching as c; c.IndexDataCacheFile._save_data = lambda *_: os._exit(0)"
)


def run_kernel(directory, preamble="", **variables):
    """Return the kernel's result and its number of cache hits."""
    script = f"{preamble}\nfrom kernel import get_value\nprint(get_value(), len(get_value.stats.cache_hits))"
    variables = os.environ | {"NUMBA_CACHE_DIR": ""} | variables
    return run_command(sys.executable, "-B", "-c", script, cwd=directory, env=variables).split()


def test_kernel_runs_without_a_writable_cache_directory(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL.format(1))
    (blocked := tmp_path / "__pycache__").touch()  # Unlike permissions, a file in the way stops root too.
    assert run_kernel(tmp_path, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == ["1", "0"]


def test_full_disk_or_truncated_index_neither_fails_nor_loads_stale_code(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL.format(1))
    assert run_kernel(tmp_path) == ["1", "0"]
    (tmp_path / "kernel.py").write_text(KERNEL.format(22))
    assert run_kernel(tmp_path, FULL_DISK) == ["22", "0"]
    assert run_kernel(tmp_path) == ["22", "0"]
    assert run_kernel(tmp_path) == ["22", "1"]
    next(tmp_path.glob("__pycache__/*.nbi")).write_bytes(b"")
    assert run_kernel(tmp_path) == ["22", "0"]


def test_process_killed_while_saving_leaves_no_stale_code(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL.format(1))
    assert run_kernel(tmp_path) == ["1", "0"]
    (tmp_path / "kernel.py").write_text(KERNEL.format(22))
    assert run_kernel(tmp_path, KILLED_AFTER_THE_INDEX) == []
    assert run_kernel(tmp_path) == ["22", "0"]


def test_of_two_processes_that_need_a_kernel_at_once_only_one_compiles_it(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL.format(1))
    with ThreadPoolExecutor() as pool:
        assert sorted(pool.map(run_kernel, [tmp_path] * 2)) == [["1", "0"], ["1", "1"]]
