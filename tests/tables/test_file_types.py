"""File type detection, and limits on what a small file may expand to."""

import bz2
import gzip
import json
import lzma
import pickle
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet

from cptrl import InputError
from cptrl.tables.reader import read_table
from cptrl.tables.settings import TableSettings
from cptrl.trading.prices import inspect_prices, read_prices

TIMES = pd.date_range("2024-03-13", periods=3, name="date", unit="us")
FRAME = pd.DataFrame({"close": [20.125, 20.5, 20.25], "volume": [4100, 3900, 4500]}, TIMES)
RECORDS = [{"date": f"{t:%F}", "close": str(c), "volume": v} for t, c, v in FRAME.itertuples()]


def assert_reads_frame(path, **options):
    prices = read_prices(path, **options)
    assert prices.index.tz_localize(None).tolist() == TIMES.tolist()
    assert prices.to_dict("list") == FRAME.to_dict("list")


@pytest.mark.parametrize("writer", ["to_feather", "to_parquet", "to_excel", "to_json", "to_csv"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.filterwarnings("ignore:.*epoch")
def test_type_is_detected_from_content(tmp_path, writer, compress):
    getattr(FRAME, writer)(written := tmp_path / "prices.xlsx")
    (path := tmp_path / "prices.dat").write_bytes(compress(written.read_bytes()))
    assert_reads_frame(path)


@pytest.mark.parametrize(
    "text",
    [
        *(
            FRAME.to_json(orient=x, date_format="iso")
            for x in ("split", "index", "columns", "table")
        ),
        json.dumps(RECORDS, indent=2),
        "\n".join(map(json.dumps, RECORDS)),
        json.dumps({"status": "ok", "meta": {"zone": "UTC"}, "result": {"bars": RECORDS}}),
        json.dumps({name: [row[name] for row in RECORDS] for name in RECORDS[0]} | {"s": "ok"}),
        json.dumps([list(RECORDS[0]), *(list(row.values()) for row in RECORDS)]),
        json.dumps(
            {x["date"]: {"4. close": x["close"], "5. volume": x["volume"]} for x in RECORDS}
        ),
    ],
)
def test_json_layouts(tmp_path, text):
    (path := tmp_path / "prices.json").write_text(text)
    assert_reads_frame(path)


def test_json_with_two_tables_requires_sheet(tmp_path):
    (path := tmp_path / "prices.json").write_text(json.dumps({"A": RECORDS[:1], "B": RECORDS}))
    with pytest.raises(InputError, match='--sheet with one of "A", "B"'):
        read_prices(path)
    assert_reads_frame(path, sheet="B")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"%PDF-1.7\n1 0 obj", "is a PDF document"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1\0\0", "is an Excel 97-2003"),
        (b"\n<!DOCTYPE html>\n<p>404, 1</p>", "is an HTML or XML document"),
        (pickle.dumps([1, 2]), "is a Python pickle"),
        (gzip.compress(b"SQLite format 3\0"), "is an SQLite database"),
        (b'{"error": "rate limit"}', "contains no table"),
        (b"[[1710423000, 20.1], [1710423060]]", "array 2 has 1 values"),
        (b"[[1710423000, 20.1], [17", "cannot be read"),
    ],
)
def test_other_content_is_named(tmp_path, content, cause):
    (path := tmp_path / "prices.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_table(path)


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_table_of_text_is_readable(tmp_path, separator):
    text = "My policy\nq_1,q_2\nup,stay\ndown,up\n".replace(",", separator)
    (path := tmp_path / "policy.csv").write_text(text)
    table = read_table(path, TableSettings())
    assert table.names == ["q_1", "q_2"]
    assert table.cells.to_numpy().tolist() == [["up", "stay"], ["down", "up"]]


def write_workbook(path, stray_cells):
    FRAME.to_excel(path)
    workbook = openpyxl.load_workbook(path)
    for address in stray_cells:
        workbook.active[address] = "x"
    workbook.save(path)
    return path


@pytest.mark.parametrize("address", ["XFD100000", "XFD1", "A1048576"])
def test_stray_workbook_cell_is_skipped(tmp_path, address):
    path = write_workbook(tmp_path / "prices.xlsx", [address])
    assert_reads_frame(path)
    assert "skipped_lines" in [note.kind for note in inspect_prices(path).notes]


def test_many_stray_workbook_cells_are_rejected(tmp_path):
    path = write_workbook(tmp_path / "prices.xlsx", [f"XFD{row}" for row in range(1, 500)])
    with pytest.raises(InputError, match="times its stored size"):
        read_table(path)


@pytest.mark.parametrize("module", [gzip, bz2, lzma, zipfile])
def test_decompression_bomb_is_rejected(tmp_path, module):
    path, content = tmp_path / "bomb", bytes(12_000_000).replace(b"\0", b"\n")
    if module is zipfile:
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("prices.csv", content)
    else:
        path.write_bytes(module.compress(content))
    with pytest.raises(InputError, match="times its stored size"):
        read_table(path)


@pytest.mark.parametrize("write", [parquet.write_table, feather.write_feather])
@pytest.mark.parametrize("is_text", [False, True])
def test_columnar_bomb_is_rejected(tmp_path, write, is_text):
    if is_text:
        column = pa.DictionaryArray.from_arrays(np.zeros(2000, np.int32), ["x" * 10_000])
    else:
        column = pa.array(np.zeros(3_000_000, np.int8))
    write(pa.table({"close": column}), path := tmp_path / "bomb", compression="zstd")
    with pytest.raises(InputError, match="times its stored size"):
        read_table(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1," * 6000 + "\n", "6,001 columns, over the limit"),
        ("1," * 4000 + "\n" + "1\n" * 4000, "lines are empty or have fewer than 4,001 cells"),
        (json.dumps([{f"k{i}": 1} for i in range(4000)]), "times its stored size"),
    ],
    ids=["wide", "sparse", "sparse JSON"],
)
def test_wide_table_is_rejected(tmp_path, text, cause):
    (path := tmp_path / "wide").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_table(path)
