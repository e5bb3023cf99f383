"""The image paper's six data sets, and its networks trained on them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.support.servers import SHARED
from whyserve_server.models.training.image import ImageNetOptions, train_image

DATA = SHARED / "data" / "images"
DEFAULT_ROOT = Path("out/models/paper")

_DIGITS, _LETTERS = tuple("0123456789"), tuple("ABCDEFGHIJ")
_CLOTHES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


@dataclass(frozen=True)
class PaperData:
    file: str
    names: tuple[str, ...]
    labels: tuple[int, ...] = tuple(range(10))

    @property
    def classes(self) -> list[str]:
        return [self.names[label] for label in self.labels]

    def load(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """The "train" or "test" images, and their labels as indices into `classes`."""
        with np.load(DATA / self.file) as arrays:
            images, labels = arrays[f"x_{split}"], arrays[f"y_{split}"]
        rows = np.isin(labels, self.labels)
        return images[rows], np.searchsorted(self.labels, labels[rows])


DATA_SETS = {
    "mnist": PaperData("mnist.npz", _DIGITS),
    "notmnist": PaperData("notmnist.npz", _LETTERS),
    "fashion": PaperData("fashion-mnist.npz", _CLOTHES),
    "mnist_partial": PaperData("mnist.npz", _DIGITS, (0, 1, 5, 8)),
    "notmnist_partial": PaperData("notmnist.npz", _LETTERS, (1, 3, 5, 8)),
    "fashion_partial": PaperData("fashion-mnist.npz", _CLOTHES, (0, 1, 7, 8)),
}


def ensure_trained(
    name: str, root: Path = DEFAULT_ROOT, seed: int = 0, clarification: float = ImageNetOptions.clarification
) -> Path:
    """Return the version directory of the network for `DATA_SETS[name]`, training it if it is absent."""
    if clarification != ImageNetOptions.clarification:
        name_on_disk = f"{name}_clarification{clarification:g}"
    else:
        name_on_disk = name
    base = root / (f"{name_on_disk}_seed{seed}" if seed else name_on_disk)
    if not (base / "1").is_dir():
        data, options = DATA_SETS[name], ImageNetOptions(seed=seed, clarification=clarification)
        train_image(*data.load("train"), data.classes, base, options)
    return base / "1"
