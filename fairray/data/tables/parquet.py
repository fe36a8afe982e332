"""Parquet, of which only the columns that may be needed are read."""

from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from fairray.data.expansion import check_expansion, expansion_limit
from fairray.data.images.embedded import image_columns
from fairray.data.tables.grid import Grid
from fairray.data.tables.header import Wanted, matches
from fairray.errors import UserError, quoted

# Even an empty cell has an offset.
CELL_BYTES = 8


def read_parquet(path: Path, source: Path | pa.Buffer, wanted: Wanted, prefix: str = "") -> Grid:
    """`source` is the file, or what it unpacks to. An image in a cell gives way to `prefix` and its name."""
    try:
        file = pq.ParquetFile(source, page_checksum_verification=True)
        schema, images = file.schema_arrow, image_columns(path)
        named = {
            schema.names[at] for name in wanted.names or schema.names for at in matches(name, schema.names)
        }
        paths = [leaf.path for leaf in file.schema if leaf.path.removesuffix(".path") in schema.names]
        paths = [leaf for leaf in paths if leaf not in schema.names]
        nested = {field.name for field in schema if pa.types.is_nested(field.type)}
        if wanted.names and (bad := named & nested - {*images, *(of.removesuffix(".path") for of in paths)}):
            raise UserError(f"{path}: column {min(bad)} holds lists or records; give each row one value")
        # Unless they are named, bytes and floats are features, which are large.
        bulky = {f.name for f in schema if f.type in (pa.binary(), pa.large_binary(), pa.float32())}
        unread = {*nested, *images, *(bulky - named)}
        titles = [*(title for title in schema.names if title not in unread), *paths]
        for size in accumulate(_unpacked_sizes(source, file, titles, expansion_limit(path))):
            check_expansion(path, size)
        columns, numbers = file.read(titles).flatten(), np.arange(file.metadata.num_rows) + 1
        # A record that lacks the bytes names a file.
        cells = {leaf.removesuffix(".path"): columns[leaf] for leaf in paths}
        cells |= {of: pa.array([f"{prefix}{of}/{n}" for n in numbers], pa.string()) for of in images}
        return Grid(pa.table([*cells.values(), *columns.columns], [*cells, *columns.column_names]), numbers)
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
