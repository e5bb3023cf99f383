"""Recognizes the train, validation and test splits in names of directories, arrays and table cells."""

import re

TRAIN, TEST, VALIDATION = "train", "test", "val"
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("val", "valid", "validation", "dev"), VALIDATION),
}
_CELL_SPLITS = {"holdout": TEST, "heldout": TEST, "eval": VALIDATION, "evaluation": VALIDATION}


def extract_split(name: str) -> tuple[str | None, str]:
    """Return the split in a name such as `x_val` or `Train Images`, or None, and the rest of the name."""
    words = re.split(r"[\s_.-]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    splits = [_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS]
    if len(splits) != 1:
        return None, " ".join(words)
    return splits[0], " ".join(word for word in words if word not in _SPLIT_WORDS)


def parse_split(cell: str) -> str | None:
    """Return the split that a cell of a split column names, or None."""
    split, remainder = extract_split(cell)
    return split or _CELL_SPLITS.get(remainder.replace(" ", ""))


def choose_holdout_split(splits: set[str | None]) -> str:
    """Return the test split, or else the validation split; "" if there is neither, or no other split."""
    return next((split for split in (TEST, VALIDATION) if split in splits and len(splits) > 1), "")
