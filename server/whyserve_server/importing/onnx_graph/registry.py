"""The table of conversion rules.

A rule is a function. A node's inputs are its positional arguments, and the node's attributes its keyword
arguments, so an attribute that the rule does not declare is refused. A `Literal` annotation lists the
supported values. An input that older opsets had as an attribute has that attribute's name. A rule that
declares `opset` or `output_count` receives them. It returns one value, or a tuple of values.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

type Rule = Callable[..., Any]

RULES: dict[str, Rule] = {}


def register_rule[R: Rule](*op_types: str) -> Callable[[R], R]:
    def add_rule(rule: R) -> R:
        RULES.update(dict.fromkeys(op_types, rule))
        return rule

    return add_rule


@functools.cache
def get_parameters(rule: Rule) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(rule).parameters


def find_unsupported_attributes(rule: Rule, attributes: Mapping[str, Any]) -> Iterator[str]:
    for name, value in attributes.items():
        if (parameter := get_parameters(rule).get(name)) is None:
            yield f"attribute `{name}`"
        elif get_origin(parameter.annotation) is Literal and value not in get_args(parameter.annotation):
            yield f"{name}={value!r} (supported: {', '.join(map(repr, get_args(parameter.annotation)))})"
