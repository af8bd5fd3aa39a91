"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text."""

import csv
import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from prime_rl.errors import UserError
from prime_rl.files.row import Row, has_any, numbered_lines, plain_name

logger = logging.getLogger(__name__)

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
