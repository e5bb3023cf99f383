"""Reads neutral word groups: words that should be interchangeable for a model."""

import json
import re
from itertools import chain, groupby
from pathlib import Path

from whyserve.text_files import TextFileError, read_lines

MAX_CHARS = 1_000_000  # Well above the server's limit.
_CELL = re.compile(r' *"([^"]*)"|([^,;\t|，、]+)')
_ALTERNATIVE = re.compile(r"<?[-=]+>|[/\\↔→⇄]|\b[:=]\b|\s(?:vs\.?|versus|[-–—=])\s", re.IGNORECASE)
_GROUP_NAME = re.compile(r'^[^:,;\t|"/]*:(\s|$)')
_LIST_MARKER = re.compile(r"^(?:[-*•]|\d+[.)])\s+")
_FORMAT_HINT = "Write each group on one line, with commas between its words."


def read_neutral_groups(path: Path) -> list[list[str]]:
    """Read one group per line (`he/she` or `he, she`), blocks of one word per line, or JSON."""
    with path.open("rb") as file:
        lines, size = [], 0
        for line in read_lines(file, path.name, MAX_CHARS):
            lines.append(line.strip())
            if (size := size + len(line)) > MAX_CHARS:
                raise TextFileError(f"{path.name} has over {MAX_CHARS:,} characters.")
    if "".join(lines).startswith(("[", "{")):
        return _parse_json_groups("\n".join(lines), path.name)
    rows = [
        (number, words)
        for number, line in enumerate(lines, 1)
        if not line.startswith("#")
        for words in _parse_line(line)
    ]
    # `he: she` is not the word `she` of a column.
    if all(len(cells) < 2 and not (cells and _GROUP_NAME.match(lines[number - 1])) for number, cells in rows):
        blocks = [list(block) for is_filled, block in groupby(rows, lambda row: bool(row[1])) if is_filled]
        rows = [(block[0][0], [cells[0] for _, cells in block]) for block in blocks]
        if rows and all(re.search(r"\w[ &+_-]+\w", word) for _, words in rows for word in words):
            raise TextFileError(
                f"{path.name}: each line could be one phrase or several words. {_FORMAT_HINT}"
            )
    for number, words in rows:
        if len(words) == 1:
            raise TextFileError(
                f"{path.name}, line {number}: {words[0][:40]!r} has no other word to be swapped with. "
                f"{_FORMAT_HINT} Start a title or a comment with #."
            )
    if not (groups := [words for _, words in rows if words]):
        raise TextFileError(f"{path.name} holds no words. {_FORMAT_HINT}")
    return groups


def _parse_line(line: str) -> list[list[str]]:
    """The line's groups, without its list marker and its name. A quoted word is never split."""
    cells = _CELL.findall(_GROUP_NAME.sub("", _LIST_MARKER.sub("", line)))
    return _group_cells(
        [words for quoted, plain in cells for words in ([[quoted]] if quoted else _split_cell(plain))]
    )


def _split_cell(cell: str) -> list[list[str]]:
    """One list of alternatives for `Mary Ann / Omar`, and two for `he/she man/woman`."""
    tokens = cell.split()
    parts = tokens if all("/" in token.strip("/") for token in tokens) else [cell]
    return [_ALTERNATIVE.split(part) for part in parts]


def _group_cells(cells: list[list[str]]) -> list[list[str]]:
    """`he/she, man/woman` is two groups. `he/she, they` and `he, she` are one."""
    cells = [words for cell in cells if (words := [" ".join(word.split()) for word in cell if word.strip()])]
    return cells if cells and all(len(cell) > 1 for cell in cells) else [list(chain.from_iterable(cells))]


def _parse_json_groups(text: str, name: str) -> list[list[str]]:
    try:
        document = json.loads(text)
    except ValueError, RecursionError:
        raise TextFileError(f"{name} starts with a bracket, but is not valid JSON.") from None
    groups = list(document.values()) if isinstance(document, dict) else document
    groups = [groups] if all(isinstance(word, str) for word in groups) else groups
    if not all(isinstance(group, list) and all(isinstance(word, str) for word in group) for group in groups):
        raise TextFileError(f'{name}: expected lists of words, such as [["he", "she"], ["Ann", "Omar"]].')
    return [words for group in groups for words in _split_json_group(group)]


def _split_json_group(group: list[str]) -> list[list[str]]:
    """`["he/she", "man/woman"]` is two groups, but `["AC/DC", "Queen"]` is one."""
    cells = [cell for word in group for cell in _split_cell(word)]
    return _group_cells(cells) if all(len(cell) > 1 for cell in cells) else [group]
