"""Matches a name from a request or a data set to a model's classes."""

import functools
import re
import unicodedata
from collections.abc import Sequence

from whyserve_server.errors import InvalidInput

_MAX_LISTED_NAMES = 30  # An error message must fit in a gRPC trailer.
_MAX_NAME_LENGTH = 200  # Bounds the size of the normalization cache's keys.


def find_classes(name: str, classes: Sequence[str]) -> list[int]:
    """Return the indices of the classes that match `name`: exactly, else normalized, else by a synonym."""
    if name in classes:
        return [classes.index(name)]
    normalized = _normalize_name(name[:_MAX_NAME_LENGTH])
    if matches := [index for index, known in enumerate(classes) if _normalize_name(known) == normalized]:
        return matches
    # ImageNet's names list synonyms, and a repeated name has its index as a suffix.
    synonyms = (known.removesuffix(f" ({index})").split(",") for index, known in enumerate(classes))
    return [
        index
        for index, parts in enumerate(synonyms)
        if normalized in map(_normalize_name, [*parts, "".join(parts)])
    ]


def resolve_class_index(
    name: str, classes: Sequence[str], parameter: str = "target_label", reason: str = "BAD_CLASS"
) -> int:
    """Return the index of the one class that matches `name`, or raise `reason` for the field `parameter`."""
    if len(matches := find_classes(name, classes)) == 1:
        return matches[0]
    choices = format_names([classes[index] for index in matches] or classes)
    received = f"{name[:100]!r}{', which is ambiguous' * bool(matches)}"
    raise InvalidInput(reason, f"`{parameter}` must be one of: {choices}; got {received}.")


def format_names(names: Sequence[str]) -> str:
    """Join `names` for an error message, truncating a long list."""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + ", ..." * (len(names) > _MAX_LISTED_NAMES)


@functools.lru_cache(8192)  # ImageNet compares 1,000 directory names with 1,000 classes.
def _normalize_name(name: str) -> str:
    """Drop case and punctuation, since a directory cannot be named `T-shirt/top`."""
    if number := re.fullmatch(r"([-+]?[0-9]{1,9})(\.0*)?", name):  # The sign is not punctuation.
        return str(int(number[1]))
    letters = "".join(filter(str.isalnum, unicodedata.normalize("NFC", name).casefold()))
    return str(int(letters)) if letters.isdecimal() else letters or name
