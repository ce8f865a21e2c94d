import bz2
import gzip
import lzma
import zipfile

import numpy as np
import pandas as pd
import pytest

from cptrl import InputError
from cptrl.tables import limits
from cptrl.tables.reader import read_table
from cptrl.tables.settings import TableSettings
from cptrl.tables.timestamps import read_timestamps

CHOICES = "subject,gain,loss\nAnaïs,10.5,5\nBjörk,1200.25,7\nChloé,30,9\n"
GAINS = [10.5, 1200.25, 30]


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, TableSettings(**options))

    return read_content


@pytest.fixture
def parse_times(read_content):
    def parse_times(cells, **options):
        table = read_content("when;x\n" + "".join(f"{cell};1.5\n" for cell in cells), **options)
        return [t.isoformat() for t in read_timestamps(table, 0, None, TableSettings(**options))]

    return parse_times


@pytest.mark.parametrize(
    "content",
    [
        CHOICES,
        CHOICES.replace("\n", "\r\n"),
        CHOICES.replace("\n", "\r"),
        CHOICES.replace("\n", ",\n"),
        CHOICES.replace("\n", "\n,,\n  \n\n"),
        CHOICES.replace(",", ", "),
        CHOICES.replace(",", "\t"),
        CHOICES.replace(",", "|"),
        CHOICES.replace(",", "  "),
        CHOICES.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
        CHOICES.replace("1200.25", '"1,200.25"'),
        CHOICES.replace("subject", '"subject"').encode("utf-8-sig"),
        CHOICES.encode("utf-16"),
        CHOICES.encode("cp1252"),
        ("Title\n" + CHOICES).replace("\n", "\r\r\n"),
        ("Title\n\n" + CHOICES).replace("\n", "\r"),
        '"Title on\ntwo lines"\nA 5" card\n' + CHOICES,
        "sep=,\nGambles, session 2\nExported,2024-01-31\n\n" + CHOICES,
    ],
)
def test_dialects_give_one_table(read_content, content):
    table = read_content(content)
    assert table.names[:3] == ["subject", "gain", "loss"]
    assert table.cells[0].tolist() == ["Anaïs", "Björk", "Chloé"]
    assert table.read_numbers(1).tolist() == GAINS


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("BZ2", bz2), ("xz", lzma)])
def test_compressed_files(read_content, suffix, module):
    compressed = module.compress(CHOICES.encode())
    assert read_content(compressed, f"t.csv.{suffix}").read_numbers(1).tolist() == GAINS
    with pytest.raises(InputError, match="cannot be read"):
        read_content(compressed[:-20], f"t.csv.{suffix}")


def test_zip_must_contain_one_file(tmp_path):
    path = tmp_path / "t.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", CHOICES)
    assert read_table(path).read_numbers(1).tolist() == GAINS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("b.csv", CHOICES)
    with pytest.raises(InputError, match="one file"):
        read_table(path)


def test_size_limit_counts_decompressed_bytes(read_content, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    for content, name in [(CHOICES * 50, "t.csv"), (gzip.compress(CHOICES.encode() * 50), "t.gz")]:
        with pytest.raises(InputError, match="over the limit"):
            read_content(content, name)


def test_workbook_with_two_tables_requires_sheet(tmp_path):
    path = tmp_path / "t.xlsx"
    with pd.ExcelWriter(path) as workbook:
        pd.DataFrame({"a": [1, 2], "b": [3, 4]}).to_excel(workbook, sheet_name="first", index=False)
        mixed = pd.DataFrame({"a": [1.5, "2,5"], "b": [3, 4]})
        mixed.to_excel(workbook, sheet_name="second", index=False, startrow=2, startcol=1)
    with pytest.raises(InputError, match='--sheet with one of "first", "second"'):
        read_table(path)
    table = read_table(path, TableSettings(sheet="second"))
    assert table.read_numbers(table.find_column("A", "--column")).tolist() == [1.5, 2.5]
    assert table.locate_row(1) == "row 5"


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("$1,234.50", 1234.5),
        ("-$2.5", -2.5),
        ("−2.5", -2.5),
        ("1.234,5 €", 1234.5),
        ("1\u00a0234,5", 1234.5),
        ("1'234.5", 1234.5),
        ("12,34,567.5", 1234567.5),
        ("65.59K", 65590),
        ("1,5M", 1.5e6),
        ("4.96%", 0.0496),
        ("1,5E+03", 1500),
    ],
)
def test_number_formats(read_content, cell, value):
    assert read_content(f"a;b\n1;{cell}\n", encoding="utf-8").read_numbers(1).tolist() == [value]


