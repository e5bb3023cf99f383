"""Reading the functions inside a graph."""

import tensorflow as tf

from whyserve_server.graph.inlined import collect_op_types


def build_loop(step):
    """As read from a file. One script gives its functions the same names each time that it runs."""
    with tf.Graph().as_default() as built:
        tf.while_loop(lambda x: x < 9, lambda x: [step(x)], [tf.compat.v1.placeholder(tf.float32, ())])
    definition = built.as_graph_def()
    (loop,) = (node for node in definition.node if node.op.endswith("While"))
    for role in ("cond", "body"):
        (function,) = (
            f for f in definition.library.function if f.signature.name == loop.attr[role].func.name
        )
        function.signature.name = loop.attr[role].func.name = f"shared_{role}"
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(definition)
    return graph


def test_two_models_may_have_different_functions_of_one_name():
    first, second = build_loop(tf.exp), build_loop(tf.square)
    assert collect_op_types(first.get_operations()) & {"Exp", "Square"} == {"Exp"}
    assert collect_op_types(second.get_operations()) & {"Exp", "Square"} == {"Square"}
