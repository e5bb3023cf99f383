"""The models and versions that the model root contained at the latest scan."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from whyserve_server.errors import NotFound, Unavailable, UnusableModel
from whyserve_server.serving.model_config import VersionPolicy
from whyserve_server.serving.root import FileSnapshot
from whyserve_server.serving.sources import ModelSource


@contextmanager
def record_read_errors(name: str, read_errors: dict[str, str]) -> Iterator[None]:
    """Store any error in `read_errors[name]`, so that one unreadable model does not affect the others."""
    try:
        yield
    except Exception as error:  # Each object store has its own exceptions.
        cause = getattr(error, "strerror", None) or type(error).__name__
        read_errors[name] = f"The files of `{name}` cannot be read: {cause}."


class ModelCatalog:
    """`directories[name][version]` is a version's directory name. The other maps are keyed by model name."""

    def __init__(self, root: ModelSource) -> None:
        self.root = root
        self.directories: dict[str, dict[int, str]] = {}
        self.read_errors: dict[str, str] = {}
        self.policies: dict[str, VersionPolicy] = {}
        self.import_errors: dict[str, str] = {}
        """For each model that has no version, but files that `whyserve import` converts."""

    def scan_root(self, read_errors: dict[str, str]) -> None:
        """List the root again. An unreadable model keeps its versions, and is added to `read_errors`."""
        directories = {name: self.directories.get(name, {}) for name in self.root.list_names()}
        advice_by_name = self.root.list_importable_files()
        for name in directories:
            with record_read_errors(name, read_errors):
                directories[name] = self.root.list_versions(name)
                if not directories[name] and (advice := self.root.find_import_advice(name)):
                    advice_by_name[name] = advice
        self.import_errors = {
            name: f"`{name}` cannot be used. {advice}"
            for name, advice in advice_by_name.items()
            if not directories.get(name)
        }
        directories = {
            name: directories.get(name, {}) for name in sorted({*directories, *self.import_errors})
        }
        policies = self.root.get_policies()
        self.policies |= policies  # A concurrent call must never find a configured model without its policy.
        self.directories = directories
        self.policies = policies

    def require_model(self, name: str) -> dict[int, str]:
        """Return the version directories of `name`, or raise `NotFound`."""
        if (versions := self.directories.get(name)) is None:
            known = ", ".join(self.directories) or "none"
            raise NotFound("UNKNOWN_MODEL", f"There is no model `{name[:100]}`. Known models: {known}.")
        return versions

    def require_no_import_error(self, name: str) -> None:
        if message := self.import_errors.get(name):
            raise UnusableModel("NEEDS_IMPORT", message)

    def require_version(self, name: str, version: int) -> FileSnapshot:
        """Return the current snapshot of `version`, or raise `NotFound` or `Unavailable`."""
        versions, read_errors = self.require_model(name), dict[str, str]()
        with record_read_errors(name, read_errors):
            if version not in versions:  # TF-Serving or its publisher may know it before the next poll.
                versions = self.directories[name] = self.root.list_versions(name)
            snapshot = self.get_snapshot(name, version)
        if read_errors:
            raise Unavailable("UNREADABLE_FILES", read_errors[name])
        if version not in versions:
            # `NotFound`, since TF-Serving may have that version.
            known = ", ".join(map(str, versions)) or "none"
            cause = self.import_errors.get(name) or f"Its versions: {known}."
            raise NotFound("UNKNOWN_VERSION", f"`{name}` has no version {version}. {cause}")
        return snapshot

    def get_snapshot(self, name: str, version: int) -> FileSnapshot:
        with suppress(FileNotFoundError, KeyError):  # Removed since the scan.
            return self.root.get_snapshot(name, self.directories[name][version])
        return {}
