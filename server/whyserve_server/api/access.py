"""Authentication and authorization of callers."""

import hashlib
import tomllib
from enum import StrEnum
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from whyserve_server.api.call import Call
from whyserve_server.errors import InvalidInput, PermissionDenied, Unauthenticated
from whyserve_server.runtime.settings import Settings


class Permission(StrEnum):
    PREDICT = "predict"
    EXPLAIN = "explain"
    UPLOAD = "upload"
    JOBS = "jobs"
    DOWNLOAD = "download"
    RECORDS = "records"


class Caller(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    token: str | None = Field(default=None, min_length=16, pattern=r"^[!-~]+$", repr=False)
    certificate: str | None = None
    rights: frozenset[Permission] = frozenset({Permission.EXPLAIN})


class _AccessFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    caller: list[Caller] = []

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if any((caller.token is None) == (caller.certificate is None) for caller in self.caller):
            raise ValueError("each caller needs either `token` or `certificate`")
        if len({(caller.token, caller.certificate) for caller in self.caller}) < len(self.caller):
            raise ValueError("two callers have the same credential")
        return self


ANYONE = Caller(name="anyone", rights=frozenset(Permission))
ANY_CERTIFICATE = Caller(name="any certificate")


def read_callers(path: Path) -> list[Caller]:
    """Parse the access file at `path`. Errors never quote a value, since it could be a token."""
    try:
        return _AccessFile.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig"))).caller
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InvalidInput("BAD_ACCESS_FILE", f"{path} is not valid UTF-8 TOML: {error}") from None
    except ValidationError as error:
        details = "; ".join(
            f"{'.'.join(map(str, detail['loc']))} {detail['msg']}" for detail in error.errors()
        )
        raise InvalidInput("BAD_ACCESS_FILE", f"{path}: {details.strip()}") from None


class AccessController:
    def __init__(self, settings: Settings) -> None:
        self._file = settings.access_file
        self._default_caller = ANY_CERTIFICATE if settings.tls_client_ca else ANYONE
        self._by_token: dict[bytes, Caller] = {}
        self._by_certificate: dict[bytes, Caller] = {}
        self.reload_callers()

    def reload_callers(self) -> None:
        if self._file:
            callers = read_callers(self._file)
            self._by_token = {_hash_token(caller.token): caller for caller in callers if caller.token}
            self._by_certificate = {
                caller.certificate.encode(): caller for caller in callers if caller.certificate
            }

    def check_permissions(self, call: Call, permissions: tuple[Permission, ...]) -> None:
        """Set `call.caller`. Raise `PermissionDenied` unless the caller has all of `permissions`."""
        caller = self._identify_caller(call) if self._file else self._default_caller
        call.caller, call.is_limited_to_model_root = caller.name, Permission.PREDICT not in caller.rights
        for permission in permissions:
            # EXPLAIN implies PREDICT, since every explanation includes its prediction.
            if permission not in caller.rights and not (
                permission is Permission.PREDICT and Permission.EXPLAIN in caller.rights
            ):
                raise PermissionDenied(
                    "MISSING_RIGHT",
                    f"`{caller.name}` lacks the permission `{permission}` (`rights` in the access file).",
                )

    def _identify_caller(self, call: Call) -> Caller:
        """Authenticate by bearer token if one is sent, and otherwise by client certificate."""
        if (authorization := call.get_header("authorization")) is not None:
            scheme, _, token = authorization.partition(" ")
            if scheme.lower() == "bearer" and (caller := self._by_token.get(_hash_token(token.strip()))):
                return caller
            raise Unauthenticated("WRONG_CREDENTIAL", "The bearer token is not known to this server.")
        for identity in call.get_certificate_names():
            if caller := self._by_certificate.get(identity):
                return caller
        raise Unauthenticated(
            "MISSING_CREDENTIAL", "This server requires a bearer token or a listed client certificate."
        )


def _hash_token(token: str) -> bytes:
    """Tokens are looked up by hash, which prevents timing attacks."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
