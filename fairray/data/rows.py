"""For tables whose rows are not images: several images in a row, or several rows for an image or subject."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from fairray.config.data import Data
from fairray.data.groups import Groups
from fairray.data.splits import disagree
from fairray.data.tables.columns import canonical_codes, fill_template, known_codes, template_columns
from fairray.data.tables.missing import missing_among
from fairray.data.tables.spelling import has_word
from fairray.data.tables.table import InputTable
from fairray.data.tables.title_rows import IMAGE_ENDINGS

MERGED = "repeat of an image, merged into its first row"
SAMPLED_ROWS = 1000
NO_PHOTOGRAPHS = r"masks?|seg\w*|thumb\w*|overlay|annotations?|roi|gt|url|link"


def with_a_row_per_image(table: InputTable, data: Data) -> tuple[InputTable, np.ndarray]:
    """The table with the column `data.image_title`, and for each new row, the place of the old one."""
    names = [fill_template(template, table.cells) for template in data.image_templates]
    if len(names) == 1:
        cells = table.cells.assign(**{data.image_title: names[0]})
        return replace(table, cells=cells), np.arange(len(cells))
    known = np.column_stack([_is_filled(table.cells, template) for template in data.image_templates])
    # A row with no image stays, to be counted as a bad one.
    known[:, 0] |= ~known.any(axis=1)
    rows, columns = np.nonzero(known)
    images = pd.concat(names).array.take(columns * len(known) + rows)
    table.warnings.append(f"The table's {len(known):,} rows count as {len(rows):,}, one for each image.")
    return replace(table, cells=table.cells.iloc[rows].assign(**{data.image_title: images})), rows


def _is_filled(cells: pd.DataFrame, template: str) -> np.ndarray:
    return np.all([known_codes(cells[column])[0] >= 0 for column in template_columns(template)], axis=0)


def names_images(cells: pd.Series) -> bool:
    names = cells[cells != ""].head(SAMPLED_ROWS).str.lower()
    return 2 * names.str.endswith(IMAGE_ENDINGS).sum() > (~names.isin(["na", "nan", "null"])).sum()


def further_images(cells: pd.DataFrame, used: pd.Series) -> list[str]:
    """The columns that name other images than those `used`; a file's name in another folder is no other."""

    def stems(names: pd.Series) -> pd.Series:
        return names[names != ""].str.replace(r"^.*[/\\]|\.\w+$", "", regex=True)

    found = [of for of in cells if not has_word(of, NO_PHOTOGRAPHS) and names_images(cells[of])]
    known = set(stems(used).tolist()) if found else set()
    return [of for of in found if stems(cells[of]).astype(object).isin(known).mean() < 0.5]


def filled_by_subject(cells: pd.Series, subjects: pd.Series, also_missing: Sequence[str] = ()) -> pd.Series:
    """A missing cell takes the value of its subject's other rows, if they agree."""
    ids, (codes, keys) = known_codes(subjects)[0], canonical_codes(cells)
    codes = np.where(keys.isin(missing_among(str(cells.name), keys, also_missing))[codes], -1, codes)
    giving = np.flatnonzero((ids >= 0) & (codes >= 0) & ~disagree(ids, codes))
    source = np.full(len(ids) + 1, -1)
    source[ids[giving]] = giving
    rows = np.where((codes < 0) & (source[ids] >= 0), source[ids], np.arange(len(cells)))
    return cells.iloc[rows].set_axis(cells.index)


def merged(votes: Groups, images: np.ndarray, rule: str, readers: np.ndarray | None = None) -> Groups:
    """For each row, what its image's rows say together. A missing value has no vote, and a tie is missing."""
    voters = np.arange(len(images)) if readers is None else readers
    cast = pd.DataFrame({"image": images, "voter": voters, "code": votes.codes})[votes.codes >= 0]
    if len(votes.names) == 2:
        # A reader who marks a finding in one box has seen it, whatever the other boxes show.
        within = ["image"] if rule == "any" else ["image", "voter"]
        cast = cast.assign(code=cast.groupby(within).code.transform("max"))
    counts = cast.drop_duplicates().groupby(["image", "code"]).size()
    winners = counts[counts == counts.groupby("image").transform("max")].index.to_frame(index=False)
    codes = winners.drop_duplicates("image", keep=False).set_index("image").code
    return Groups(codes.reindex(images, fill_value=-1).to_numpy(), votes.names)
