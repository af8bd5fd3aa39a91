"""The built-in reward functions, with TRL's signature. Each gives 1 or 0, or None for a row with no answer."""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

from prime_rl.errors import UserError
from prime_rl.files.rows import plain_name

__all__ = ["exact_match", "final_answer", "last_number", "math_answer", "regex"]

Completions = Sequence[str | list[dict[str, Any]]]

# Text that was a list or a dict before it was saved. In maths, [1, 2] is an interval and {1, 2} a set.
_SAVED_WITH_QUOTES = re.compile(r"""\[\s*[\[{]?\s*["'].*\]|\{\s*["'].*["']\s*:.*\}""", re.DOTALL)
_SAVED = re.compile(rf"{_SAVED_WITH_QUOTES.pattern}|\[[-+\d.,\s\[\]]*\]", re.DOTALL)

# A hyphen straight after a word or a bracket, as in "3-4", is not a sign. Commas count only between groups of three.
_NUMBER = re.compile(
    r"(?:(?<![\w)}])(?P<sign>[-\N{MINUS SIGN}])[$€£¥]?)?(?:(?<!\d)(?P<whole>\d+) (?=\d+/\d))?"
    r"(?P<value>(?:[1-9]\d{0,2}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?P<exponent>[eE][-+]?\d{1,3}(?!\d))?"
    r"(?:/(?P<divisor>\d+(?:\.\d+)?))?",
    re.ASCII,
)
_PLAIN_NUMBER = re.compile(rf"[+$€£¥]?{_NUMBER.pattern}[%.]?", re.ASCII)
_LATEX_FRACTION = re.compile(
    r"(?P<sign>(?<![\w)}])-\s*)?\\[dt]?frac\s*(?P<top>\{-?\d+(?:\.\d+)?\}|\d)\s*(?P<bottom>\{-?\d+(?:\.\d+)?\}|\d)"
)
_LATEX_UNITS = re.compile(r"\\(?:text|mathrm|mbox)\{[^{}\d]*\}(?:\^(?:\d|\{\d\}))?|\^(?:\\circ|\{\\circ\})|°|\\?%")
# What makes the number beside it only a part of an expression, as in 2^5, x/2, \sqrt{3} or 3\pi.
_OPERATOR_BEFORE = re.compile(r"(?:[\^√/]|\}\{|\\(?:sqrt(?:\[\w+\])?|[dt]?frac|times|cdot|log|ln)|sqrt(?=\())[ {(]*\Z")
_OPERATOR_AFTER = re.compile(r"\}\{|\)?\^|[²³]| ?(?:[π√]|\\(?:pi|sqrt|[dt]?frac|times|cdot)(?![a-z]))")


def final_answer(text: str) -> str | None:
    """What a reply says after its reasoning, or None if it never finished reasoning."""
    rest = text.rpartition("</think>")[2]
    return None if "<think>" in rest else rest


def exact_match(
    completions: Completions, column: str = "answer", ignore_case: bool = False, as_text: bool = False, **columns: Any
) -> list[float | None]:
    """Whether the reply is the answer, apart from the white space around it. `as_text` allows answers like [1, 2]."""

    def plain(text: str) -> str:
        return unicodedata.normalize("NFC", text.casefold() if ignore_case else text)  # macOS may save ü as u and ¨

    return [
        float(plain(reply) in map(plain, answers)) if answers else None
        for reply, answers in _with_answers(completions, column, columns, None if as_text else _SAVED)
    ]


def last_number(
    completions: Completions, column: str = "answer", tolerance: float = 0, **columns: Any
) -> list[float | None]:
    """Whether the reply's last number equals the answer, which is a plain number: 1,000.50 equals 1000.5."""
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < math.inf:
        raise UserError(f"`tolerance` must be a number of 0 or more, and is {tolerance!r:.60}")
    scores: list[float | None] = []
    for reply, answers in _with_answers(completions, column, columns, _SAVED):
        said, wanted = _last_number(reply), [_plain_number(answer, column) for answer in answers]
        is_right = said is not None and any(abs(said - each) <= Fraction(str(tolerance)) for each in wanted)
        scores.append(float(is_right) if answers else None)
    return scores


def math_answer(completions: Completions, column: str = "answer", **columns: Any) -> list[float | None]:
    """Whether the reply's answer is mathematically equal to the right one. Call it on the main thread."""
    return [
        float(_is_equal_in_maths(reply, answers)) if answers else None
        for reply, answers in _with_answers(completions, column, columns, _SAVED_WITH_QUOTES)
    ]


