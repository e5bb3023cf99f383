"""Deletes the orphaned files of killed writers, and never a file of unknown origin."""

import logging
import re
import time
from collections.abc import Collection
from contextlib import suppress

from whyserve_server.errors import Unavailable
from whyserve_server.store.files import FORMAT, TEMPORARY_SUFFIX, TEXTS_FORMAT, TRAFFIC_FORMAT, FileStore
from whyserve_server.store.results import RESULT_FILE

log = logging.getLogger(__name__)

# Release 0.1.0 deletes files in `blobs/` whose manifest it cannot read, so later formats avoid it.
BLOB_DIRECTORIES = {FORMAT: "blobs", TEXTS_FORMAT: "texts", TRAFFIC_FORMAT: "traffic"}
BLOB = "(blobs|texts|traffic)/[0-9a-f]{32}"
# Far longer than any pause of an upload that is still alive.
ABANDONED_AFTER_SECONDS = 3600

_BLOB_FILE = rf"{BLOB}\.(images|utf8|rows|index)({TEMPORARY_SUFFIX})?"


def list_blob_sizes(files: FileStore) -> dict[str, int]:
    """Return the size in bytes of each file that counts towards the quota."""
    return {name: size for name, size in _list_all_sizes(files).items() if re.fullmatch(_BLOB_FILE, name)}


def collect_garbage(files: FileStore, in_use: Collection[str], unreadable: Collection[str]) -> None:
    """Delete idle orphans. `in_use` holds the referenced blobs; `unreadable` manifests may refer to any."""
    idle_since = time.time() - ABANDONED_AFTER_SECONDS
    names = _list_all_sizes(files)
    # A blob with a file of an unknown kind is not ours.
    live_blobs = {*in_use, *(_get_blob_name(name) for name in names if not re.fullmatch(_BLOB_FILE, name))}
    # With no manifest at all, they are more likely not restored or mounted yet than never written.
    knows_every_blob = in_use and not unreadable
    if unreadable:
        log.warning(
            "stored data sets cannot be read, and are kept", extra={"fields": {"files": sorted(unreadable)}}
        )
    for name in names:
        is_orphan = _get_blob_name(name) not in live_blobs and (knows_every_blob or name.endswith(".part"))
        if is_orphan and files.get_modified_time(name) < idle_since:
            files.delete_file(name)
    with suppress(
        Unavailable
    ):  # It is logged. The credentials may lack this permission, which uploads do not need.
        files.abort_uploads(f"{_BLOB_FILE}|{RESULT_FILE}", idle_since)


def _list_all_sizes(files: FileStore) -> dict[str, int]:
    return {
        name: size
        for directory in BLOB_DIRECTORIES.values()
        for name, size in files.list_sizes(directory).items()
    }


def _get_blob_name(name: str) -> str:
    return name.partition(".")[0]
