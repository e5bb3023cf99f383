import shutil
from functools import partial

import pytest
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tests.support import tiny_model
from tests.support.servers import PROJECT, link_models, send_http_request, serve_in_process
from tests.support.tf_serving_callers import connect_stubs, write_calculator


@pytest.fixture(scope="session")
def drop_in_root(tiny_root, tmp_path_factory):
    root = tmp_path_factory.mktemp("drop_in")
    link_models(root, tiny_root / "tiny", PROJECT / "server/whyserve_server/demo_models/sentiment")
    for version in (1, 2):
        write_calculator(root / f"calc/{version}", offset=version)
    shutil.copytree(root / "calc/1", root / "a b/1")
    tiny_model.publish_image_model(root / "image")
    shutil.copytree(root / "image/1", root / "bare_image/1")
    shutil.copytree(root / "tiny/1", root / "no_toml/1")
    shutil.copytree(root / "tiny", root / "bad_toml")
    (root / "bad_toml/2/assets.extra").mkdir()
    (root / "bad_toml/2/assets.extra/whyserve.toml").write_text("classes = [")
    shutil.copytree(root / "tiny", root / "two_outputs")
    saved = SavedModel.FromString((file := root / "two_outputs/2/saved_model.pb").read_bytes())
    signature = saved.meta_graphs[0].signature_def["serving_default"]
    hidden = {"name": "Relu:0", "dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": -1}] * 3}}
    signature.MergeFrom(type(signature)(outputs={"hidden": hidden}))
    file.write_bytes(saved.SerializeToString())
    return root


@pytest.fixture(scope="session")
def drop_in(drop_in_root):
    limits = {"max_message_bytes": 8_000_000, "max_json_values": 200_000, "max_batch_texts": 100}
    # Nothing changes in this root, and polls would only slow the tests that follow.
    with serve_in_process(drop_in_root, http_port=0, poll_seconds=3600, **limits) as server:
        yield server


@pytest.fixture
def rest(drop_in):
    """Takes what follows /v1/models/."""
    return lambda path, *more, **options: send_http_request(
        drop_in.url, f"/v1/models/{path}", *more, **options
    )


@pytest.fixture
def call(drop_in):
    return partial(send_http_request, drop_in.url)


@pytest.fixture(scope="session")
def stub(drop_in):
    with connect_stubs(drop_in.address) as client:
        yield client