def regex(
    completions: Completions, pattern: str, column: str | None = None, as_text: bool = False, **columns: Any
) -> list[float | None]:
    """Whether the pattern is in the reply. With `column`, its last match, or that one's first group, is the answer."""
    try:
        compiled = re.compile(pattern, re.DOTALL)
    except re.error as error:
        raise UserError(f"the pattern {pattern!r} is not valid: {error}") from error
    texts = _texts(completions, columns)
    matches = [[] if final_answer(text) is None else list(compiled.finditer(text)) for text in texts]
    if column is None:
        return [float(bool(found)) for found in matches]
    said = [_answer_in(found[-1]) if found else "" for found in matches]
    columns.pop("prompts", None)  # `said` is past the reasoning that they may open
    return exact_match(said, column, as_text=as_text, **columns)


BUILT_IN = {function.__name__: function for function in (exact_match, last_number, math_answer, regex)}


def _texts(completions: Completions, columns: Mapping[str, Any]) -> list[str]:
    """Each reply's text. If a text prompt ends by opening the reasoning, its reply begins with that tag."""
    texts = [each if isinstance(each, str) else each[-1].get("content") or "" for each in completions]
    for index, prompt in enumerate(columns.get("prompts") or ()):
        if isinstance(prompt, str) and prompt.rstrip().endswith("<think>"):
            texts[index] = "<think>" + texts[index]
    return texts


def _answer_in(match: re.Match[str]) -> str:
    """The pattern sees the whole reply, since it may look for the end of the reasoning."""
    group, reasoning = min(1, match.re.groups), len(match.string) - len(final_answer(match.string) or "")
    return match[group] if match.end(group) > reasoning else ""


def _with_answers(
    completions: Completions, column: str, columns: Mapping[str, Any], saved: re.Pattern[str] | None
) -> Iterator[tuple[str, list[str]]]:
    """Each reply without its reasoning, and its right answers. A cell whose text matches `saved` is refused."""
    if (name := column_of(column, list(columns))) is None:
        raise UserError(f"there is no column {column!r}, only: {', '.join(columns):.200}")
    keys = column.split(".")[name.count(".") + 1 :]
    for text, cell in zip(_texts(completions, columns), columns[name], strict=True):
        yield (final_answer(text) or "").strip(), _answers(_nested(cell, name, keys), column, saved)


def column_of(path: str, columns: Sequence[str]) -> str | None:
    """The column that a path such as `reward_model.ground_truth` begins with. A column's own name may have dots."""
    names = {plain_name(name): name for name in columns} | {name: name for name in columns}
    while path and not (path in names or plain_name(path) in names):
        path = path.rpartition(".")[0]
    return names.get(path, names.get(plain_name(path))) if path else None


def _nested(cell: Any, path: str, keys: Sequence[str]) -> Any:
    for key in keys:
        if _is_missing(cell):
            return None
        if not isinstance(cell, Mapping):
            advice = f'. To read that text as JSON, add "{path}" to `data.json_columns`' * isinstance(cell, str)
            raise UserError(f"{path!r} must be a dict with the key {key!r}, and is {cell!r:.60}{advice}")
        if key not in cell:
            raise UserError(f"{path!r} has no key {key!r}, only: {', '.join(map(str, cell)):.200}")
        cell, path = cell[key], f"{path}.{key}"
    return cell


def _answers(cell: Any, column: str, saved: re.Pattern[str] | None) -> list[str]:
    """The texts that a cell accepts: it holds one answer, or a list of them."""
    cell = cell.tolist() if hasattr(cell, "tolist") else cell  # as pandas and NumPy give it
    holds = f"the column {column!r} holds {cell!r:.80}"
    if isinstance(cell, Mapping):
        paths = ", ".join(f'"{column}.{key}"' for key in cell)
        raise UserError(f"{holds}, which is a dict. Set `kwargs.column` to the answer in it: {paths:.200}")
    if isinstance(cell, str) and saved and saved.fullmatch(cell.strip()):
        raise UserError(
            f"{holds}, which is text that looks like a list or a dict. To read it as one, name the column in "
            "`data.json_columns`. If a reply should be that very text, use `exact_match` with `kwargs.as_text = true`"
        )
    answers = [each for each in (cell if isinstance(cell, list | tuple) else [cell]) if not _is_missing(each)]
    if any(isinstance(each, Mapping | list | tuple | bytes) for each in answers):
        raise UserError(f"{holds}, and each right answer must be text or a number")
    whole = [int(each) for each in answers if isinstance(each, float) and each.is_integer()]  # pandas makes 4 into 4.0
    return [str(each).strip() for each in (*answers, *whole)]


def _is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value)) or not str(value).strip()


def _stated(answer: str) -> str:
    """GSM8K's answers are worked solutions that end with `#### 72`."""
    return answer.rpartition("####")[2].strip()


