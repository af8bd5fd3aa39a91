"""Reading the README and the pages of docs/."""

import re
import shlex
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
API = (ROOT / "docs/api.md").read_text()
SHELLS = ("sh", "bash")
_PARSER = MarkdownIt().enable("table")


@dataclass(frozen=True)
class Snippet:
    line: int
    kind: str  # a fence's language, "indented" or "inline"
    text: str
    heading: str = ""  # of its section
    lead: str = ""  # the paragraph before a block

    @property
    def file(self):
        """The name that a block gives itself in a first line such as `# reward.py`, or None."""
        named = re.match(r"# ([\w/]+\.(py|toml))\n", self.text)
        return named and named[1]


def snippets(markdown):
    """All that is set as code, in order: blocks, and the spans in paragraphs, lists and tables."""
    found, line, heading, lead, in_heading = [], 0, "", "", False
    for token in _PARSER.parse(markdown):
        line = token.map[0] + 1 if token.map else line
        if token.type in ("fence", "code_block"):
            found.append(Snippet(line, token.info if token.markup else "indented", token.content, heading, lead))
            lead = ""
        elif token.type == "inline":
            heading, lead = token.content if in_heading else heading, token.content
            spans = [child.content for child in token.children if child.type == "code_inline"]
            found += [Snippet(line, "inline", span, heading) for span in spans]
        in_heading = token.type == "heading_open"
    return found


def spans(markdown):
    return [snippet.text for snippet in snippets(markdown) if snippet.kind == "inline"]


def python_blocks(markdown, heading):
    return [snippet.text for snippet in snippets(markdown) if (snippet.kind, snippet.heading) == ("python", heading)]


def commands(script):
    """The words of each simple command of some shell code, without redirections or the variables set before it."""
    for line in script.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, runs = True, groupby(lexer, lambda word: word if set(word) <= set("();<>|&") else None)
        redirects = False
        for operator, run in runs:
            words = list(run)
            while words and re.match(r"\w+=", words[0]):
                del words[0]
            if words and not operator and not redirects:
                yield words
            redirects = bool(operator and set(operator) & set("<>"))


def table_rows(markdown, heading):
    """The cells of each row of the tables between that heading and the next, without the tables' own headers."""
    rows, current = [], None
    for previous, token in pairwise(_PARSER.parse(markdown)):
        if previous.type == "heading_open":
            current = token.content
        elif current == heading and (previous.type, token.type) == ("tr_open", "td_open"):
            rows.append([])
        elif current == heading and previous.type == "td_open":
            rows[-1].append(token.content)
    assert rows, f"{heading} has no table"
    return rows
