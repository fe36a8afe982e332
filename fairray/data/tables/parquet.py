"""Parquet, of which only the columns that may be needed are read."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fairray.data.tables.grid import Grid, check_expansion, expansion_limit
from fairray.data.tables.header import Wanted
from fairray.errors import UserError, quoted

# Even an empty cell has an offset.
CELL_BYTES = 8


def read_parquet(path: Path, source: Path | pa.Buffer, wanted: Wanted) -> Grid:
    """`source` is the file, or what it unpacks to."""
    try:
        file = pq.ParquetFile(source, page_checksum_verification=True)
        schema = file.schema_arrow
        named = {schema.names[place] for place in wanted.locate(path, schema.names).values()}
        nested = [field.name for field in schema if pa.types.is_nested(field.type)]
        if wanted.names and (bad := named & set(nested)):
            raise UserError(f"{path}: column {min(bad)} holds lists or records; give each row one value")
        # Unless they are named, bytes are images and floats are features, which are large.
        bulky = {f.name for f in schema if f.type in (pa.binary(), pa.large_binary(), pa.float32())} - named
        titles = [title for title in schema.names if title not in {*nested, *bulky}]
        for size in accumulate(_unpacked_sizes(source, file, titles, expansion_limit(path))):
            check_expansion(path, size)
        return Grid(file.read(titles), np.arange(file.metadata.num_rows) + 1)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path}: cannot read this Parquet file: {quoted(error)}") from None


def _unpacked_sizes(
    source: Path | pa.Buffer, file: pq.ParquetFile, titles: list[str], limit: int
) -> Iterator[int]:
    """In small steps. The sizes that a file states count a repeated cell, or start of one, only once."""
    yield file.metadata.num_rows * len(titles) * CELL_BYTES
    for group in range(file.num_row_groups):
        for chunk in map(file.metadata.row_group(group).column, range(len(file.schema))):
            if (title := chunk.path_in_schema) not in titles:
                continue
            yield (stated := chunk.total_uncompressed_size)
            if "DELTA_BYTE_ARRAY" in chunk.encodings:
                # No cell is longer than its chunk. Arrow's buffer doubles and is copied as it grows.
                batches = file.iter_batches(max(1, limit // 4 // stated), [group], [title])
                yield from (batch.nbytes for batch in batches)
            elif chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page:
                coded = pq.ParquetFile(source, read_dictionary=[title]).read_row_group(group, [title])
                for cells in coded.column(0).chunks:
                    if pa.types.is_dictionary(cells.type):
                        yield pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0
