"""The page's routes, as any caller can reach them."""

import json
import urllib.error
import urllib.request
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import serve_in_process
from whyserve.reports.text import Segment
from whyserve.v1 import audit_pb2, compare_pb2, prune_pb2
from whyserve_server.api.page.edited_text import EditedText
from whyserve_server.store.files import FileStore
from whyserve_server.store.results import ResultStore
from whyserve_server.usecases.stored_audits import StoredAudits

DATA, JOB = "d" * 32, "0" * 24


def fetch_path(server, path, body=None, token=None):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    request = urllib.request.Request(server.url + path, body, headers)
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers


def test_each_route_needs_the_rights_of_its_rpc(tmp_path):
    (access := tmp_path / "access.toml").write_text(
        "".join(
            f'[[caller]]\nname = "{right}"\ntoken = "{right * 4}"\nrights = ["{right}"]\n'
            for right in ("explain", "jobs", "upload")
        )
    )
    (tmp_path / "root").mkdir()
    with serve_in_process(tmp_path / "root", http_port=0, access_file=access) as server:
        for path, body, statuses in (
            ("/", None, [200, 200, 200, 200]),
            ("/page/models", None, [401, 200, 200, 200]),
            ("/page/models/m/text", b'{"text": "a"}', [401, 404, 403, 403]),
            ("/page/models/m/image", b"a", [401, 404, 403, 403]),
            ("/page/models/m/records", None, [401, 403, 403, 403]),
            ("/page/audits", None, [401, 403, 200, 403]),
            (f"/page/audits/{DATA}/{JOB}", None, [401, 403, 404, 403]),
        ):
            tokens = (None, "explain" * 4, "jobs" * 4, "upload" * 4)
            assert [fetch_path(server, path, body, token)[0] for token in tokens] == statuses, path


def test_the_policy_allows_only_the_servers_own_script(page_server):
    policy = fetch_path(page_server, "/")[1]["Content-Security-Policy"].split("; ")
    assert {"default-src 'none'", "script-src 'self'", "frame-ancestors 'none'"} <= set(policy)


@pytest.mark.parametrize(
    ("query", "body", "reason"),
    [
        ("", {}, "BAD_OPTION"),
        ("", {"text": "\ud83d"}, "BAD_OPTION"),
        ("", {"text": "a", "inputs": {"\ud83d": ""}}, "BAD_OPTION"),
        ("", {"text": "a", "deleted": [[0, 10**12]]}, "BAD_OPTION"),
        ("", {"text": "a b", "deleted": [[-1, 1]]}, "BAD_OPTION"),
        ("", {"text": "a good", "deleted": [[0, 3], [2, 4]]}, "BAD_OPTION"),
        ("", {"text": "a" * 100_001, "deleted": [[0, 9]]}, "TEXT_TOO_LONG"),
        (f"?version={2**63}", {"text": "a"}, "BAD_OPTION"),
        ("?version=9", {"text": "a"}, "UNKNOWN_VERSION"),
        ("?target=3", {"text": "a"}, "BAD_CLASS"),
    ],
    ids=lambda value: str(value)[:30].encode("unicode_escape").decode(),
)
def test_a_bad_request_has_an_error_reason(page_server, names, query, body, reason):
    path = f"/page/models/{quote(names.model, safe='')}/text{query}"
    assert fetch_path(page_server, path, json.dumps(body).encode())[1]["X-Whyserve-Reason"] == reason


def test_a_deleted_audit_is_not_found(page_server):
    assert fetch_path(page_server, f"/page/audits/{DATA}/{JOB}")[1]["X-Whyserve-Reason"] == "UNKNOWN_AUDIT"


def test_only_valid_audits_and_comparisons_are_listed_newest_first(tmp_path):
    def create_audit(version):
        return audit_pb2.Audit(model={"name": "m", "version": version}, dataset={"id": DATA})

    files = FileStore(str(tmp_path))
    messages = [
        *map(create_audit, range(50)),
        compare_pb2.Comparison(before=create_audit(1), after=create_audit(2)),
    ]
    messages += [prune_pb2.PruneResult(dataset_id=DATA), create_audit(99)]
    for number, message in enumerate(messages):
        ResultStore(files).write_result(DATA, f"{number:024}", message.SerializeToString(), {})
    files.write_file(f"results/{DATA}/{52:024}/result.pb", b"damaged")

    newest, start = StoredAudits(files).list_summaries(0)
    older, end = StoredAudits(files).list_summaries(start)
    expected = [[("m", 1), ("m", 2)], *([("m", version)] for version in reversed(range(50)))]
    assert ([item.models for item in newest + older], end) == (expected, None)


@given(st.lists(st.tuples(st.text("ab😀 ", min_size=1, max_size=3), st.booleans())), st.integers(1, 4))
def test_segments_cover_the_full_text_for_any_segmentation(parts, size):
    text, spans = "", []
    for part, is_deleted in parts:
        spans += [(len(text), len(text + part))] * is_deleted
        text += part
    edited = EditedText(text, None, spans)
    assert edited.text == "".join(part for part, is_deleted in parts if not is_deleted)

    segments = [
        Segment(edited.text[offset : offset + size], offset) for offset in range(0, len(edited.text), size)
    ]
    edited_segments = list(edited.iter_segments(segments))
    assert "".join(item.segment.text for item in edited_segments) == text
    assert all(item.segment.text == text[slice(*item.span)] for item in edited_segments)
    assert [item.span for item in edited_segments if item.is_deleted] == spans
    weights = [
        item.segment.weight for item in edited_segments if not item.is_deleted for _ in item.segment.text
    ]
    assert weights == [segment.weight for segment in segments for _ in segment.text]
