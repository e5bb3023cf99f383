import hashlib
import io

import pytest

from whyserve import WhyserveError
from whyserve.calls.model_download import _Download
from whyserve.v1.prune_pb2 import FileChunk, ModelFile, PruneResult


def test_chunks_are_joined_and_a_missing_one_is_detected(tmp_path):
    download = _Download(io.BytesIO())
    result = PruneResult(files=[ModelFile(path="variables/data", sha256=hashlib.sha256(b"abcd").hexdigest())])
    download.add_chunk(FileChunk(path="variables/data", content=b"ab"))
    with pytest.raises(WhyserveError, match="checksum"):
        download.verify_checksums(result)
    download.add_chunk(FileChunk(path="variables/data", content=b"cd"))
    download.verify_checksums(result)
    download.write_files(tmp_path)
    assert (tmp_path / "variables/data").read_bytes() == b"abcd"


@pytest.mark.parametrize("path", ["../1/saved_model.pb", "/saved_model.pb", "assets\\..\\..\\x", "C:x", ""])
def test_a_path_outside_the_version_is_refused(path):
    with pytest.raises(WhyserveError, match="outside"):
        _Download(io.BytesIO()).add_chunk(FileChunk(path=path))
