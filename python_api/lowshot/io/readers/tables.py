"""Reads a table of any format, as features or as images: open it, give its columns their roles, and load its rows."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from lowshot.errors import InputError
from lowshot.io.dataset import Dataset, TableOptions
from lowshot.io.image_sets import ImageSet, listing
from lowshot.io.readers.columns import Rows, Table
from lowshot.io.readers.feature_tables import read_feature_table
from lowshot.io.readers.image_tables import read_image_table
from lowshot.io.readers.request import Request
from lowshot.io.readers.roles import LABEL_OPTION, assign_roles
from lowshot.io.readers.text_tables import open_text_table, open_workbook
from lowshot.io.readers.typed_tables import open_json_lines, open_parquet
from lowshot.io.text_files import COMPRESSIONS

_TEXT_ENDINGS = [ending + packing for ending in (".csv", ".tsv", ".tab", ".txt") for packing in ("", *COMPRESSIONS)]
_OPENERS = {
    **dict.fromkeys(_TEXT_ENDINGS, open_text_table),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), open_workbook),
    # Compression is inside a Parquet file, whatever its name says.
    **dict.fromkeys((".parquet", ".pq", ".parquet.gzip", ".parquet.gz", ".parquet.snappy"), open_parquet),
    ".jsonl": open_json_lines,
}
TABLE_ENDINGS = tuple(_OPENERS)


def open_table(path: Path, options: TableOptions) -> Table:
    """The table in a file whose name has one of `TABLE_ENDINGS`."""
    opener = next(opener for ending, opener in _OPENERS.items() if path.name.lower().endswith(ending))
    return opener(path, options)


def _without_empty_rows(rows: Rows, may_skip: bool) -> Rows:
    """Without the rows such as `,,,` of a text table. They are refused unless they may be skipped."""
    if rows.lines is None or any(values.type != "string" and not values.null_count for values in rows.arrow.columns):
        return rows
    # This import takes 50 ms, which a table of plain numbers is spared.
    import pyarrow.compute as pc

    empty = np.arange(len(rows.arrow))
    for values in rows.arrow.columns:
        cells = values if len(empty) == len(values) else values.take(empty)
        is_empty = pc.match_substring_regex(cells, r"^\s*$") if cells.type == "string" else cells.is_null()
        if not pc.any(is_empty).as_py():
            return rows
        empty = empty[is_empty.to_pylist()]
    if not may_skip:
        raise InputError(f"{rows.where(int(empty[0]))} is empty; fill or remove it")
    lines = np.array(rows.lines())
    is_kept = ~np.isin(np.arange(len(lines)), empty)
    notes = [*rows.notes, f"Lines with only empty cells: {listing(lines[empty].tolist())}"]
    return replace(rows, arrow=rows.arrow.filter(is_kept), lines=lines[is_kept].tolist, notes=notes)


def read_table(table: Table, request: Request) -> ImageSet | Dataset:
    """The features or the images of a table, with their labels."""
    roles = assign_roles(table, request)
    if not (roles.images or roles.label) and request.needs_own_labels:
        raise InputError(
            f"has no array or column called 'labels' or 'label'; name the column with {LABEL_OPTION}, or give --labels"
        )
    # Predictions of features must line up with the rows, and so must labels that were given separately.
    rows = _without_empty_rows(table.load(roles.features), may_skip=bool(roles.images) or request.needs_own_labels)
    data = (read_image_table if roles.images else read_feature_table)(table, rows, roles, request)
    label = None if data.labels is None else roles.label
    used = {roles.images, label, *roles.features, *roles.classes}
    return replace(
        data,
        label_column=label.title if label else None,
        ignored_columns=[column.title for column in table.columns if column not in used],
        labels_are_text=table.is_text,
        notes=list(rows.notes),
    )
