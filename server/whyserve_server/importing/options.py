"""The options of an import, as plain data that crosses process boundaries."""

from pydantic import BaseModel, ConfigDict, PositiveInt


class ImportOptions(BaseModel):
    """`source` is a path or a hub id. `texts` and `image_paths` are the user's own verification inputs.

    A field that is None by default is format-specific: only a `Source` that lists it accepts it.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    source: str
    texts: list[str] = []
    image_paths: list[str] = []
    revision: str | None = None
    max_length: PositiveInt | None = None
