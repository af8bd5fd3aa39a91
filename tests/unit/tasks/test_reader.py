import gzip
import json

import pyarrow
import pytest
from pyarrow import parquet

from prime_rl.errors import UserError
from prime_rl.files.rows import read_rows

ROWS = [{"prompt": "café, please", "answer": "007"}, {"prompt": 'say "hi";\ntwice', "answer": ""}]
CSV = 'prompt,answer\n"café, please",007\n"say ""hi"";\ntwice",\n'
SEMICOLONS = 'prompt;answer\ncafé, please;007\n"say ""hi"";\ntwice";\n'
TSV = 'prompt\tanswer\ncafé, please\t007\n"say ""hi"";\ntwice"\t\n'
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)

ORDINARY = {
    "clean.csv": CSV,
    "semicolons.csv": SEMICOLONS,
    "declared.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": TSV,
    "tabs.csv": TSV,
    "unicode text.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "marked.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.csv": CSV.encode("utf-16"),
    "blank rows.csv": "\n,\n" + CSV.replace("007\n", "007\n\n,,\n") + ",\n",
    "trailing cells.csv": CSV.replace("007", "007,,"),
    "trailing header.csv": CSV.replace("answer", "answer,,"),
    "short.csv": CSV.replace('twice",', 'twice"'),
    "titles.csv": "Riddles; second set\nSaved by,Sales\n\n" + CSV,
    "titles.txt": "Riddles\n" + TSV,
    "titled as its column.csv": "Prompt;\n" + SEMICOLONS,
    "header.csv": CSV.replace("prompt,answer", " Prompt ,ANSWER"),
    "padded.csv": CSV.replace("prompt,", "prompt, ").replace(",007", ", 007"),
    "joined.csv": CSV.replace("007\n", "007\n\ufeffprompt,answer\n"),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "fenced.jsonl": f"```\n{LINES}```",
    "clean.jsonl": LINES,
    "prompts.jsonl.txt": LINES,
    "lines.txt": LINES,
    "lines.json": LINES,
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "array.txt": json.dumps(ROWS, indent=2),
    "array.json": json.dumps(ROWS),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "tags": [{"name": "a"}], "data": ROWS}, indent=2),
}


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(tmp_path / name, "prompt")


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_file_gives_the_clean_files_rows(name, tmp_path):
    rows = read(tmp_path, name, ORDINARY[name])
    assert [{column: row[column] for column in ("prompt", "answer")} for row in rows] == ROWS
    assert {len(row.cells) for row in rows} == {2}


def test_titles_and_short_rows_are_never_passed_over_in_silence(tmp_path, caplog):
    read(tmp_path, "a.csv", CSV)
    assert not caplog.text
    read(tmp_path, "a.csv", f"Riddles\n{CSV}2 rows in all\n")
    assert "the header is on line 2" in caplog.text
    assert "line 6: fewer values" in caplog.text


def test_parquet(tmp_path):
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert [row.cells for row in read_rows(tmp_path / "rows.parquet", "prompt")] == ROWS


@pytest.mark.parametrize(
    ("name", "content", "prompts"),
    [
        ("a.txt", '{"a": 1} is what?\n[1, 2]\n007', ['{"a": 1} is what?', "[1, 2]", "007"]),
        ("a.txt", "prompt, then answer\nplease", ["prompt, then answer", "please"]),
        ("a.txt", "Prompt\nhello, you", ["hello, you"]),
        ("a.json", '["007", "b"]', ["007", "b"]),
        ("a.csv", "prompt\na; b\nNA", ["a; b", "NA"]),
        ("a.csv", ",prompt\n0,a\n1,b", ["a", "b"]),
        ("a.csv", "prompt\n" + "a" * 200_000, ["a" * 200_000]),
    ],
    ids=range(7),
)
def test_text_stays_text(name, content, prompts, tmp_path):
    assert [row["prompt"] for row in read(tmp_path, name, content)] == prompts


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [("a.csv", "Title\n" + CSV + "\nlast,1", [3, 4, 7]), ("a.json", json.dumps(ROWS, indent=1), [2, 6])],
)
def test_a_rows_place_is_the_line_that_it_starts_on(name, content, lines, tmp_path):
    assert [row.place for row in read(tmp_path, name, content)] == [f"{tmp_path / name}, line {n}" for n in lines]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", CSV + "what, then,a cat\n", "line 5: there are 3 values, and the header has 2"),
        ("a.csv", "prompt\nhello, you\n", "line 2: there are 2 values"),
        ("a.csv", 'prompt,answer\na,b\n"never closed,c\nd,e\n', "line 3: a quoted value"),
        ("a.csv", "question,answer\na,b\n", "line 1: there is no column 'prompt' in 'question,answer'"),
        ("a.csv", "prompt,a,a\n1,2,3\n", "line 1: two columns are named 'a'"),
        ("a.csv", "Prompt,PROMPT\n1,2\n", "line 2: both 'Prompt' and 'PROMPT'"),
        ("a.csv", "prompt,answer\n,b\n", "line 2: 'prompt' must be text that is not blank"),
        ("a.csv", CSV.replace("\n", "\r").encode("cp1252"), "line 2: .*0xe9.*Windows-1252.*Save the file as UTF-8"),
        ("a.jsonl", '{"prompt": "a"\n' + LINES, "line 1: not valid JSON"),
        ("a.txt", '{"prompt": oops}\n', "line 1: not valid JSON"),
        ("a.jsonl", LINES + '{"prompt": "a", "prompt": "b"}', "line 3: .*the key 'prompt' is there twice"),
        ("a.jsonl", LINES + r'{"prompt": "cut \ud83d"}', r"line 3: \\ud83d is half of a character"),
        ("a.json", json.dumps(ROWS)[:-1], "line 1: not valid JSON"),
        ("a.json", "[\n1]", "line 2: expected an object"),
        ("a.jsonl", '["what is it", "a cat"]\n["2+2", "4"]\n', "line 1: expected an object with the key 'prompt'"),
        ("a.txt", "# riddles\n" + LINES, "line 2: this is a row of JSON"),
        ("a.txt", '{"prompt": "a"\n' + LINES, "line 1: this is a row of JSON"),
        ("a.jsonl", gzip.compress(LINES.encode(), mtime=0), "end its name in .gz"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "ended before the end"),
        ("a.xlsx", b"PK\x03\x04\x14\x00", "save the sheet as CSV"),
        ("a.parquet", CSV, "as parquet"),
    ],
)
def test_an_ambiguous_or_broken_file_gets_its_cause_and_line(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        [row.text("prompt") for row in read(tmp_path, name, content)]
