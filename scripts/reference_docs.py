"""Writes docs/api.md from the proto files and docs/settings.md from the settings. `--check` only compares."""

import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet

from whyserve_server.runtime.settings import MIB, Settings

PROJECT = Path(__file__).parents[1]
PACKAGE = ".whyserve.v1."
NOTICE = "Written by `make reference` from {}. Change that and not this page.\n"


def format_table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |\n" for line in lines)


def format_type_link(name: str) -> str:
    short = name.removeprefix(PACKAGE)
    return f"[{short}](#{short.lower().replace('.', '')})" if name.startswith(PACKAGE) else name.lstrip(".")


class ProtoPage:
    """One file's part of the page. A comment is found by the path of field numbers to its element."""

    def __init__(self, file: FileDescriptorProto) -> None:
        self.file = file
        self.comments = {
            tuple(location.path): " ".join(location.leading_comments.split())
            for location in file.source_code_info.location
        }

    def iter_members(
        self, parent: Any, field: str, path: tuple[int, ...]
    ) -> Iterator[tuple[Any, tuple[int, ...]]]:
        number = parent.DESCRIPTOR.fields_by_name[field].number
        return ((member, (*path, number, index)) for index, member in enumerate(getattr(parent, field)))

    def render_services(self) -> Iterator[str]:
        for service, path in self.iter_members(self.file, "service", ()):
            yield f"## {self.file.package}.{service.name}\n\n{self.comments[path]}\n"
            rows = (
                [
                    f"`{method.name}`",
                    "stream of " * method.client_streaming + format_type_link(method.input_type),
                    "stream of " * method.server_streaming + format_type_link(method.output_type),
                    self.comments[member_path],
                ]
                for method, member_path in self.iter_members(service, "method", path)
            )
            yield format_table(["RPC", "Request", "Response", "What it does"], rows)

    def render_types(self, parent: Any, path: tuple[int, ...] = (), prefix: str = "") -> Iterator[str]:
        for message, member_path in self.iter_members(
            parent, "nested_type" if path else "message_type", path
        ):
            yield f"### {prefix}{message.name}\n\n{self.comments.get(member_path, '')}\n"
            if message.field:
                yield format_table(["Field", "Type", "Meaning"], self.render_fields(message, member_path))
            yield from self.render_types(message, member_path, f"{prefix}{message.name}.")
        for enum, member_path in self.iter_members(parent, "enum_type", path):
            yield f"### {prefix}{enum.name}\n\n{self.comments[member_path]}\n"
            values = self.iter_members(enum, "value", member_path)
            yield format_table(
                ["Value", "Meaning"],
                ([f"`{value.name}`", self.comments[element_path]] for value, element_path in values),
            )

    def render_fields(self, message: Any, path: tuple[int, ...]) -> Iterator[list[str]]:
        oneofs = list(self.iter_members(message, "oneof_decl", path))
        for field, member_path in self.iter_members(message, "field", path):
            kind = format_type_link(field.type_name or FieldDescriptorProto.Type.Name(field.type)[5:].lower())
            meaning = self.comments.get(member_path, "")
            if field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            elif field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                oneof, element_path = oneofs[field.oneof_index]
                meaning += f" One of `{oneof.name}`. {self.comments[element_path]}"
            yield [f"`{field.name}`", kind, meaning.strip()]


def render_api_page() -> str:
    buf = [Path(sys.executable).with_name("buf"), "build", "proto", "--exclude-imports", "--output", "-"]
    built = subprocess.run(buf, cwd=PROJECT, check=True, stdout=subprocess.PIPE).stdout
    pages = [ProtoPage(file) for file in FileDescriptorSet.FromString(built).file]
    parts = ["# API reference\n", NOTICE.format("the files in `proto/`")]
    parts += [part for page in pages for part in page.render_services()]
    for page in pages:
        if types := list(page.render_types(page.file)):
            parts += [f"## {Path(page.file.name).name}\n", *types]
    return "\n".join(parts)


def render_settings_page() -> str:
    def format_row(name: str, field: Any) -> list[str]:
        default = "Required" if field.is_required() else "" if field.default is None else f"`{field.default}`"
        if name.endswith("_bytes"):
            default = f"{field.default // MIB:,} MiB"
        return [f"`WHYSERVE_{name.upper()}`", default, " ".join(field.description.split())]

    rows = (format_row(name, field) for name, field in Settings.model_fields.items())
    introduction = (
        "The common ones are also flags of `whyserve serve`, which take precedence: `--port` for "
        "`WHYSERVE_PORT`, and so on. Sizes are given in bytes.\n"
    )
    notice = NOTICE.format("`server/whyserve_server/runtime/settings.py`")
    return "\n".join(
        ["# Server settings\n", notice, introduction, format_table(["Variable", "Default", "Meaning"], rows)]
    )


if __name__ == "__main__":
    for path, text in {
        PROJECT / "docs/api.md": render_api_page(),
        PROJECT / "docs/settings.md": render_settings_page(),
    }.items():
        if "--check" not in sys.argv:
            path.write_text(text, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != text:
            sys.exit(f"docs/{path.name} is out of date. Run `make reference`.")
