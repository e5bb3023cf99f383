import csv

import pytest
from openpyxl import load_workbook

from whyserve import InvalidArgument
from whyserve.record_files import check_export_path, read_labels, write_records
from whyserve.v1.records_pb2 import Record

IDS = ["0012", "12e4567890123456", "=1", "-a", "mar-1", "10:30", "true", "3f2a"]
TEXTS = ["=1+1", " @SUM(A1)", "-2", "+a", "1/2", 'a;=1, "b"\nc', "\x07😀", "plain"]
RECORDS = [
    Record(request_id=request_id, row_index=index, text=text)
    for index, (request_id, text) in enumerate(zip(IDS, TEXTS, strict=True))
]


def list_labels(path):
    labels = read_labels(path)[0]
    return [
        (row.request_id, row.row_index if row.HasField("row_index") else None, row.label) for row in labels
    ]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".jsonl"])
def test_an_export_is_read_back(tmp_path, suffix):
    records = [Record(label="yes") for _ in RECORDS]
    for labelled, record in zip(records, RECORDS, strict=True):
        labelled.MergeFrom(record)
    write_records(records, path := tmp_path / f"sample{suffix}")
    assert list_labels(path) == [(request_id, index, "yes") for index, request_id in enumerate(IDS)]
    with pytest.raises(InvalidArgument, match="already exists"):
        check_export_path(path)


def test_ids_and_texts_stay_text_in_a_spreadsheet(tmp_path):
    write_records(RECORDS, tmp_path / "sample.csv")
    with (tmp_path / "sample.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["request_id"] for row in rows] == [*(f"'{name}" for name in IDS[:-1]), IDS[-1]]
    assert [row["text"] for row in rows] == [*(f"'{text}" for text in TEXTS[:5]), *TEXTS[5:]]

    write_records(RECORDS, tmp_path / "sample.xlsx")
    sheet = load_workbook(tmp_path / "sample.xlsx").active
    assert {cell.data_type for cell in sheet["A"] + sheet["D"]} == {"s"}
    assert sheet["D2"].value == "=1+1"


@pytest.mark.parametrize(
    ("content", "row_index"),
    [
        ("request_id,label\na,yes\nb,\n", None),
        ("Labels for May\n\nRequest ID;Row index;True label\r\n'a;1,0;yes\r\n;;\r\n", 1),
        ("id,requestId,label\n1,a,yes\n2,b,#N/A\n", None),
    ],
)
def test_other_tables_are_read(tmp_path, content, row_index):
    (path := tmp_path / "labels.csv").write_text(content)
    assert list_labels(path) == [("a", row_index, "yes")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\na,yes\n", "columns `request_id` and `label`"),
        ("request_id,text\na,b\n", "Name one column `label`"),
        ("request_id,label\na,\n", "has no labels"),
        ("request_id,label\n,yes\n", "line 2: a label needs a `request_id`"),
        ("request_id,row_index,label\na,-1,yes\n", "line 2.*'-1'"),
    ],
)
def test_an_invalid_table_is_rejected(tmp_path, content, message):
    (path := tmp_path / "labels.csv").write_text(content)
    with pytest.raises(InvalidArgument, match=message):
        read_labels(path)
