"""Receives the model that a job streams, and writes it as a new version."""

import hashlib
import tempfile
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from whyserve.calls.base import BaseClient
from whyserve.calls.jobs import OnProgress
from whyserve.errors import InvalidArgument, WhyserveError
from whyserve.model_directory import add_version, check_model_directory, check_same_model
from whyserve.v1 import prune_pb2, repair_pb2


async def download_model(
    client: BaseClient,
    name: str,
    request: prune_pb2.PruneModelRequest | repair_pb2.RepairModelRequest,
    output_directory: Path,
    on_progress: OnProgress | None,
    timeout: float | None,
) -> tuple[Any, Path | None]:
    """Call the RPC `name`. Return its result and the new version directory, or None if it lists no files."""
    with tempfile.TemporaryFile() as spool:
        download = _Download(spool)

        def handle_response(response: Any) -> None:
            if response.HasField("chunk"):
                download.add_chunk(response.chunk)
            elif on_progress and response.HasField("job"):
                on_progress(response.job)

        last_response = await client._call_rpc(name, request, timeout, handle_response)
        if last_response is None or not last_response.HasField("result"):
            raise WhyserveError("The server ended the call before the download was complete.", "BAD_DOWNLOAD")
        result = last_response.result
        if not result.files:
            return result, None
        download.verify_checksums(result)
        check_output_directory(output_directory, request.model.name, result.source_sha256)
        return result, await client._run_blocking(add_version, output_directory, download.write_files)


def check_output_directory(output_directory: Path, model: str, source_sha256: str | None = None) -> None:
    try:
        check_model_directory(output_directory)
        check_same_model(output_directory, model, source_sha256)
    except ValueError as error:
        raise InvalidArgument(str(error), "BAD_OPTION") from None


class _Download:
    """Spools the chunks to an anonymous temporary file, so that a killed client leaves nothing."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._chunks: list[tuple[str, int]] = []
        self._hashes: dict[str, Any] = defaultdict(hashlib.sha256)

    def add_chunk(self, chunk: prune_pb2.FileChunk) -> None:
        path = PureWindowsPath(chunk.path)  # Parses both separators, and drive letters.
        if path.anchor or ".." in path.parts or not path.parts:
            raise WhyserveError("The server named a file outside the version directory.", "BAD_DOWNLOAD")
        self._chunks.append((chunk.path, self._spool.write(chunk.content)))
        self._hashes[chunk.path].update(chunk.content)

    def verify_checksums(self, result: prune_pb2.PruneResult | repair_pb2.RepairResult) -> None:
        received = {path: digest.hexdigest() for path, digest in self._hashes.items()}
        if received != {file.path: file.sha256 for file in result.files}:
            raise WhyserveError(
                "The download failed its checksum. No model was written; retry.", "BAD_DOWNLOAD"
            )

    def write_files(self, directory: Path) -> None:
        self._spool.seek(0)
        for path, size in self._chunks:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            with (directory / path).open("ab") as file:
                file.write(self._spool.read(size))
