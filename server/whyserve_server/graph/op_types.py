"""The op types that each signature runs, read from the protos."""

import functools
import re
from collections.abc import Iterable
from typing import Any

_SIDE_EFFECT_OP = re.compile(
    r"^(Assign|Resource(Scatter|Apply|SparseApply|StridedSliceAssign|CountUpTo)|Apply|SparseApply|CountUpTo"
    r"|Scatter(Nd)?(Add|Sub|Mul|Div|Min|Max|Update)|StridedSliceAssign|LookupTable(Insert|Remove|Import)"
    r"|Queue|IteratorGetNext|WriteFile|Save)"
)


def has_side_effects(op_types: Iterable[str]) -> bool:
    return any(map(_SIDE_EFFECT_OP.match, op_types))


def collect_signature_op_types(meta_graph: Any) -> dict[str, frozenset[str]]:
    """Return, by signature name, the types of its outputs' ancestors and of the functions that they call."""
    nodes = {node.name: node for node in meta_graph.graph_def.node}
    functions = {function.signature.name: function for function in meta_graph.graph_def.library.function}

    @functools.cache
    def list_function_names(name: str) -> set[str]:
        return _list_op_and_function_names(functions[name].node_def)

    op_types = {}
    for signature, definition in meta_graph.signature_def.items():
        ancestors, pending = {}, [info.name for info in definition.outputs.values()]
        while pending:
            name = pending.pop().lstrip("^").partition(":")[0]
            if name in nodes and name not in ancestors:
                ancestors[name] = nodes[name]
                pending += nodes[name].input
        names, pending = set[str](), list(_list_op_and_function_names(ancestors.values()))
        while pending:
            if (name := pending.pop()) not in names:
                names.add(name)
                pending += list_function_names(name) if name in functions else ()
        op_types[signature] = frozenset(names - functions.keys())
    return op_types


def list_called_functions(node: Any) -> set[str]:
    """Return the function names in the attributes of the NodeDef `node`."""
    references = (item for value in node.attr.values() for item in (value.func, *value.list.func))
    return {reference.name for reference in references} - {""}


def _list_op_and_function_names(nodes: Iterable[Any]) -> set[str]:
    return {name for node in nodes for name in (node.op, *list_called_functions(node))}
