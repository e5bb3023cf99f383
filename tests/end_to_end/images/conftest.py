import json

import pytest

from tests.support.image_models import NAMES, PIXELS, load_digit_images, write_version
from tests.support.servers import serve_in_process
from whyserve import Client
from whyserve.cli import main

HOSTILE = "<script>document.title='run'</script>[bold]\x1b[31m"


@pytest.fixture(scope="session")
def image_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("image_root")
    named = f"classes = {json.dumps(NAMES)}\n{PIXELS}"
    write_version(root / "digits/1", named)
    write_version(root / "planted/1", named)
    write_version(root / "planted/2", named, patched=True)
    write_version(root / "hostile/1", f"classes = {json.dumps([HOSTILE, *NAMES[1:]])}\n{PIXELS}")
    write_version(root / "undescribed/1", "")
    write_version(root / "binary/1", f"threshold = 0.2\n{PIXELS}", ending="binary")
    write_version(root / "labels/1", named, ending="labels")
    write_version(root / "twelve/1", ending="twelve")
    write_version(root / "direct/1", ending="direct")
    return root


@pytest.fixture(scope="session")
def hostile_name():
    return HOSTILE


@pytest.fixture(scope="session")
def server(image_root):
    with serve_in_process(image_root, job_nice=0) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with Client(server.address) as connected:
        yield connected


@pytest.fixture(scope="session")
def dataset(client):
    """1,400 digits to fit on, and the rest held out."""
    images, labels = load_digit_images()
    return client.upload_dataset((images[:1400], labels[:1400], images[1400:], labels[1400:]))


@pytest.fixture
def whyserve(server, capsys):
    """Runs a command against the server. Gives its exit status, standard output and standard error."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([*map(str, arguments), "--server", server.address])
        out, err = capsys.readouterr()
        status = exit_info.value.code
        return (1, out, err + status) if isinstance(status, str) else (status, out, err)

    return run_command
