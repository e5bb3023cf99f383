"""Tokens, certificates and permissions, against real servers on loopback."""

import shutil
from contextlib import suppress

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import whyserve
from tests.support.servers import serve_in_process, wait_until
from whyserve.cli import main
from whyserve_server.api.access import Permission
from whyserve_server.api.exposure import check_exposure
from whyserve_server.api.grpc.server import REFLECTION, SERVICE
from whyserve_server.errors import InvalidInput
from whyserve_server.runtime.settings import Settings

Code = grpc.StatusCode
REQUIRED_PERMISSIONS = {
    "ExplainText": {"explain"},
    "BatchExplainText": {"explain"},
    "ExplainImage": {"explain"},
    "ListModels": set(),
    "ServerReflectionInfo": set(),
    "UploadDataset": {"upload"},
    "DeleteDataset": {"upload"},
    "ListDatasets": {"jobs"},
    "ExplainGlobal": {"jobs"},
    "CompareVersions": {"jobs"},
    "ListJobs": {"jobs"},
    "CancelJob": {"jobs"},
    **{
        name: {"records"}
        for name in ("FindRecords", "SampleRecords", "LabelRecords", "DeleteRecords", "CreateTrafficDataset")
    },
    "PruneModel": {"jobs", "download"},
    "CompareData": {"jobs"},
    "RepairModel": {"jobs", "download"},
}
METHODS = {method.name: method for service in (SERVICE, REFLECTION) for method in service.methods}
TOKEN = "sixteen-letters-or-more"


def format_caller(name, rights, credential=None):
    credential = credential or f'token = "{TOKEN}-{name}"'
    return f'[[caller]]\nname = "{name}"\n{credential}\nrights = {sorted(map(str, rights))}\n'


@pytest.fixture(scope="module")
def secured(tiny_root, tmp_path_factory):
    file = tmp_path_factory.mktemp("access") / "access.toml"
    callers = [format_caller(f"no-{right}", set(Permission) - {right}) for right in Permission]
    file.write_text("".join([*callers, format_caller("all", Permission)]))
    with (
        serve_in_process(tiny_root, access_file=file) as server,
        grpc.insecure_channel(server.address) as channel,
    ):
        yield server, channel


def get_status_code(channel, name, authorization=None):
    """The status of a call with one empty message."""
    path = f"/{METHODS[name].containing_service.full_name}/{name}"
    metadata = [("authorization", authorization)] if authorization else []
    replies = channel.stream_stream(path)(iter([b""]), metadata=metadata, timeout=30)
    with suppress(grpc.RpcError):
        list(replies)
    return replies.code()


@pytest.mark.parametrize("name", METHODS)
def test_every_rpc_refuses_a_missing_or_wrong_token(secured, name):
    for wrong in (
        None,
        "Bearer",
        f"Bearer {TOKEN}",
        f"Basic {TOKEN}-all",
        f"{TOKEN}-all",
        f"Bearer {TOKEN}-ALL",
    ):
        assert get_status_code(secured[1], name, wrong) == Code.UNAUTHENTICATED
    allowed = get_status_code(secured[1], name, f"bearer {TOKEN}-all")
    assert allowed in (Code.OK, Code.INVALID_ARGUMENT, Code.NOT_FOUND)


@pytest.mark.parametrize("name", METHODS)
def test_every_rpc_needs_exactly_its_permissions(secured, name):
    codes = {right: get_status_code(secured[1], name, f"Bearer {TOKEN}-no-{right}") for right in Permission}
    assert {right for right, code in codes.items() if code == Code.PERMISSION_DENIED} == REQUIRED_PERMISSIONS[
        name
    ]


def test_health_needs_no_credential(secured):
    reply = health_pb2_grpc.HealthStub(secured[1]).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


def test_the_command_line_takes_a_token_from_a_file_or_a_variable(secured, tmp_path, monkeypatch, capsys):
    def list_models(*options):
        with pytest.raises(SystemExit) as ended:
            main(["models", "--server", secured[0].address, *options])
        return ended.value.code or capsys.readouterr().out

    assert "bearer token" in list_models()
    (tmp_path / "token").write_text(f"{TOKEN}-all\r\n")
    assert "tiny" in list_models("--token-file", str(tmp_path / "token"))
    monkeypatch.setenv("WHYSERVE_TOKEN", f"{TOKEN}-all")
    assert "tiny" in list_models()


def can_connect(address, **connection):
    with whyserve.Client(address, **connection) as client:
        try:
            return client.list_models() == []
        except whyserve.Unavailable, whyserve.Unauthenticated:
            return False


