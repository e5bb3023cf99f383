"""TF-Serving's and KServe's flags and variables, resolved to settings without starting a server."""

import os
import re
import shlex

import pytest

from tests.support.servers import PROJECT
from whyserve.cli import main
from whyserve_server.api.exposure import check_exposure
from whyserve_server.commands.compatibility_flags import FLAGS, FixedFlag
from whyserve_server.errors import InvalidInput
from whyserve_server.processes import supervisor

IMAGE = dict(
    pair.split("=")
    for line in re.findall(r"^ENV (.*)", (PROJECT / "Dockerfile").read_text(), re.MULTILINE)
    for pair in line.split()
    if pair.startswith(("WHYSERVE_", "MODEL_"))
)
KSERVE = "--model_name reviews --predictor_host reviews-predictor.default --http_port 8080"


@pytest.fixture
def launch(monkeypatch, capsys):
    """Run the command line. Return the settings that it would serve with, or its error message."""

    def run_command_line(arguments, variables=None):
        received = []
        monkeypatch.setattr(os, "environ", dict(variables or {}))
        monkeypatch.setattr(supervisor, "run_server", lambda settings: received.append(settings) or 0)
        monkeypatch.setattr("whyserve_server.commands.serve.configure_logging", lambda level: None)
        with pytest.raises(SystemExit) as exit_info:
            main(shlex.split(arguments))
        assert exit_info.value.code == (0 if received else 2)
        return received[0] if received else capsys.readouterr().err

    return run_command_line


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        (
            "serve --model_name=m --port=9000 --rest_api_port=8080 --model_base_path=/mnt/models "
            "--rest_api_timeout_in_ms=60000 --enable_batching=false --enable_model_warmup",
            {},
            {"model_name": "m", "port": 9000, "http_port": 8080, "http_timeout_seconds": 60},
        ),
        (
            "serve --model_base_path=/m --model_config_file=",
            {"WHYSERVE_MODELS": "/root"},
            {"models": "", "model_name": "default", "port": 8500, "http_port": None, "host": "127.0.0.1"},
        ),
        (
            "--model_config_file=/c --model_config_file_poll_wait_seconds=9 "
            "--file_system_poll_wait_seconds=5 --allow_version_labels_for_unavailable_models",
            IMAGE,
            {
                "models": "",
                "model_config_file": "/c",
                "model_config_file_poll_wait_seconds": 9,
                "poll_seconds": 5,
                "allow_version_labels_for_unavailable_models": True,
                "http_port": 8501,
                "allow_unauthenticated": False,
            },
        ),
        ("serve", IMAGE, {"models": "/models", "model_base_path": None, "port": 8600, "http_port": None}),
        (
            "serve",
            IMAGE | {"MODEL_NAME": "m"},
            {
                "models": "",
                "model_name": "m",
                "model_base_path": "/models/m",
                "port": 8500,
                "http_port": 8501,
            },
        ),
        ("serve", IMAGE | {"MODEL_BASE_PATH": "s3://b/"}, {"model_base_path": "s3://b/model"}),
        ("--rest_api_port=0", {"MODEL_NAME": "m", "WHYSERVE_PORT": "7"}, {"http_port": None, "port": 7}),
        ("serve", {"MODEL_NAME": "m", "WHYSERVE_MODELS": "/r"}, {"models": "/r", "model_base_path": None}),
        ("serve", IMAGE | {"WHYSERVE_MODEL_CONFIG_FILE": "/c"}, {"models": "", "model_config_file": "/c"}),
        ("--model_config_file=/c --tf-serving localhost:8500", IMAGE, {"port": 8600, "http_port": None}),
        ("serve --models /r --workers 4", {}, {"workers": 4, "port": 8600, "kserve_routes": False}),
        (
            f"{KSERVE} --workers 100",
            IMAGE,
            {
                "models": "",
                "model_base_path": "/mnt/models",
                "model_name": "reviews",
                "tf_serving": "http://reviews-predictor.default",
                "http_port": 8080,
                "workers": 1,
                "kserve_routes": True,
            },
        ),
        (f"{KSERVE} --workers 0", {"WHYSERVE_WORKERS": "2"}, {"workers": 2, "max_open_calls": 256}),
        (f"{KSERVE} --workers 1000", {}, {"workers": 1, "max_open_calls": 1000}),
        ("--predictor_host p:1 --predictor_use_ssl True --protocol v1", {}, {"tf_serving": "https://p:1"}),
        (f"--http_port 1 {KSERVE}", {"WHYSERVE_TF_SERVING": "p:2"}, {"http_port": 8080, "tf_serving": "p:2"}),
    ],
)
def test_flags_and_variables_resolve_to_settings(launch, arguments, variables, expected):
    assert launch(arguments, variables).model_dump(include=set(expected)) == expected


@pytest.mark.parametrize("arguments", ["--model_base_path=/m", KSERVE])
def test_the_image_is_not_exposed_without_an_opt_in(launch, arguments):
    with pytest.raises(InvalidInput, match="WHYSERVE_ALLOW_UNAUTHENTICATED=true"):
        check_exposure(launch(arguments, IMAGE))
    check_exposure(launch(arguments, IMAGE | {"WHYSERVE_ALLOW_UNAUTHENTICATED": "true"}))


def test_thread_counts_reach_tensorflow(launch):
    launch("--model_base_path=/m --tensorflow_session_parallelism=3 --tensorflow_inter_op_parallelism=2")
    assert os.environ == {"TF_NUM_INTRAOP_THREADS": "3", "TF_NUM_INTEROP_THREADS": "2"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--enable_batching", "--enable_batching: not supported"),
        ("--enable_batching=maybe", "expected true or false"),
        ("--enable_model_warmup=false", "--enable_model_warmup=false: not supported"),
        ("--model-name=m", "No such option: --model-name. Did you mean --model_name?"),
        ("--tf_serving=a:1", "Did you mean --tf-serving?"),
        ("--model_name", "--model_name: expected a value"),
        ("--rest_api_port=-1", "--rest_api_port=-1: expected a non-negative integer"),
        ("--file_system_poll_wait_seconds=0", "polling cannot be disabled"),
        ("--rest_api_port=1 --http_port=2", "another flag sets `http_port` to 1"),
        ("--rest_api_port=1 --http-port 2", "Two flags set `http_port`"),
        ("--models /r --model_name=m", "--model_name requires --model_base_path"),
        ("--predictor_host http://p", "must be HOST or HOST:PORT"),
        ("--predictor_use_ssl true", "requires --predictor_host"),
        ("serve /models", "Unexpected argument '/models'"),
    ],
)
def test_invalid_flags_are_rejected_by_name(launch, arguments, message):
    assert message in launch(arguments)


def test_one_error_names_every_unsupported_flag(launch):
    arguments = [
        f"--{name}={not flag.accepted if isinstance(flag.accepted, bool) else 7}"
        for name, flag in FLAGS.items()
        if isinstance(flag, FixedFlag)
    ]
    error = launch(shlex.join(arguments))
    assert [argument for argument in arguments if f"{argument}: not supported" not in error] == []


def test_every_flag_is_documented():
    page = (PROJECT / "docs/flags.md").read_text()
    assert [name for name in FLAGS if not re.search(rf"`--{name}[`=]", page)] == []
