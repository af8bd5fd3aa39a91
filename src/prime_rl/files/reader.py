"""The one reader of users' data files."""

import re
from pathlib import Path

from prime_rl.errors import UserError
from prime_rl.files.json_rows import is_a_row, json_rows, looks_like_json
from prime_rl.files.row import Row, has_any
from prime_rl.files.table_rows import looks_like_a_table, table_rows
from prime_rl.files.text import decode, numbered_lines, read_bytes

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
SUFFIXES = {*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".txt"}
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_rows(path: Path, column: str, *alternatives: str) -> list[Row]:
    """Every row, with all its columns. Each must have `column` or one of the alternatives.

    The content decides the format, and then the file's name. In plain text, each line is a row with only `column`.
    """
    columns = (column, *alternatives)
    rows = _rows(read_bytes(path), path, columns)
    for row in rows:
        if not any(name in row for name in columns):
            raise row.lacks(*columns)
    return rows


def _rows(content: bytes, path: Path, columns: tuple[str, ...]) -> list[Row]:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if path.suffix.lower() == ".parquet" or (content.startswith(b"PAR1") and content.endswith(b"PAR1")):
        return _parquet_rows(content, path)
    if content.startswith(_WORKBOOK_MARKS):
        raise UserError(f"{path} is a workbook or an archive. Unpack it, or save the sheet as CSV in UTF-8.")
    text = _without_fence(decode(content, path))
    if looks_like_json(text, columns):
        return json_rows(text, path, columns)
    if suffixes & {".csv", ".tsv"} or looks_like_a_table(text, columns):
        return list(table_rows(text, path, columns, "\t" if ".tsv" in suffixes else ","))
    if suffixes & JSON_SUFFIXES:
        return json_rows(text, path, columns)
    rows = [Row(f"{path}, line {number}", {columns[0]: line}) for number, line in numbered_lines(text)]
    for row in rows:
        if is_a_row(row[columns[0]], columns):
            raise UserError(f"{row.place}: this is a row of JSON, and the first line is plain text. Use one format.")
    return rows[1:] if rows and has_any(rows[0].cells.values(), columns) else rows  # a sheet of one column


def _without_fence(text: str) -> str:
    """Data that was copied from a web page may still be in its Markdown code block. Lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```\w* *(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced and "\n```" not in fenced[2] else text


def _parquet_rows(content: bytes, path: Path) -> list[Row]:
    import pyarrow  # slow to import
    from pyarrow import parquet

    try:
        rows = parquet.ParquetFile(pyarrow.BufferReader(content)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Can't read {path} as parquet: {error}") from error
    return [Row(f"{path}, row {number}", cells, padded=True) for number, cells in enumerate(rows, 1)]