def test_tokens_change_without_a_restart_and_a_broken_file_changes_nothing(tmp_path, caplog):
    file = tmp_path / "access.toml"
    file.write_text(format_caller("old", []))
    with serve_in_process(tmp_path, access_file=file, poll_seconds=0.02) as server:
        file.write_text(format_caller("new", []))
        wait_until(lambda: can_connect(server.address, token=f"{TOKEN}-new"))
        assert not can_connect(server.address, token=f"{TOKEN}-old")
        (draft := tmp_path / "draft").write_text("[[caller")  # Written in place, it is empty for a moment.
        draft.replace(file)
        wait_until(lambda: "access file reload failed" in caplog.text)
        assert can_connect(server.address, token=f"{TOKEN}-new")
        assert not can_connect(server.address)


def test_tls_and_its_renewal(tmp_path, pki):
    cert, key = shutil.copy(pki.server.cert, tmp_path), shutil.copy(pki.server.key, tmp_path)
    with serve_in_process(tmp_path, tls_cert=cert, tls_key=key) as server:
        assert not can_connect(server.address)
        assert not can_connect(server.address, ca_cert=pki.other_ca)
        shutil.copy(pki.other_server.cert, cert)
        assert can_connect(server.address, ca_cert=pki.ca)
        shutil.copy(pki.other_server.key, key)
        assert can_connect(server.address, ca_cert=pki.other_ca)


@pytest.mark.parametrize("listed", [False, True])
def test_mutual_tls(tmp_path, pki, listed):
    file = tmp_path / "access.toml"
    file.write_text(format_caller("audit", Permission, 'certificate = "auditor"'))
    tls = {"tls_cert": pki.server.cert, "tls_key": pki.server.key, "tls_client_ca": pki.ca}

    def get_tls_options(files):
        return {"ca_cert": pki.ca, "client_cert": files.cert, "client_key": files.key}

    with serve_in_process(tmp_path, access_file=file if listed else None, **tls) as server:
        assert can_connect(server.address, **get_tls_options(pki.auditor))
        assert can_connect(server.address, **get_tls_options(pki.unlisted)) != listed
        assert not can_connect(server.address, **get_tls_options(pki.stranger))
        assert not can_connect(server.address, ca_cert=pki.ca)
        with whyserve.connection.Connection(server.address, **get_tls_options(pki.auditor)).open_channel(
            grpc
        ) as channel:
            assert get_status_code(channel, "ListJobs") == (Code.OK if listed else Code.PERMISSION_DENIED)


def get_exposure_error(**settings):
    """Only checks the settings. Nothing listens."""
    try:
        return check_exposure(Settings(models=".", **settings))
    except InvalidInput as error:
        return error.message


def test_listening_beyond_loopback_needs_authentication_or_an_explicit_flag(tmp_path, pki):
    file = tmp_path / "access.toml"
    file.write_text(format_caller("one", []))
    tls = {"tls_cert": pki.server.cert, "tls_key": pki.server.key}
    assert (
        get_exposure_error()
        is get_exposure_error(host="::1")
        is get_exposure_error(host="localhost", access_file=file)
        is None
    )
    for host in ("0.0.0.0", "::", "whyserve.invalid"):
        assert "--allow-unauthenticated" in get_exposure_error(host=host)
        assert "--allow-unauthenticated" in get_exposure_error(host=host, **tls)
        assert "--allow-plaintext-tokens" in get_exposure_error(host=host, access_file=file)
        assert get_exposure_error(host=host, allow_unauthenticated=True) is None
        assert get_exposure_error(host=host, access_file=file, **tls) is None
        assert get_exposure_error(host=host, tls_client_ca=pki.ca, **tls) is None
    assert "--tls-key" in get_exposure_error(tls_client_ca=pki.ca)
    assert "matches the certificate" in get_exposure_error(tls_cert=pki.server.cert, tls_key=pki.auditor.key)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (format_caller("a", [], 'token = "secret"'), "at least 16"),
        (format_caller("a", ["admin"]), "rights"),
        (format_caller("a", [], "# none"), "either `token` or `certificate`"),
        (format_caller("a", []) * 2, "same credential"),
        (format_caller("a", [], 'certificate = "a"'), "--tls-client-ca"),
        ("token = secret", "line 1"),
    ],
)
def test_a_bad_access_file_is_refused_without_quoting_a_token(tmp_path, content, cause):
    (tmp_path / "access.toml").write_text(content)
    message = get_exposure_error(access_file=tmp_path / "access.toml").replace(str(tmp_path), "")
    assert cause in message
    assert "secret" not in message
    assert TOKEN not in message


def test_a_client_keeps_its_token_off_an_unencrypted_network():
    """No channel is opened."""
    with pytest.raises(whyserve.InvalidArgument, match="unencrypted"):
        whyserve.connection.Connection("whyserve.invalid:8600", token=TOKEN)
    assert TOKEN not in repr(whyserve.connection.Connection("whyserve.invalid:8600", token=TOKEN, tls=True))
