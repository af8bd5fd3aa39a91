"""The reward functions that a config can name with one word. Each gives 1 or 0, or None for a row with no answer."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from prime_rl.errors import UserError

Completions = Sequence[str | list[dict[str, Any]]]

# A hyphen straight after a word or a bracket, as in "3-4", is not a sign. Commas count only between groups of three.
_NUMBER = re.compile(
    r"(?:(?<![\w)])(?P<sign>[-\N{MINUS SIGN}])\$?)?"
    r"(?P<value>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
    r"(?:/(?P<divisor>[1-9]\d*))?",
    re.ASCII,
)


def exact_match(
    completions: Completions, column: str = "answer", ignore_case: bool = False, **columns: Any
) -> list[float | None]:
    """Whether the reply is the answer, apart from the white space around it."""
    plain = (lambda text: text.strip().casefold()) if ignore_case else str.strip
    return [
        float(plain(reply) in map(plain, answers)) if answers else None
        for reply, answers in _with_answers(completions, column, columns)
    ]


def last_number(
    completions: Completions, column: str = "answer", tolerance: float = 0, **columns: Any
) -> list[float | None]:
    """Whether the reply's last number is the answer's last number, by value: 1,000.50 equals 1000.5."""
    scores: list[float | None] = []
    for reply, answers in _with_answers(completions, column, columns):
        said, wanted = _last_number(reply), [n for answer in answers if (n := _last_number(answer)) is not None]
        if len(wanted) < len(answers) or any(map(_ends_unclearly, answers)):
            found = f"{', '.join(answers)!r:.60}"
            raise UserError(f"the column {column!r} must hold a number, written like 1234.5 or 1/2, and holds {found}")
        is_right = said is not None and any(abs(said - each) <= Fraction(str(tolerance)) for each in wanted)
        scores.append(float(is_right) if answers else None)
    return scores


def regex(completions: Completions, pattern: str, column: str | None = None, **columns: Any) -> list[float | None]:
    """Whether the pattern is in the reply. With `column`, its last match, or that one's first group, is the answer."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UserError(f"the pattern {pattern!r} is not valid: {error}") from error
    matches = [list(compiled.finditer(_text(completion))) for completion in completions]
    if column is None:
        return [float(bool(found)) for found in matches]
    said = [_answer_in(found[-1]) if found else "" for found in matches]
    return exact_match(said, column, **columns)


COMMON_REWARDS = {function.__name__: function for function in (exact_match, last_number, regex)}


def _with_answers(completions: Completions, column: str, columns: Mapping[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """Each reply without its reasoning, and its right answers: a cell may hold a list of them."""
    for completion, cell in zip(completions, columns[column], strict=True):
        answers = [str(each) for each in (cell if isinstance(cell, list) else [cell]) if not _is_missing(each)]
        yield _without_reasoning(_text(completion)), answers


def _without_reasoning(text: str) -> str:
    """The template may have opened the reasoning, and a reply that was cut off may never have closed it."""
    rest = text.rpartition("</think>")[2]
    return "" if rest.lstrip().startswith("<think>") else rest


def _answer_in(match: re.Match[str]) -> str:
    """The pattern sees the whole reply, since it may look for the end of the reasoning."""
    group, reasoning = min(1, match.re.groups), len(match.string) - len(_without_reasoning(match.string))
    return match[group] if match.end(group) > reasoning else ""


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()


def _text(completion: str | list[dict[str, Any]]) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def _ends_unclearly(text: str) -> bool:
    """Whether its last number is only the end of one, as in 1,5 or 1 000 or LaTeX's fractions and powers."""
    before = text[: list(_NUMBER.finditer(text))[-1].start()]
    return bool(re.search(r"(\d([,.']|[^\S\n])|\}\{|\^\{?)\Z", before))


def _last_number(text: str) -> Fraction | None:
    if not (matches := list(_NUMBER.finditer(text))):
        return None
    last = matches[-1]  # Decimal takes any number of digits, and int doesn't
    value = Fraction(Decimal(last["value"].replace(",", "") + (last["exponent"] or "")))
    return (-value if last["sign"] else value) / Fraction(Decimal(last["divisor"] or 1))
