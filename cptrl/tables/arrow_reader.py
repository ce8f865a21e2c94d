"""Parquet and Feather files, whose size is checked from metadata before they are decoded."""

from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow  # type: ignore[import-untyped]
from pyarrow import compute, dataset, ipc, parquet

from cptrl.tables.files import Content, get_size
from cptrl.tables.limits import CELL_BYTES, validate_size, validate_width


def read_arrow(source: str, content: Content, file_type: str) -> pd.DataFrame:
    """Read `content`, whose `file_type` is "Parquet" or "Feather"."""
    is_path = isinstance(content, Path)
    with pyarrow.OSFile(str(content)) if is_path else pyarrow.BufferReader(content) as file:
        read = _read_parquet if file_type == "Parquet" else _read_feather
        table = read(source, file, get_size(content))
    # A dictionary stores a long string once, however many rows repeat it.
    decoded_bytes = table.nbytes
    for index, field in enumerate(table.schema):
        if pyarrow.types.is_dictionary(field.type):
            column = table.column(index)
            decoded_bytes += sum(map(_count_decoded_bytes, column.chunks))
            validate_size(source, decoded_bytes, get_size(content))
            table = table.set_column(index, field.name, column.cast(field.type.value_type))
    frame: pd.DataFrame = table.to_pandas()
    return frame


def _read_parquet(source: str, file: Any, stored_bytes: int) -> Any:
    metadata = parquet.read_metadata(file)
    validate_width(source, metadata.num_columns)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(i) for group in groups for i in range(group.num_columns))
    sizes = (max(CELL_BYTES * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)
    validate_size(source, sum(sizes), stored_bytes)
    text_columns = [x.path for x in metadata.schema if x.physical_type == "BYTE_ARRAY"]
    return parquet.ParquetFile(file, metadata=metadata, read_dictionary=text_columns).read()


def _read_feather(source: str, file: Any, stored_bytes: int) -> Any:
    reader = ipc.open_file(file)
    validate_width(source, len(reader.schema))
    row_count = dataset.IpcFileFormat().make_fragment(file).count_rows()
    validate_size(source, CELL_BYTES * row_count * len(reader.schema), stored_bytes)
    batches, decoded_bytes = [], 0
    for batch in map(reader.get_batch, range(reader.num_record_batches)):
        batches.append(batch)
        decoded_bytes += batch.nbytes
        validate_size(source, decoded_bytes, stored_bytes)
    return pyarrow.Table.from_batches(batches, reader.schema)


def _count_decoded_bytes(chunk: Any) -> int:
    if pyarrow.types.is_primitive(chunk.type.value_type):
        return CELL_BYTES * len(chunk)
    lengths = compute.binary_length(chunk.dictionary).take(chunk.indices)
    return int(compute.sum(lengths, min_count=0).as_py())