def test_ambiguous_decimal_mark_requires_option(read_content):
    content = "a;b\n1;987\n2;1.234\n"
    with pytest.raises(InputError, match=r'line 3: b is "1.234".*--decimal'):
        read_content(content).read_numbers(1)
    assert read_content(content, decimal=",").read_numbers(1).tolist() == [987, 1234]
    assert read_content(content, decimal=".").read_numbers(1).tolist() == [987, 1.234]
    assert read_content(content + "3;5\n" * 300 + "4;2,5\n").read_numbers(1)[1] == 1234


@pytest.mark.parametrize("preceding_row_count", [1, 300])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('x,"12,5",1', 'gain is "12,5", not a number'),
        ("x,inf,1", 'gain is "inf", not a number'),
        ("x,1,200.5,1", "4 cells where the table has 3"),
        ("x,5", "2 cells where the table has 3"),
        ("x,1\x002,1", "the row contains null bytes"),
        ('x,"1,1', "a quote is never closed"),
    ],
)
def test_malformed_row_error_names_its_line(read_content, preceding_row_count, row, cause):
    content = (
        'subject,gain,loss\n"two\nlines",1.5,2\n\n'
        + "y,1.5,2\n" * preceding_row_count
        + row
        + "\nz,1,2\n"
    )
    with pytest.raises(InputError, match=f"table.csv, line {5 + preceding_row_count}: {cause}"):
        read_content(content).read_numbers(1)


def test_lines_around_the_values_are_reported(read_content):
    table = read_content("Title\ngain,loss\nEUR,EUR\n1.5,2\n3,4\nTotal,6\n")
    assert table.read_numbers(1).tolist() == [2, 4]
    assert [note.split(",")[0] for note in table.notes] == [f"Skipped line {n}" for n in (1, 3, 6)]


@pytest.mark.parametrize("first", ["1", "Ann"])
def test_footer_detection_drops_totals_and_keeps_subjects(read_content, first):
    table = read_content(f"subject,gain,loss\n{first},1.5,2\nMax,3,4\nTotal,4.5,6\n")
    assert table.read_numbers(1).tolist() == [1.5, 3]


def test_header_line_overrides_detection(read_content):
    assert read_content("1,2\n3,4\n5,6\n", header_line=1).names == ["1", "2"]
    assert len(read_content("1,2\n3,4\n5,6\n").cells) == 3


def test_late_encoding_change_requires_option(read_content):
    content = b"name,x\n" + b"plain,1.5\n" * 30_000 + "café,2\n".encode("cp1252")
    with pytest.raises(InputError, match="--encoding"):
        read_content(content)
    assert read_content(content, encoding="cp1252").cells[0].iloc[-1] == "café"


@pytest.mark.parametrize(
    "date_format",
    [
        *("%Y-%m-%d %H:%M:%S", "%Y/%m/%d %H:%M", "%Y%m%d %H%M%S", "%Y%m%d%H%M", "%Y-%m-%d %I:%M%p"),
        *("%d.%m.%Y %H:%M:%S.%f", "%m/%d/%Y %I:%M:%S %p", "%d/%m/%y %H:%M", "%d-%b-%y %H:%M"),
        *("%a, %d %b %Y %H:%M", "%B %d, %Y %H:%M", "%d.%m.%Y,\u00a0%H:%M", "%y-%m-%d %H:%M"),
    ],
)
def test_timestamp_formats(parse_times, date_format):
    expected = pd.date_range("2023-12-25 00:30", periods=60, freq="6h")
    assert parse_times(expected.strftime(date_format)) == [time.isoformat() for time in expected]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1/4/1999 9:30", "12/14/1999"], ["1999-01-04T09:30:00", "1999-12-14T00:00:00"]),
        (["2024-01-31 12-AM", "2024-01-31 12-PM"], ["2024-01-31T00:00:00", "2024-01-31T12:00:00"]),
        (["Sept 1st, 2024"], ["2024-09-01T00:00:00"]),
        (["1/31/65"], ["1965-01-31T00:00:00"]),
        (["20240131"], ["2024-01-31T00:00:00"]),
        (["45322.5"], ["2024-01-31T12:00:00"]),
        (["1706659200000", "1706659200000000"], ["2024-01-31T00:00:00+00:00"] * 2),
        (
            ["-86400000", "1706659200000"],
            ["1969-12-31T00:00:00+00:00", "2024-01-31T00:00:00+00:00"],
        ),
        (["2024-01-31T02:00+02:00", "2024-01-31T00:00Z"], ["2024-01-31T00:00:00+00:00"] * 2),
        (["30.01.2024 20:30 GMT-0330"], ["2024-01-31T00:00:00+00:00"]),
    ],
)
def test_timestamp_edge_cases(parse_times, cells, expected):
    assert parse_times(cells) == expected


