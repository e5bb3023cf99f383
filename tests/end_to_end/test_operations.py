"""The load and fault scenarios whose verdict does not depend on how busy the machine is."""

import subprocess

import pytest

from benchmarks.operations.__main__ import SCENARIOS
from tests.support.tools import require_program


@pytest.mark.slow
@pytest.mark.parametrize("name", ["replicas", "full_disk", "killed_write", "limits"])
def test_scenario(name, tmp_path):
    if name == "full_disk" and subprocess.run([require_program("unshare"), "-Urm", "true"]).returncode:
        pytest.skip("this machine allows no private mounts")
    checks = list(SCENARIOS[name](tmp_path, 1.0))
    assert checks
    assert [check for check in checks if not check.passed] == []
