"""The texts and image files on which an imported model is compared with its source."""

from dataclasses import dataclass, field
from importlib.resources import files
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from whyserve_server.errors import InvalidInput
from whyserve_server.importing.options import ImportOptions
from whyserve_server.text.preprocessing import POLARIZED_TEXTS, PROBE_TEXTS, TextInput

MAX_RUN_LENGTH = 1024
"""Tokens per probe text that a model is run on. Attention over more can take gigabytes."""
_USER_BATCH_SIZE = 8
_SENTENCES = (*PROBE_TEXTS[:2], *POLARIZED_TEXTS)


@dataclass(frozen=True)
class ProbeBatch:
    """Holds `texts` or `image_paths`. `description` completes "for ..." in a mismatch error."""

    description: str
    texts: list[TextInput] = field(default_factory=list)
    image_paths: list[Path] = field(default_factory=list)


def check_data_kind(options: ImportOptions, *, takes_texts: bool) -> None:
    if options.image_paths if takes_texts else options.texts:
        expected, received = ("texts", "images") if takes_texts else ("images", "texts")
        raise InvalidInput("BAD_DATA", f"The model takes {expected}, but --data holds {received}.")


def create_text_probes(max_length: int, user_texts: list[str], *, with_pairs: bool) -> list[ProbeBatch]:
    """Return batches from the empty text to one of more than `max_length` tokens."""
    long_text = generate_text(max_length + 20)
    batches = [
        ProbeBatch("one word", ["good"]),
        ProbeBatch("an empty text and a short one", ["", POLARIZED_TEXTS[0]]),
        ProbeBatch("7 texts of different lengths and scripts", [*PROBE_TEXTS, *POLARIZED_TEXTS]),
        ProbeBatch("a text of 150 words and a short one", [generate_text(150), " Fine. "]),
        ProbeBatch("a text past the maximum length", [long_text]),
    ]
    if max_length > MAX_RUN_LENGTH:
        batches.append(ProbeBatch("a long text", [generate_text(MAX_RUN_LENGTH // 2)]))
    if with_pairs:
        batches += [
            ProbeBatch("3 text pairs", list(zip(PROBE_TEXTS, POLARIZED_TEXTS, strict=False))),
            ProbeBatch("a text pair past the maximum length", [(_SENTENCES[0], long_text)]),
        ]
    user_batches = batched(sorted(user_texts, key=len), _USER_BATCH_SIZE, strict=False)
    return batches + [ProbeBatch("texts from --data", list(texts)) for texts in user_batches]


def generate_text(word_count: int) -> str:
    """Return random words, so that truncating at the wrong end or length changes the ids."""
    words = " ".join(_SENTENCES).split()
    return " ".join(np.random.default_rng(word_count).choice(words, word_count))


def create_image_probes(directory: Path, user_paths: list[str]) -> list[ProbeBatch]:
    """Write files of several sizes, formats and colour modes to `directory`, and return their batches."""
    building, flower = (
        Image.open(str(files("sklearn.datasets.images") / name)) for name in ("china.jpg", "flower.jpg")
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6

    def save_image(image: Image.Image, name: str, **options: Image.Exif) -> Path:
        image.save(directory / name, None, **options)
        return directory / name

    # These aspect ratios leave both odd and even margins, which libraries round differently when they crop.
    photos = [
        save_image(building.crop((0, 0, 640, 427)), "landscape.jpg"),
        save_image(flower.crop((170, 0, 471, 427)), "portrait.png"),
        save_image(building.crop((40, 100, 613, 331)), "wide.png"),
        save_image(flower.resize((53, 41)), "small.png"),
        save_image(building.resize((1203, 900)), "large.jpg"),
    ]
    other_modes = [
        save_image(flower.convert("L"), "grey.jpg"),
        save_image(building.crop((0, 0, 400, 400)).convert("P"), "palette.png"),
        save_image(flower.crop((0, 0, 590, 427)), "rotated.jpg", exif=exif),
    ]
    user_batches = batched(map(Path, user_paths), _USER_BATCH_SIZE, strict=False)
    return [
        ProbeBatch("one photo", image_paths=photos[:1]),
        ProbeBatch("4 photos of different sizes", image_paths=photos[1:]),
        ProbeBatch("grey, palette and EXIF-rotated photos", image_paths=other_modes),
        *(ProbeBatch("images from --data", image_paths=list(paths)) for paths in user_batches),
    ]
