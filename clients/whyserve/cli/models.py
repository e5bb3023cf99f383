"""`whyserve models`."""

from whyserve import terminal
from whyserve.cli.options import Json, with_client
from whyserve.client import Client
from whyserve.v1 import model_pb2

_KINDS = {model_pb2.MODEL_KIND_TEXT: "text", model_pb2.MODEL_KIND_IMAGE: "image"}
_MAX_LISTED_CLASSES = 6


@with_client
def models(client: Client, as_json: Json = False) -> None:
    """List the models with their methods or layers, and why any cannot be used."""
    infos = client.list_models()
    if as_json:
        terminal.print_json(model_pb2.ListModelsResponse(models=infos))
        return
    if not infos:
        terminal.print_line("There are no models. A model root holds NAME/VERSION/saved_model.pb.")
        return
    headers = ["Model", "Versions", "Kind", "Classes", "Methods or layers"]
    terminal.create_console().print(terminal.build_table(headers, map(_format_model_row, infos)))
    for info in infos:
        if info.problem:
            problem = terminal.sanitize_text(f"\n{info.model.name}: {info.problem}", keep_lines=True)
            # It may hold a command or TOML lines, which inserted line breaks would corrupt.
            terminal.create_console().print(problem, style="red", soft_wrap=True)
        if info.note:
            terminal.print_line(f"{info.model.name}: {info.note}", "dim")


def _format_model_row(info: model_pb2.ModelInfo) -> list[str]:
    classes = ", ".join(info.classes[:_MAX_LISTED_CLASSES])
    if len(info.classes) > _MAX_LISTED_CLASSES:
        classes += f", ... ({len(info.classes)})"
    layers = [f"{layer.name} ({layer.units} {layer.activation})" for layer in info.layers]
    return [
        info.model.name,
        ", ".join(map(str, info.versions)),
        _KINDS.get(info.kind, "unusable"),
        classes,
        ", ".join([*info.methods, *layers]),
    ]
