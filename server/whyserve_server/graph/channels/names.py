"""Derives readable layer names from op name scopes."""

import re
from collections.abc import Sequence

import tensorflow as tf

# Name scopes that TensorFlow and Keras add around or inside a layer's scope.
_NOT_A_LAYER = re.compile(
    r"(flat|\w*PartitionedCall|Tensordot|Conv1D|convolution|einsum|embedding_lookup)(_\d+)?"
)


def derive_layer_names(ops: Sequence[tf.Operation]) -> dict[tf.Operation, str]:
    """Name each op by the shortest unique suffix of its name scopes."""
    paths = {op: [part for part in op.name.split("/")[:-1] if not _NOT_A_LAYER.fullmatch(part)] for op in ops}
    names = {}
    for op, path in paths.items():
        others = [other for owner, other in paths.items() if owner is not op]
        unique = (n for n in range(1, len(path) + 1) if all(other[-n:] != path[-n:] for other in others))
        depth = next(unique, 0)
        names[op] = "/".join(path[-depth:] if depth else [*path[-1:], op.name.rpartition("/")[2]])
    return names