@pytest.mark.parametrize("zone", ["", "+00:00"])
def test_iso_times_need_no_pyarrow(parse_times, monkeypatch, zone):
    monkeypatch.setattr("cptrl.tables.timestamps.find_spec", lambda name: None)
    cells = [f"2024-01-02T09:30:00{zone}", f"2024-01-03T09:30:00{zone}"]
    assert parse_times(cells) == cells
    for invalid_cell in ("today", "2024-01"):
        with pytest.raises(InputError, match="line 3"):
            parse_times([cells[0], invalid_cell, cells[1]])


def test_ambiguous_day_and_month_require_option(parse_times):
    cells = ["01/01/2024", "01/02/2024"]
    with pytest.raises(InputError, match=r"line 3.*2024-02-01 or 2024-01-02.*--day-first"):
        parse_times(cells)
    assert parse_times(cells, day_first=True)[1] == "2024-02-01T00:00:00"
    assert parse_times(cells, day_first=False)[1] == "2024-01-02T00:00:00"
    assert parse_times(cells, date_format="%d/%m/%Y")[1] == "2024-02-01T00:00:00"
    assert parse_times([*cells * 300, "01/13/2024"])[1] == "2024-01-02T00:00:00"


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["2024-01-30", "2024-02-30", "2024-03-30"], "not a time like the others"),
        (["13/01/2024", "01/14/2024", "15/01/2024"], "not a time like the others"),
        (["20240130", "2024131", "20240201"], "not a time like the others"),
        (["2024-01-30 10:00", "2024-01-30 25:00"], "not a time of day"),
        (["2024-01-30 10:00", "2024-01-30 11:00 EST"], "not a time of day"),
        (["2024-01-30 10:00Z", "2024-01-30 11:00"], "no time zone"),
    ],
)
def test_invalid_timestamp_error_names_its_line(parse_times, cells, cause):
    with pytest.raises(InputError, match=f"line 3: when is .*{cause}"):
        parse_times(cells)


def test_rounded_unix_times_are_rejected(parse_times):
    with pytest.raises(InputError, match="rounded these times"):
        parse_times(["1.67253E+12", "1.67262E+12", "1.6727E+12"])


def test_small_numbers_require_date_format(parse_times):
    with pytest.raises(InputError, match="not a date"):
        parse_times([0, 60])
    assert parse_times([0, 60], date_format="s")[1] == "1970-01-01T00:01:00+00:00"


def test_frame_index_becomes_a_column():
    frame = pd.DataFrame({"x": [1.5, np.nan, 3]}, pd.Index(["a", "b", "c"], name="who"))
    table = read_table(frame)
    assert table.names == ["who", "x"]
    np.testing.assert_array_equal(table.read_numbers(1), frame["x"])


@pytest.mark.parametrize(
    "options",
    [
        {"separator": ";;"},
        {"encoding": "klingon"},
        {"decimal": "x"},
        {"header_line": -1},
        {"day_first": "yes"},
        {"sheet": 1},
    ],
)
def test_invalid_settings_are_rejected(options):
    with pytest.raises(InputError, match=next(iter(options))):
        TableSettings(**options)
