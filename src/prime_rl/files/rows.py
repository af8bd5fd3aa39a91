"""The one reader of users' data files: JSON, CSV and TSV as spreadsheets save them, plain text and parquet."""

import ast
import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from prime_rl.errors import UserError
from prime_rl.files.text import decode, read_bytes, require_whole_characters

logger = logging.getLogger(__name__)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Normalise a column's name: `Final answer`, `final-answer` and ` final_answer ` give the same."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def has_any(names: Iterable[str], columns: Iterable[str]) -> bool:
    return not set(map(plain_name, columns)).isdisjoint(map(plain_name, names))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    return ((number, line.rstrip("\n")) for number, line in enumerate(io.StringIO(text), 1) if line.strip())


@dataclass(frozen=True)
class Row:
    """`cells` has every column, under the file's own names. Looking one up ignores case, padding and separators."""

    place: str  # such as "sums.csv, line 3"
    cells: dict[str, Any]
    padded: bool = False  # it is from Arrow, which gives an object the keys of other rows too, as nulls

    def __contains__(self, column: str) -> bool:
        return self.name_of(column) is not None

    def __getitem__(self, column: str) -> Any:
        if (name := self.name_of(column)) is None:
            raise self.lacks(column)
        return self.cells[name]

    def get(self, column: str) -> Any:
        return None if (name := self.name_of(column)) is None else self.cells[name]

    def text(self, column: str) -> str:
        """Return a cell's text, and refuse one that is blank or not text."""
        value = self[column]
        if not isinstance(value, str) or not value.strip():
            raise UserError(f"{self.place}: {column!r} must be text that is not blank, and is {value!r:.60}.")
        require_whole_characters(value, self.place)
        return value

    def parsed(self, column: str) -> Any:
        """Parse a cell as JSON, or as a Python literal, which is how pandas saves a list, a dict or a truth value."""
        text = self[column].strip()
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            if text.startswith(("[", "{")) or text in ("True", "False"):
                with suppress(ValueError, TypeError, SyntaxError, RecursionError):
                    return ast.literal_eval(text)
            raise UserError(f"{self.place}: {column!r} is read as JSON, and {text!r:.60} isn't ({error}).") from error

    def lacks(self, *columns: str) -> UserError:
        found = ", ".join(self.cells) or "none"
        return UserError(f"{self.place}: there is no column {' or '.join(map(repr, columns))}; it has {found:.200}.")

    def name_of(self, column: str) -> str | None:
        if column in self.cells:
            return column
        names = [name for name in self.cells if plain_name(name) == plain_name(column)]
        if len(names) > 1:
            raise UserError(f"{self.place}: both {names[0]!r} and {names[1]!r} could be {column!r}. Rename one.")
        return names[0] if names else None


_VALUE_START = re.compile(r"[^\s,]")


def json_rows(text: str, path: Path, columns: Sequence[str]) -> list[Row]:
    """Make a row of each object, and of each string a row with only the first of `columns`."""
    values = list(_json_values(text, path))
    if len(values) == 1 and (items := _wrapped_rows(values[0][1], columns)):
        values = [(f"{path}, item {number}", item) for number, item in enumerate(items, 1)]
    rows = []
    for place, value in values:
        if not isinstance(value, dict | str):
            raise UserError(f"{place}: expected an object with the key {columns[0]!r}, and found {value!r:.60}.")
        rows.append(Row(place, value if isinstance(value, dict) else {columns[0]: value}))
    return rows


def _json_values(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each value with the line that it starts on. If the file is one array, those are its items."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_refuse_repeated_keys), 1, 0, 0
    if re.match(r"\s*\[", text) and text.rstrip().endswith("]") and not re.search(r"\]\s*\n\s*\[", text):
        text, end = text.rstrip()[:-1], text.index("[") + 1
    while value_start := _VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, value_start.start()), value_start.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{path}, line {line}: not valid JSON at {text[start : start + 40]!r} ({error})."
            ) from error
        yield f"{path}, line {line}", value


def _refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs) and any(value != found[key] for key, value in pairs):
        raise ValueError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is there twice")
    return found


def _wrapped_rows(value: Any, columns: Sequence[str]) -> list[Any] | None:
    """Find the rows of a file such as {"version": 1, "data": [...]}, if only one key can be meant."""
    if not isinstance(value, dict):
        return None
    lists = {
        key: items
        for key, items in value.items()
        if isinstance(items, list) and items and isinstance(items[0], dict) and has_any(items[0], columns)
    }
    is_a_row = has_any(value.keys() - lists.keys(), columns)
    return next(iter(lists.values())) if len(lists) == 1 and not is_a_row else None