def _plain_number(answer: str, column: str) -> Fraction:
    if (match := _PLAIN_NUMBER.fullmatch(_stated(answer))) and (value := _value(match)) is not None:
        return value
    raise UserError(
        f"the column {column!r} must hold a number, written like 1234.5 or 1/2, and holds {answer!r:.60}. "
        "For LaTeX and other expressions, use the reward `math_answer`"
    )


def _last_number(reply: str) -> Fraction | None:
    """None if there is none, or if the last digits are only a part of an expression."""
    text = _with_plain_numbers(reply)
    if not (matches := list(_NUMBER.finditer(text))):
        return None
    before, after = text[: matches[-1].start()], text[matches[-1].end() :]
    if _OPERATOR_BEFORE.search(before[-40:]) or _OPERATOR_AFTER.match(after):
        return None
    _, box, inside = before.rpartition("\\boxed{")
    if box and inside.count("{") >= inside.count("}"):  # a box holds the number alone, or as in "x = 5 apples"
        alone = not inside.rpartition("=")[2].strip(" \n+$€£¥") and re.match(r"(?: +[^\W\d]{2,})*[\s.]*\}", after)
        return _value(matches[-1]) if alone else None
    return _value(matches[-1])


def _with_plain_numbers(text: str) -> str:
    """LaTeX's ways to write a number, such as 1{,}250, \\frac{1}{2} and 5\\text{ cm}, as they are typed elsewhere."""

    def fraction(match: re.Match[str]) -> str:
        sign = "-" * (match[0].count("-") % 2)
        space = " " * match.string[match.start() - 1 : match.start()].isdigit()  # one and a half, not eleven halves
        return f"{space}{sign}{match['top'].strip('{-}')}/{match['bottom'].strip('{-}')}"

    text = re.sub(r"(?<=\d)(?:\{,\} ?|,\\! ?|\\,|[\xa0\u2009\u202f])(?=\d{3}(?!\d))", ",", text)
    text = re.sub(r"(?<=\d)\{,\}(?=\d)", ".", text)
    text = _LATEX_FRACTION.sub(fraction, _LATEX_UNITS.sub("", text))
    text = re.sub(r"\\(?:text|math)[a-z]*\{([^{}]*)\}", r"\1", text)
    return re.sub(r"\\[ ,;!]|~", " ", text).replace("\\$", "$")


def _value(number: re.Match[str]) -> Fraction | None:
    digits = number["whole"] or "0", number["value"].replace(",", "") + (number["exponent"] or ""), number["divisor"]
    whole, top, bottom = (Fraction(Decimal(each or 1)) for each in digits)  # int takes only 4,300 digits
    return (-1 if number["sign"] else 1) * (whole + top / bottom) if bottom else None


def _is_equal_in_maths(reply: str, answers: list[str]) -> bool:
    boxed = list(map(_boxed, answers))
    if not reply:
        return False
    from math_verify import parse, verify  # it imports SymPy, which takes a second

    said = parse(_with_latex_marked(reply), extraction_mode="first_match")  # never an earlier guess
    return any(verify(parse(answer, extraction_mode="first_match"), said) for answer in boxed)


def _boxed(answer: str) -> str:
    """math-verify would take only the first number of an answer that is not marked as LaTeX."""
    if "\\boxed" in (answer := _stated(answer)):
        return answer
    if re.search(r"\d", answer) and re.search(r"(?<![\\\w])(?:[A-Za-z]{2,} ){3}", _LATEX_UNITS.sub("", answer)):
        raise UserError(f"the answer {answer!r:.60} is a sentence. Give the result alone, or put it in `\\boxed{{}}`")
    if re.fullmatch(r"[A-Za-z ]{4,}", answer):  # as a product of letters, it would equal its anagrams
        return f"\\boxed{{\\text{{{answer}}}}}"
    answer = re.sub(r"(?<!\\)\$|\\[()]", "", answer)
    if re.fullmatch(r"-?\d(\.\d+)?e[-+]\d\d", answer):  # as Python prints a float; in LaTeX, e is Euler's number
        answer = f"{Decimal(answer):f}"
    return f"\\boxed{{{answer}}}"


def _with_latex_marked(reply: str) -> str:
    """Unmarked, 2\\sqrt{3} and 2x would be read as 2."""
    reply = re.sub(r"(?<![\w)])\*\*|\*\*(?![\w(])|</?answer>|####", " ", reply).strip()  # bold, but not a power
    if re.search(r"\\boxed|\$|\\[(\[]", reply):
        return reply
    if not re.search(r"(?<![\\{\w])[^\W\d]{2,}", reply):  # it has no words
        return f"\\boxed{{{reply.removesuffix('.')}}}"
    return re.sub(r"(?<!\S)(?=\S*\\)(\S+?)(?=[.,]?(?!\S))", r"$\1$", reply)
