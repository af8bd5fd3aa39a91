"""The one reader of users' data files."""

import re
from collections.abc import Sequence
from pathlib import Path

from prime_rl.errors import UserError
from prime_rl.files.json_rows import json_rows
from prime_rl.files.row import Row, has_any, numbered_lines
from prime_rl.files.table_rows import looks_like_a_table, table_rows
from prime_rl.files.text import decode, read_bytes

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
SUFFIXES = {*JSON_SUFFIXES, ".csv", ".tsv", ".parquet", ".txt"}
_WORKBOOK_MARKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CODE_BLOCK = re.compile(r"(\s*)```\w* *(\n.*\n)```\s*", re.DOTALL)
# The first line is a bracket alone, or starts and ends as JSON does. A question that begins with some JSON is text.
_JSON_START = re.compile(r'\s*(\[ *\{|\[|\{)( *".*[\[\]{},])?[ \t]*$', re.MULTILINE)


def read_rows(path: Path, column: str, *alternatives: str) -> list[Row]:
    """Read every row, with all its columns. Each must have `column` or one of the alternatives.

    The content decides the format, and then the file's name. In plain text, each line is a row with only `column`.
    """
    columns = (column, *alternatives)
    rows = _parse_rows(read_bytes(path), path, columns)
    for row in rows:
        if not any(name in row for name in columns):
            raise row.lacks(*columns)
    return rows


def _parse_rows(content: bytes, path: Path, columns: Sequence[str]) -> list[Row]:
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if path.suffix.lower() == ".parquet" or (content.startswith(b"PAR1") and content.endswith(b"PAR1")):
        return _parquet_rows(content, path)
    if content.startswith(_WORKBOOK_MARKS):
        raise UserError(f"{path} is a workbook or an archive. Unpack it, or save the sheet as CSV in UTF-8.")
    text = decode(content, path).replace("\n\ufeff", "\n")  # files that were joined keep a byte-order mark each
    if (block := _CODE_BLOCK.fullmatch(text)) and "\n```" not in block[2]:
        text = block[1] + block[2]  # lines keep their numbers
    if _JSON_START.match(text):
        return json_rows(text, path, columns)
    if suffixes & {".csv", ".tsv"} or looks_like_a_table(text, columns):
        return list(table_rows(text, path, columns, "\t" if ".tsv" in suffixes else ","))
    return json_rows(text, path, columns) if suffixes & JSON_SUFFIXES else _text_rows(text, path, columns)


def _text_rows(text: str, path: Path, columns: Sequence[str]) -> list[Row]:
    rows = []
    for number, line in numbered_lines(text):
        if line.lstrip().startswith("{") and has_any(re.findall(r'"([^"]*)" *:', line), columns):
            raise UserError(f"{path}, line {number}: this is a row of JSON among plain text. Use one format.")
        rows.append(Row(f"{path}, line {number}", {columns[0]: line.strip()}))
    return rows[1:] if rows and has_any(rows[0].cells.values(), columns) else rows  # a sheet of one column


def _parquet_rows(content: bytes, path: Path) -> list[Row]:
    import pyarrow  # slow to import
    from pyarrow import parquet

    try:
        rows = parquet.ParquetFile(pyarrow.BufferReader(content)).read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Can't read {path} as parquet: {error}") from error
    return [Row(f"{path}, row {number}", cells, padded=True) for number, cells in enumerate(rows, 1)]
