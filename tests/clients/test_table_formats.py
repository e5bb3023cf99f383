"""Every table format gives the same data set, for texts and for images."""

import io
import os
import struct
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image

from whyserve import Client, InvalidArgument
from whyserve.calls.text import _list_texts
from whyserve.data import load_data, read_path
from whyserve.text_files import read_rows

TEXTS = ["held out", "fine,\nreally", "awful", "so so"]
FRAME = pd.DataFrame({"Text": TEXTS, "labels": [0, 1, 0, None], "split": ["test", "train", "train", "train"]})
EXPECTED = load_data((TEXTS[1:], [1, 0, None], TEXTS[:1], [0]))
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path),
    "tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path),
}


def write_files(directory, contents):
    for name, content in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("L", (4, 4)).save(directory / name)
        else:
            (directory / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return directory


def get_labels(data):
    return [data.class_names[label] if data.class_names and label >= 0 else label for label in data.labels]


@pytest.mark.parametrize("suffix", WRITERS)
def test_text_tables_give_the_same_dataset(tmp_path, suffix):
    WRITERS[suffix](FRAME, path := tmp_path / f"data.{suffix}")
    assert read_path(path).compute_id() == EXPECTED.compute_id()
    assert read_path(path, split_column="none").holdout_count == 0
    assert get_labels(read_path(path, label_column="none")) == [-1] * 4
    for option in ("text_column", "label_column", "split_column"):
        with pytest.raises(InvalidArgument, match="absent"):
            read_path(path, **{option: "absent"})


@pytest.mark.parametrize(
    "frame",
    [
        FRAME,
        FRAME.convert_dtypes(),
        pa.Table.from_pandas(FRAME),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
    ],
    ids=["pandas", "nullable", "arrow", "columns", "records"],
)
def test_frames_are_read_by_row(frame):
    assert load_data(frame).compute_id() == EXPECTED.compute_id()
    assert _list_texts(frame) == TEXTS


def test_frame_columns_in_a_tuple():
    assert load_data((FRAME[["Text"]], FRAME[["labels"]])).labels.tolist() == [0, 1, 0, -1]
    assert load_data((FRAME["Text"], FRAME["labels"].convert_dtypes())).labels.tolist() == [0, 1, 0, -1]
    assert load_data((pd.DataFrame(np.ones((3, 4))), [0, 1, 0])).arrays[0].shape == (3, 4)
    with pytest.raises(InvalidArgument, match="expected one"):
        load_data((FRAME, FRAME))


@pytest.mark.parametrize("suffix", WRITERS)
def test_image_tables_give_the_same_dataset(tmp_path, suffix):
    write_files(tmp_path, dict.fromkeys(["a.png", "b.png", "c.png"]))
    frame = pd.DataFrame(
        {
            "file_name": ["a.png", "b.png", "c.png"],
            "label": [0, 0, 1],
            "fixed": ["cat", "dog", "n/a"],
            "role": ["test", "train", "train"],
        }
    )
    WRITERS[suffix](frame, table := tmp_path / f"metadata.{suffix}")
    assert get_labels(read_path(tmp_path)) == get_labels(read_path(table)) == [0, 0, 1]
    data = read_path(tmp_path, label_column="fixed", split_column="role")
    assert (get_labels(data), data.holdout_count) == (["dog", -1, "cat"], 1)
    assert get_labels(read_path(table, label_column="fixed")) == ["cat", "dog"]
    with pytest.raises(InvalidArgument, match="absent"):
        read_path(tmp_path, label_column="absent")
    frame["file_name"] = [tmp_path / name for name in frame["file_name"]]
    assert load_data(frame, label_column="fixed", split_column="role").compute_id() == data.compute_id()


def test_each_split_directory_has_separate_metadata(tmp_path):
    record = '{{"file_name": "a.png", "label": "{}", "objects": {{"bbox": [1, 2]}}}}'
    contents = {"train/metadata.jsonl": record.format("cat"), "test/metadata.jsonl": record.format("dog")}
    data = read_path(write_files(tmp_path, contents | dict.fromkeys(["train/a.png", "test/a.png"])))
    assert (get_labels(data), data.holdout_count) == (["cat", "dog"], 1)


def test_invalid_metadata_is_an_error(tmp_path):
    with pytest.raises(InvalidArgument, match="line 2: not valid JSON"):
        read_path(write_files(tmp_path, {"a.png": None, "metadata.jsonl": '{"file_name": "a.png"}\n{"file'}))


def test_label_column_overrides_class_directories(tmp_path):
    write_files(tmp_path, {"x/a.png": None, "y/b.png": None, "t.csv": "file,kind\na.png,cat\nb.png,dog"})
    assert get_labels(read_path(tmp_path)) == ["x", "y"]
    assert get_labels(read_path(tmp_path, label_column="kind")) == ["cat", "dog"]


def test_unusable_column_options_are_refused(tmp_path):
    write_files(tmp_path, {"images/x/a.png": None, "images/y/b.png": None, "lines.jsonl": '"one"\n"two"'})
    np.savez(tmp_path / "arrays.npz", x=np.zeros((2, 4, 4)))
    sources = [tmp_path / "images", tmp_path / "arrays.npz", tmp_path / "lines.jsonl", ["one", "two"]]
    for option in ("text_column", "label_column", "split_column"):
        for source in sources:
            with pytest.raises(InvalidArgument, match=option.replace("_", "-")):
                load_data(source, **{option: "absent"})
        with Client("127.0.0.1:0") as client, pytest.raises(InvalidArgument, match="stored data set"):
            client.audit("model", "0" * 32, **{option: "absent"})


def test_workbook_with_a_title_and_other_sheets(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Exported on Monday"])
    sheet = workbook.create_sheet("data")
    for row in (["Review"], [], ["text", "label"], ["fine", 1], [], [42, "#N/A"]):
        sheet.append(row)
    workbook.save(path := tmp_path / "data.xlsx")
    assert (read_path(path).texts, get_labels(read_path(path))) == (["fine", "42"], [1, -1])
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(InvalidArgument, match="several sheets"):
        read_path(path)


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
@pytest.mark.parametrize(
    ("last_rows", "expected_texts"),
    [
        ([["Total", 2]], []),
        ([["TOTAL:", None], [None, None]], []),
        ([["Subtotal", 2], ["Grand total: 3 rows", "66.7%"]], []),
        ([["Total", 1]], ["Total"]),
        ([["Total", "bad"]], ["Total"]),
        ([["Total waste", 2]], ["Total waste"]),
        ([["Total", 2], ["good", 2]], ["Total", "good"]),
    ],
)
def test_trailing_total_row_is_not_a_text(tmp_path, suffix, last_rows, expected_texts):
    frame = pd.DataFrame(
        [["fine", 1], ["nice", 1], ["bad", 0], *last_rows], columns=["text", "label"], dtype=object
    )
    path = tmp_path / f"data.{suffix}"
    (frame.to_csv if suffix == "csv" else frame.to_excel)(path, index=False)
    assert read_path(path).texts == ["fine", "nice", "bad", *expected_texts]
    with path.open("rb") as file:
        assert [row.text for row in read_rows(file, path.name)][3:] == expected_texts


@pytest.mark.parametrize(
    ("content", "expected_texts"),
    [
        ("id,text,label\n1,fine,1\nTotal,1,1\n", ["fine"]),
        ("id,text,label\n1,fine,1\nTotal\n", ["fine"]),
        ("id,text\n1,fine\n2,Total\n", ["fine", "Total"]),
        ("text\nfine\nTotal\n", ["fine", "Total"]),
    ],
)
def test_total_row_starts_with_its_title_in_a_table_of_several_columns(content, expected_texts):
    assert [row.text for row in read_rows(io.BytesIO(content.encode()), "a.csv")] == expected_texts


@pytest.mark.parametrize("suffix", ["parquet", "xlsx"])
def test_binary_tables_from_a_pipe_and_truncated(tmp_path, suffix):
    WRITERS[suffix](FRAME, buffer := io.BytesIO())
    read_descriptor, write_descriptor = os.pipe()
    with open(write_descriptor, "wb") as pipe:
        pipe.write(buffer.getvalue())
    with open(read_descriptor, "rb") as pipe:
        assert [row.text for row in read_rows(pipe, "-")] == TEXTS
    with pytest.raises(InvalidArgument, match=f"(?i)not a valid {suffix}"):
        read_path(write_files(tmp_path, {f"a.{suffix}": buffer.getvalue()[:-50]}) / f"a.{suffix}")


def test_text_directory(tmp_path):
    contents = {
        "README": "About",
        "train/urls.txt": "a list",
        "train/neg/1.txt": "awful\n",
        "train/pos/1.txt": "fine",
        "train/unsup/1.txt": "so so",
        "test/pos/1.txt": "held\r\nout",
    }
    data = read_path(write_files(tmp_path, contents))
    expected = load_data((["awful", "fine", "so so"], ["neg", "pos", None], ["held\nout"], ["pos"]))
    assert data.compute_id() == expected.compute_id()
    assert len(data.skipped) == 2


def test_images_with_annotation_files_are_images(tmp_path):
    assert read_path(write_files(tmp_path, {"a.png": None, "a.txt": "0 1 1", "classes.txt": "cat"})).files


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.tfrecord.gz", b"\x1f\x8b", "TFRecord"),
        ("train-00000", struct.pack("<QI", 2, 7) + b"\n\0crc!", "TFRecord"),
        ("shards/a.tfrecord-00000-of-00001", b"\0", "TFRecord"),
        ("a.xls", b"\xd0\xcf\x11\xe0", r"\.xls or"),
        ("a.zip", b"PK\x03\x04", "ZIP"),
        ("a.pkl", b"\x80\x04", "pickle"),
        ("lines/pos.txt", b"a fine film\n" * 50, "50 lines"),
    ],
)
def test_unsupported_formats_name_their_cause(tmp_path, name, content, cause):
    with pytest.raises(InvalidArgument, match=cause):
        read_path(write_files(tmp_path, {name: content}) / name.split("/")[0])


def test_format_libraries_are_imported_lazily():
    script = "import sys, whyserve.data; assert not {'pyarrow', 'openpyxl', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
