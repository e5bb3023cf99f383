"""The source, docs/errors.md and the tests name the same error reasons."""

import ast
import functools
import re

import whyserve.errors
from tests.support.servers import PROJECT
from whyserve_server import errors

CODES = {name: cls.code.name for name, cls in vars(whyserve.errors).items() if hasattr(cls, "code")} | {
    name: cls.code for name, cls in vars(errors).items() if hasattr(cls, "code")
}


@functools.cache
def list_nodes(directory):
    paths = (PROJECT / directory).rglob("*.py")
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def get_name(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def find_reasons():
    """Return (reason, code) for each call that has an error class and an upper-case string constant."""
    # The explainers know no status codes. The server re-raises their errors as `InvalidInput`.
    codes = CODES | {
        node.name: errors.InvalidInput.code
        for node in list_nodes("explainers")
        if isinstance(node, ast.ClassDef) and any(get_name(base).endswith("Error") for base in node.bases)
    }
    return {
        (argument.value, codes[name])
        for directory in ("server", "clients", "explainers")
        for call in list_nodes(directory)
        if isinstance(call, ast.Call)
        for name in map(get_name, (call.func, *call.args))
        if name in codes
        for argument in call.args
        if isinstance(argument, ast.Constant) and re.fullmatch("[A-Z_]+", str(argument.value))
    }


def test_the_docs_list_every_reason_once_for_each_code():
    listed = re.findall(r"^\| `(\w+)` \| (\w+) \|", (PROJECT / "docs/errors.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(find_reasons())


def test_every_reason_is_expected_by_some_test():
    expected = {node.value for node in list_nodes("tests") if isinstance(node, ast.Constant)}
    assert {reason for reason, _ in find_reasons()} - expected == set()
