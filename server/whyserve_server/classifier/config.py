"""`whyserve.toml`: the model settings that cannot be read from the graph."""

import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from whyserve_server.errors import UnusableModel

FILE_NAME = "whyserve.toml"
TRANSFORMERS_FILE_NAMES = (
    "config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "added_tokens.json",
    "preprocessor_config.json",
)

Role = Literal["text", "pair", "ids", "mask", "padding", "segments", "positions", "pair_ids", "pair_mask"]
"""The contents of an input. `text` and `pair` are strings. `padding` is the inverted mask."""

_CASE_INSENSITIVE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class TextConfig(_Section):
    tokenizer: str | None = None
    vocabulary: str | None = None
    split: Annotated[Literal["whitespace", "character"], _CASE_INSENSITIVE] | None = None
    unknown: str | None = None
    lowercase: bool | None = None
    padding: Annotated[Literal["pre", "post"], _CASE_INSENSITIVE] | None = None
    truncating: Annotated[Literal["pre", "post"], _CASE_INSENSITIVE] | None = None
    pad_token: str | None = None
    length: Annotated[int, Field(gt=0)] | None = None
    example_feature: str | None = None


ResizeMethod = Literal[
    "bilinear", "nearest", "bicubic", "area", "lanczos", "lanczos3", "lanczos5", "gaussian", "mitchellcubic"
]


class ImageConfig(_Section):
    pixels: tuple[float, float] | None = None
    mean: list[float] | None = None
    std: list[Annotated[float, Field(gt=0)]] | None = None
    channels: Annotated[Literal["rgb", "bgr"], _CASE_INSENSITIVE] = "rgb"
    size: tuple[PositiveInt, PositiveInt] | None = None
    resize: Annotated[ResizeMethod, _CASE_INSENSITIVE] = "bilinear"
    antialias: bool = False
    center_crop: Annotated[float, Field(ge=0, le=1)] = 0
    exif_turn: bool = False
    # If unset, these act as "drop" and 16, but a file that would become blank or nearly black is rejected.
    transparency: Annotated[Literal["drop", "white", "black"], _CASE_INSENSITIVE] | None = None
    bit_depth: Annotated[int, Field(ge=8, le=16)] | None = None


class ModelConfig(_Section):
    classes: list[str] | None = None
    served_name: str | None = None
    signature: str = "serving_default"
    output: str | None = None
    scores: Annotated[Literal["softmax", "logits", "sigmoid"], _CASE_INSENSITIVE] | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    scale: Annotated[float, Field(gt=0)] = 1
    inputs: dict[str, Annotated[Role, _CASE_INSENSITIVE]] = Field(default_factory=dict)
    feeds: dict[str, Any] = Field(default_factory=dict)
    text: TextConfig = TextConfig()
    image: ImageConfig = ImageConfig()


def get_config_path(version_directory: Path) -> Path:
    """Return the version's config path if that file exists, else the model's, which may not exist."""
    version_config_path = version_directory / "assets.extra" / FILE_NAME
    return version_config_path if version_config_path.is_file() else version_directory.parent / FILE_NAME


def read_config(path: Path) -> ModelConfig:
    if not path.is_file():
        return ModelConfig()
    try:
        return ModelConfig.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise UnusableModel("BAD_CONFIG", f"{FILE_NAME} is not valid UTF-8 TOML: {error}") from error
    except ValidationError as error:
        descriptions = "; ".join(
            f"`{'.'.join(map(str, detail['loc']))}`: "
            + ("unknown key" if detail["type"] == "extra_forbidden" else detail["msg"])
            for detail in error.errors()
        )
        raise UnusableModel("BAD_CONFIG", f"{FILE_NAME}: {descriptions}") from error


def list_referenced_files(path: Path, config: ModelConfig) -> list[Path]:
    """Return the tokenizer and transformers paths that belong to the config at `path`, existing or not."""
    named_paths = [path.parent / name for name in (config.text.tokenizer, config.text.vocabulary) if name]
    directories = dict.fromkeys([*(file.parent for file in named_paths), path.parent])
    if path.parent.name == "saved_model":  # The model directory that `save_pretrained` creates.
        directories[path.parent / ".."] = None
    return named_paths + [directory / name for directory in directories for name in TRANSFORMERS_FILE_NAMES]


class IncompleteConfigError(UnusableModel):
    """The config lacks `lines`. With `trial_values`, loading continues to find other missing keys."""

    def __init__(self, cause: str, *lines: str, trial_values: dict[str, Any] | None = None) -> None:
        super().__init__("INCOMPLETE_CONFIG", f"{cause} Add to {FILE_NAME}:\n" + "\n".join(lines))
        self.cause, self.lines, self.trial_values = cause, lines, trial_values


def load_with_complete_config[T](config: ModelConfig, load: Callable[[ModelConfig], T]) -> T:
    """Return `load(config)`, or raise one INCOMPLETE_CONFIG error that lists every missing line."""
    errors: list[IncompleteConfigError] = []
    while not errors or errors[-1].trial_values:
        try:
            loaded = load(config)
        except IncompleteConfigError as error:
            if errors and error.lines == errors[-1].lines:
                break
            errors.append(error)
            config = merge_config(config, error.trial_values or {})
        except UnusableModel:
            if not errors:
                raise
            break  # The trial values may have caused it.
        else:
            if not errors:
                return loaded
            break
    sections: dict[str, list[str]] = {"": []}
    for missing in errors:
        section = ""
        for line in missing.lines:
            section = line if line.startswith("[") else section
            sections.setdefault(section, []).append(line)
    lines = (line for section_lines in sections.values() for line in dict.fromkeys(section_lines))
    # The base class, since the registry rebuilds errors from their reason and message.
    raise UnusableModel(
        "INCOMPLETE_CONFIG",
        IncompleteConfigError(" ".join(config_error.cause for config_error in errors), *lines).message,
    )


def merge_config(config: ModelConfig, overrides: dict[str, Any]) -> ModelConfig:
    current = config.model_dump(exclude_unset=True)
    merged = {
        key: current.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in overrides.items()
    }
    return ModelConfig.model_validate(current | merged)
