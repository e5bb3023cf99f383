"""Exports an edited graph as a SavedModel with the original's signatures."""

from pathlib import Path
from typing import Any

import tensorflow as tf

from whyserve_server.graph.edits.nodes import (
    GraphEdit,
    build_identity,
    create_disjoint_graph,
    create_variables,
    extract_subgraph,
    find_called_functions,
    get_nodes,
)
from whyserve_server.graph.inlined import VARIABLES, read_weight
from whyserve_server.graph.servable import Servable
from whyserve_server.graph.tf_internals import AssetFileDef, SavedModelProto, parse_saved_model

v1 = tf.compat.v1

# Initializers that a loader runs before serving, such as filling a lookup table from an asset.
_INIT_SIGNATURE = "__saved_model_init_op"
_INIT_COLLECTIONS = ("saved_model_main_op", "legacy_init_op", "table_initializer")
_ASSET_COLLECTION = "saved_model_assets"


def write_saved_model(servable: Servable, edit: GraphEdit, output_directory: Path) -> None:
    """Write saved_model.pb and variables/ to `output_directory`. Signatures and tensor names are kept."""
    metas = parse_saved_model(str(servable.directory)).meta_graphs
    original = next(meta for meta in metas if set(meta.meta_info_def.tags) == {"serve"})
    nodes = extract_subgraph(get_nodes(servable.graph), _list_other_roots(servable, original)) | edit.nodes
    unchanged = [node for node in nodes.values() if node.op in VARIABLES and node.name not in edit.weights]
    reads = {node.name: read_weight(servable.graph.get_operation_by_name(node.name)) for node in unchanged}
    weights = {**servable.run(reads), **edit.weights}
    with create_disjoint_graph(nodes).as_default() as graph, v1.Session() as session:
        renamed = {f"weights/{name.removeprefix('weights/')}": value for name, value in weights.items()}
        for name, variable in zip(weights, create_variables(session, renamed), strict=True):
            source = variable.handle if nodes[name].op == "VarHandleOp" else variable.read_value()
            nodes[name] = build_identity(name, source.name, source.dtype)
        for table in [node for node in nodes.values() if node.op == "MutableHashTableV2"]:
            nodes[table.name] = build_identity(
                table.name, _copy_table(servable, session, table).name, tf.resource
            )
        saver = v1.train.Saver(allow_empty=True)  # A frozen graph has none, and gets no checkpoint.
        (output_directory / "variables").mkdir(parents=True)
        saver.save(
            session, str(output_directory / "variables/variables"), write_meta_graph=False, write_state=False
        )

        graph_def = graph.as_graph_def()
        graph_def.node.extend(nodes.values())
        graph_def.library.function.extend(find_called_functions(original.graph_def.library, nodes.values()))
        # Without the attributes that are at their defaults, an older TF-Serving can load it too.
        meta = v1.train.export_meta_graph(
            graph_def=graph_def, saver_def=saver.as_saver_def(), clear_devices=True, strip_default_attrs=True
        )
    meta.meta_info_def.tags.extend(original.meta_info_def.tags)
    meta.signature_def.MergeFrom(original.signature_def)
    meta.asset_file_def.extend(original.asset_file_def)
    for key in {*_INIT_COLLECTIONS, _ASSET_COLLECTION} & set(original.collection_def):
        meta.collection_def[key].CopyFrom(original.collection_def[key])
    if meta.asset_file_def and _INIT_SIGNATURE in meta.signature_def:
        # tf.saved_model.load treats every signature of a TF1 graph as callable, and fails on this one's unfed
        # asset paths. Every loader also reads the collection.
        (init,) = meta.signature_def[_INIT_SIGNATURE].outputs.values()
        meta.collection_def[_INIT_COLLECTIONS[0]].node_list.value[:] = [init.name]
        del meta.signature_def[_INIT_SIGNATURE]
    proto = SavedModelProto(saved_model_schema_version=1, meta_graphs=[meta])
    (output_directory / "saved_model.pb").write_bytes(proto.SerializeToString(deterministic=True))


def _copy_table(servable: Servable, session: Any, node: Any) -> tf.Tensor:
    """Copy a mutable table whose entries are in the checkpoint, like an old TextVectorization vocabulary."""
    dtypes = [tf.as_dtype(node.attr[key].type) for key in ("key_dtype", "value_dtype")]
    with servable.graph.as_default():
        handle = servable.graph.get_operation_by_name(node.name).outputs[0]
        entries = servable.run(
            list(tf.raw_ops.LookupTableExportV2(table_handle=handle, Tkeys=dtypes[0], Tvalues=dtypes[1]))
        )
    table = tf.lookup.experimental.MutableHashTable(*dtypes, tf.zeros([], dtypes[1]), name="table")
    placeholders = [v1.placeholder_with_default(tf.zeros([0], dtype), [None]) for dtype in dtypes]
    session.run(table.insert(*placeholders), dict(zip(placeholders, entries, strict=True)))
    return table.resource_handle


def _list_other_roots(servable: Servable, meta: Any) -> list[str]:
    """Return the inputs, initializers and asset tensors that loaders and callers refer to by name."""
    assets = list(meta.asset_file_def)
    if _ASSET_COLLECTION in meta.collection_def:
        packed = meta.collection_def[_ASSET_COLLECTION].any_list.value
        assets += [AssetFileDef.FromString(asset.value) for asset in packed]
    collections = [meta.collection_def[key] for key in _INIT_COLLECTIONS if key in meta.collection_def]
    init = meta.signature_def[_INIT_SIGNATURE].outputs if _INIT_SIGNATURE in meta.signature_def else {}
    return [
        *(info.name for signature in servable.signatures.values() for info in signature.inputs.values()),
        *(info.name for info in init.values()),
        *(name for collection in collections for name in collection.node_list.value),
        *(asset.tensor_info.name for asset in assets),
    ]
