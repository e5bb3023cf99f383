"""A stored result is served only to the code that computed it."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import whyserve
import whyserve_explainers
import whyserve_server
from whyserve.v1 import audit_pb2
from whyserve_server.jobs import code_version, spec


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    directory, ignored = tmp_path_factory.mktemp("code"), shutil.ignore_patterns("__pycache__", "demo_models")
    sources = (Path(module.__path__[0]) for module in (whyserve, whyserve_explainers, whyserve_server))
    return [shutil.copytree(source, directory / source.name, ignore=ignored) for source in sources]


def test_the_version_is_that_of_all_three_packages_wherever_they_are_installed(packages):
    assert code_version.compute_code_version(packages) == code_version.CODE_VERSION


@pytest.mark.parametrize("name", ["__init__.py", "module.py", "_private.py", "nested/deeper/module.py"])
def test_a_change_to_any_source_file_changes_the_version(tmp_path, name):
    packages = [tmp_path / "first", tmp_path / "second"]
    versions = {code_version.compute_code_version(packages)}
    for path in (package / name for package in packages):
        path.parent.mkdir(parents=True)
        for source in ("value = 1", "value = 2"):
            path.write_text(source)
            versions.add(code_version.compute_code_version(packages))
    assert len(versions) == 5


def test_a_job_of_other_code_is_another_job(monkeypatch):
    def compute_job_id():
        model = SimpleNamespace(name="digits", version=1, fingerprint="f")
        return spec.JobSpec("audit", "module:run", [model], "data", audit_pb2.AuditOptions(), False).id

    before = compute_job_id()
    assert compute_job_id() == before
    monkeypatch.setattr(spec, "CODE_VERSION", "other")
    assert compute_job_id() != before
