import gc
import os

import pytest
from hypothesis import settings

from tests.support.servers import SHARED
from tests.support.tiny_model import publish_version
from tests.support.tools import create_certificates

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ["WHYSERVE_NAMING_MODEL"] = os.devnull  # Ignore the developer's own naming model.
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def shared():
    """The directory of published models and data sets."""
    if not (SHARED / "models").is_dir():
        pytest.skip(f"no published models and data in {SHARED}; set WHYSERVE_SHARED")
    return SHARED.resolve()


@pytest.fixture(scope="session")
def tiny_root(tmp_path_factory):
    """A model root that no test may change, with versions 1 and 2 of the model `tiny`."""
    root = tmp_path_factory.mktemp("tiny_root")
    for version in (1, 2):
        publish_version(root / "tiny", version)
    return root


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return create_certificates(tmp_path_factory.mktemp("pki"))


def pytest_collection_finish():
    # As a worker does after its imports: each model load collects garbage, which would traverse TensorFlow.
    gc.freeze()
