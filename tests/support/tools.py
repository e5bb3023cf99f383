"""Real programs that some tests need. Each is started on loopback with throwaway data."""

import json
import os
import shutil
import subprocess
import urllib.request
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest

from tests.support.servers import find_free_port, run_process, wait_until


def require_program(name):
    """The program's path. Without it the test is skipped, except in CI."""
    path = shutil.which(name)
    if path is None:
        abort_test = pytest.fail if os.environ.get("WHYSERVE_TEST_REQUIRE_TOOLS") else pytest.skip
        abort_test(f"{name} is not installed; .ci/run shows where it comes from")
    return path


def run_command(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def create_certificates(directory):
    """An authority, a certificate for 127.0.0.1, two for clients, and one from another authority."""
    directory.mkdir(parents=True, exist_ok=True)

    def create_certificate(name, signer=None, names=None):
        files = SimpleNamespace(cert=directory / f"{name}.pem", key=directory / f"{name}.key")
        command = [require_program("openssl"), "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
        command += [
            "-newkey",
            "ec",
            "-pkeyopt",
            "ec_paramgen_curve:P-256",
            "-out",
            files.cert,
            "-keyout",
            files.key,
        ]
        if signer:
            command += ["-CA", signer.cert, "-CAkey", signer.key, "-addext", "basicConstraints=CA:FALSE"]
            command += ["-addext", f"subjectAltName={names or 'DNS:' + name}"]
        run_command(*command)
        return files

    authority, other = create_certificate("authority"), create_certificate("other-authority")
    return SimpleNamespace(
        ca=authority.cert,
        other_ca=other.cert,
        server=create_certificate("server", authority, "IP:127.0.0.1"),
        other_server=create_certificate("other-server", other, "IP:127.0.0.1"),
        auditor=create_certificate("auditor", authority),
        unlisted=create_certificate("unlisted", authority),
        stranger=create_certificate("stranger", other, "DNS:auditor"),
    )


def fetch_json(url):
    """Return None while the server does not respond."""
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return json.load(page)


@contextmanager
def start_s3_server(directory):
    """SeaweedFS with the bucket `whyserve`. Yields its `process`, a `filesystem` and the fsspec `options`."""
    s3fs = pytest.importorskip("s3fs")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    directory.mkdir(parents=True, exist_ok=True)
    key, secret = "test-key", "test-secret"
    identity = {
        "name": "test",
        "credentials": [{"accessKey": key, "secretKey": secret}],
        "actions": ["Admin"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.port{kind}": find_free_port() for part in parts for kind in ("", ".grpc")}
    command = [
        require_program("weed"),
        "server",
        f"-dir={directory}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
    ]
    command += [f"-s3.config={directory / 's3.json'}", "-s3.ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-master.electionTimeout=1s"]
    command += ["-volume.max=32", "-volume.preStopSeconds=0", "-volume.minFreeSpace=0"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    options = {"key": key, "secret": secret, "endpoint_url": f"http://127.0.0.1:{ports['s3.port']}"}
    with run_process(command, directory / "log", cwd=directory) as process:
        filesystem = s3fs.S3FileSystem(**options, use_listings_cache=False)

        def is_writable():
            assert process.poll() is None, (directory / "log").read_text()
            with suppress(Exception):
                filesystem.makedirs("whyserve", exist_ok=True)
                filesystem.pipe_file("whyserve/ready", b"x" * 4096)
                return True

        wait_until(is_writable, 120, interval=0.5)
        try:
            yield SimpleNamespace(filesystem=filesystem, options=options, process=process)
        finally:
            process.kill()  # A graceful shutdown takes ten seconds.
