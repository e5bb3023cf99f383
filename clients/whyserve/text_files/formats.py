"""Identifies binary file formats, so that the error for an unsupported one can name it."""

import re

from whyserve.text_files.rows import TextFileError

PARQUET, XLSX = "Parquet", "xlsx"
SIGNATURE_BYTES = 4096
_TFRECORD = "a TFRecord file, whose features have no standard names"
_UNSUPPORTED_SIGNATURES = {
    b"\xd0\xcf\x11\xe0": "an .xls or password-protected workbook",
    b"ARROW1": "an Arrow (Feather) file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"\x89HDF": "an HDF5 file",
    b"SQLite format 3\0": "a SQLite database",
    b"%PDF-": "a PDF document",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    b"\xfd7zXZ\0": "compressed with xz",
    **dict.fromkeys(
        (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle, which could execute code"
    ),
}
_ZIP_SIGNATURE = b"PK\x03\x04"


def detect_binary_format(name: str, head: bytes) -> str | None:
    """PARQUET, XLSX, or None for text. `head` is the start of the file. Raises for other known formats."""
    if head.startswith(b"PAR1\x15") or name.lower().endswith((".parquet", ".pq")):
        return PARQUET
    description = next(
        (text for start, text in _UNSUPPORTED_SIGNATURES.items() if head.startswith(start)), ""
    )
    if is_tfrecord(name, head):
        description = _TFRECORD
    elif head.startswith(_ZIP_SIGNATURE):
        if name.lower().endswith((".xlsx", ".xlsm")) or b"xl/" in head or b"docProps/" in head:
            return XLSX
        description = "an OpenDocument file" if b"opendocument" in head else "a ZIP archive (unpack it first)"
    if description:
        raise TextFileError(
            f"{name} is {description}. That format is not read: save texts as CSV, JSON Lines, Parquet or "
            "xlsx, and images as files in a directory or as .npz."
        )
    return None


def is_numpy_file(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY") or (head.startswith(_ZIP_SIGNATURE) and b".npy" in head[:512])


def is_tfrecord(name: str, head: bytes = b"") -> bool:
    """A TFRecord file starts with a 64-bit length, a checksum, and a tf.Example, whose first tag is 0x0A."""
    has_record_header = head[4:8] == b"\0\0\0\0" and any(head[:4]) and head[12:13] == b"\n"
    return has_record_header or bool(re.search(r"\.tfrec(ords?)?(-\d+-of-\d+)?(\.gz)?$", name.lower()))