DELIMITERS = ",;\t|"
MAX_TITLE_ROWS = 20
_SEP_LINE = re.compile(r'\s*"?sep=(.)"?[,;\t ]*$', re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]
    titles: int  # lines above it that hold something

    @property
    def width(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def looks_like_a_table(text: str, columns: Sequence[str]) -> bool:
    """Whether it has a header near its top. A sentence that only begins with a column's name does not count."""
    lines = [line for _, line in islice(numbered_lines(text), 2)]
    if len(lines) < 2 or _SEP_LINE.match(lines[0]):
        return len(lines) == 2
    if (header := _find_header(text, columns, DELIMITERS)) is None or header.width < 2:
        return False
    below = [line for _, line in islice(numbered_lines(text), header.titles + 1, 2 * MAX_TITLE_ROWS)]
    return any(below) and 2 * sum(header.delimiter in line for line in below) >= len(below)


def table_rows(text: str, path: Path, columns: Sequence[str], usual_delimiter: str) -> Iterator[Row]:
    """Yield a row for each record below the header."""
    header = _find_header(text, columns, usual_delimiter + DELIMITERS)
    if header is None:
        for line, content in islice(numbered_lines(text), 1):
            wanted = " or ".join(map(repr, columns))
            raise UserError(
                f"{path}, line {line}: there is no column {wanted} in {content!r:.200}. "
                "The table needs a header that names it, or set the column's name in the config (`data.prompt_column`)."
            )
        return
    if header.titles:
        logger.warning("%s: the header is on line %d, and the lines above it are left out.", path, header.line)
    names = _column_names(header, f"{path}, line {header.line}")
    short = []
    for line, cells in _csv_records(text, header, path):
        place, is_short = f"{path}, line {line}", len(cells) < len(names)
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells or list(map(plain_name, cells)) == list(map(plain_name, header.cells[: len(names)])):
            continue  # files that were joined keep a header each
        if len(cells) > len(names):
            raise UserError(
                f"{place}: there are {len(cells)} values, and the header has {len(names)}. "
                f"Put a value that holds {header.delimiter!r} in double quotes."
            )
        if is_short:
            short.append(line)
        yield Row(place, dict(zip(names, cells + [""] * (len(names) - len(cells)), strict=True)))
    if short:  # some programs leave out a row's last empty cells, but a footer or a broken line looks the same
        logger.warning(
            "%s, line %d: fewer values than the header has (%d such rows). The missing cells are read as empty.",
            *(path, short[0], len(short)),
        )


def _find_header(text: str, columns: Sequence[str], delimiters: str) -> _Header | None:
    """Find the first line that names one of `columns`, and the delimiter that splits it into the most names."""
    lines = list(islice(numbered_lines(text), MAX_TITLE_ROWS + 1))
    if lines and (declared := _SEP_LINE.match(lines[0][1])):
        delimiters, lines = declared[1], lines[1:]
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lone_name = None  # it is the sheet's title if the next line is a header, and otherwise the only column
    for titles, (line, content) in enumerate(each for each in lines if each[1].strip(f'{delimiters}" ')):
        splits = {each: next(csv.reader([content], delimiter=each, skipinitialspace=True)) for each in delimiters}
        headers = [_Header(line, each, cells, titles) for each, cells in splits.items() if has_any(cells, columns)]
        header = max(headers, key=lambda each: (each.width, len(each.cells)), default=None)
        if header and header.width > 1:
            return header
        if lone_name:
            break
        lone_name = header
    return lone_name


def _column_names(header: _Header, place: str) -> list[str]:
    """Name the columns. One with no name, such as the index that pandas writes, is called by its number."""
    names = [cell.strip() for cell in header.cells]
    while not names[-1]:
        names.pop()
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise UserError(f"{place}: two columns are named {repeated!r}. Rename one.")
    return [name or f"column {number}" for number, name in enumerate(names, 1)]


def _csv_records(text: str, header: _Header, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield the records below the header, each with the line that it starts on."""
    lines = islice(io.StringIO(text), header.line - 1, None)
    is_padded = f"{header.delimiter} " in next(lines)  # then the spaces are layout, and no part of a cell
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_padded, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + 1 + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: a quoted value doesn't end where it should ({error}). "
            'Put the whole value in double quotes, and write each " inside it twice.'
        ) from error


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
