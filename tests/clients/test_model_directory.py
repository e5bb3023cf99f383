import hashlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from whyserve.model_directory import PRUNING_RECORD, add_version, check_model_directory, check_same_model


def test_concurrent_writers_get_distinct_versions(tmp_path):
    def add_numbered_version(number):
        return add_version(tmp_path, lambda directory: (directory / "saved_model.pb").write_text(str(number)))

    with ThreadPoolExecutor(8) as pool:
        directories = list(pool.map(add_numbered_version, range(16)))
    assert sorted(int(path.name) for path in tmp_path.iterdir()) == list(range(1, 17))
    assert [int((directory / "saved_model.pb").read_text()) for directory in directories] == list(range(16))


def test_a_failed_write_leaves_nothing(tmp_path):
    def write_partially(directory):
        (directory / "saved_model.pb").write_text("half")
        assert not (tmp_path / "1").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        add_version(tmp_path, write_partially)
    assert list(tmp_path.iterdir()) == []


def test_version_or_file_is_not_a_model_directory(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(ValueError, match="is a version"):
        check_model_directory(tmp_path)
    with pytest.raises(ValueError, match="not a writable directory"):
        check_model_directory(tmp_path / "saved_model.pb" / "model")


@pytest.fixture
def root(tmp_path):
    for version in "digits/1", "digits/2", "reviews/1", "small/9", "small/10", "2024/1":
        (tmp_path / version / "assets.extra").mkdir(parents=True)
        (tmp_path / version / "saved_model.pb").write_text(version)
    (tmp_path / "small/10" / PRUNING_RECORD).write_text(json.dumps({"source": {"name": "digits"}}))
    (tmp_path / "link").symlink_to(tmp_path / "digits/1")
    return tmp_path


@pytest.mark.parametrize(
    ("out", "cause"),
    [
        (".", "is a model root"),
        ("digits/..", "is a model root"),
        ("digits/1", "is a version"),
        ("digits/3", "named like one"),
        ("new/1", "named like one"),
        ("link", "is a version"),
        ("digits/1/assets.extra/new", "inside the version"),
    ],
)
def test_only_a_model_directory_accepts_a_version(root, out, cause):
    with pytest.raises(ValueError, match=cause):
        check_model_directory(root / out)


@pytest.mark.parametrize(
    ("out", "name"), [("digits", "digits"), ("small", "digits"), ("new/deep", "digits"), ("2024", "2024")]
)
def test_pruned_model_may_join_its_source_or_earlier_copies(root, out, name):
    check_model_directory(root / out)
    check_same_model(root / out, name, hashlib.sha256(f"{name}/1".encode()).hexdigest())


def test_pruned_model_never_replaces_another_model(root):
    for out, name, graph in [
        ("reviews", "digits", None),
        ("small", "reviews", None),
        ("digits", "digits", "0"),
    ]:
        with pytest.raises(ValueError, match="another model"):
            check_same_model(root / out, name, graph)
