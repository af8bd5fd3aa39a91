import json
import random
import unicodedata
from difflib import SequenceMatcher
from itertools import islice

import pytest

from prime_rl.configs.data import PromptsConfig
from prime_rl.configs.sft import DemonstrationsConfig
from prime_rl.errors import UserError
from prime_rl.tasks.demonstrations import demonstrations
from prime_rl.tasks.reverse_text import data as reverse_text
from prime_rl.tasks.reverse_text.data import load_prompts, score

PROMPTS = ["plain words", "café crème", "逆さま 🙂", "a\u2028b", "שלום"]


def everything(**origin):
    return load_prompts(PromptsConfig(**origin, eval_fraction=0), "train")


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_prompt_file_means_the_same_however_it_was_saved(tmp_path, encoding, suffix):
    lines = [json.dumps({"prompt": text}, ensure_ascii=False) if suffix == ".jsonl" else text for text in PROMPTS]
    path = tmp_path / f"my prompts{suffix}"
    path.write_bytes(unicodedata.normalize("NFD", "\r\n" + " \r\n\r\n".join(lines)).encode(encoding))
    assert everything(path=path) == PROMPTS


def test_a_dataset_gives_its_column(tmp_path):
    (tmp_path / "train.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in PROMPTS))
    assert everything(dataset=str(tmp_path), column="text") == PROMPTS
    with pytest.raises(UserError, match=r"no column 'prompt'.*text"):
        everything(dataset=str(tmp_path))


@pytest.mark.parametrize(
    ("line", "message"),
    [("{oops", "not valid JSON"), ('{"text": "a"}', "it has text"), ('{"prompt": 3}', "must be text")],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}\n\n' + line)
    with pytest.raises(UserError, match=f"p.jsonl, line 3: .*{message}"):
        everything(path=tmp_path / "p.jsonl")


def test_eval_prompts_are_in_neither_rl_nor_the_warm_start():
    held_out = set(load_prompts(PromptsConfig(generate={"count": 2000}), "eval"))
    larger = PromptsConfig(generate={"count": 3000})
    taught = {chat[-2]["content"] for chat in islice(demonstrations(DemonstrationsConfig(prompts=larger), 5), 3000)}
    assert 60 < len(held_out) < 140
    assert taught == set(load_prompts(larger, "train"))
    assert not held_out & taught


def test_flaws_spoil_their_share_of_demonstrations():
    config = DemonstrationsConfig(prompts={"generate": {}}, flaws={"unreversed": 0.25, "cut_short": 0.25})
    scores = [score(chat[-2]["content"], chat[-1]["content"]) for chat in islice(demonstrations(config, 0), 2000)]
    assert scores.count(1.0) / 2000 == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("so <reversed_text> dcba\n</reversed_text>", 1),
        ("<reversed_text>dc</reversed_text>", 2 / 3),
        ("dcba", 0),
        ("</reversed_text><reversed_text>dcba", 0),
        ("<reversed_text>" * 10_000, 0),
    ],
    ids=["right", "half", "no tags", "never closed", "opened again and again"],
)
def test_the_score_is_the_likeness_of_the_tagged_answer(reply, expected):
    assert score("abcd", reply) == pytest.approx(expected)


def test_a_stray_nul_is_named_and_not_taken_for_utf_16(tmp_path):
    (tmp_path / "p.txt").write_bytes("red door\ncafé au lait\0\nblue sky\n".encode())
    with pytest.raises(UserError, match=r"line 2.*NUL"):
        load_prompts(PromptsConfig(path=tmp_path / "p.txt"), "train")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_datasets_table_goes_through_the_same_reader(tmp_path, encoding):
    (tmp_path / "train.csv").write_text("prompt,answer\nwhat is it,a cat,\n007,a spy,\n", encoding)
    (tmp_path / "test.csv").write_text("prompt;answer\nNA;none\n", encoding)
    (tmp_path / "README.md").write_text("# Riddles\n")
    assert everything(dataset=str(tmp_path)) == ["what is it", "007"]
    assert everything(dataset=str(tmp_path), dataset_split="train[1:]+test") == ["007", "NA"]
    with pytest.raises(UserError, match=r"dev.*train"):
        everything(dataset=str(tmp_path), dataset_split="dev")
    (tmp_path / "train.csv").write_text("prompt,answer\nwhat, then,a cat\n", encoding)
    with pytest.raises(UserError, match=r"train\.csv, line 2: there are 3 values"):
        everything(dataset=str(tmp_path))


def test_demonstrations_know_when_they_would_show_a_sources_eval_prompts():
    wider = {"id": "reverse-text", "prompts": {"eval_fraction": 0.2}}
    assert DemonstrationsConfig().shows_eval_prompts_of(wider)
    assert not DemonstrationsConfig().shows_eval_prompts_of({"id": "reverse-text"})
    assert not DemonstrationsConfig().shows_eval_prompts_of(wider | {"id": "other"})
    assert not DemonstrationsConfig(conversations="own.jsonl").shows_eval_prompts_of(wider)


def test_likeness_is_difflibs_ratio():
    rng = random.Random(0)
    for _ in range(3000):
        letters = "ab cdefghijklmnop"[: rng.choice([1, 2, 3, 5, 17])]
        a, other = ("".join(rng.choices(letters, k=rng.randint(0, 60))) for _ in range(2))
        edited = "".join(rng.choice([c] * 6 + ["", c + c, rng.choice(letters)]) for c in a)
        for b in (other, edited, a[::-1]):
            assert reverse_text.likeness(a, b) == SequenceMatcher(None, a, b, autojunk=False).ratio(), (a, b)


@pytest.mark.parametrize("spoil", [lambda text: text[::-1], lambda text: text.replace("e", "3"), lambda _: "e " * 4000])
def test_a_long_answer_is_read_only_a_few_times(spoil, monkeypatch):
    text, read = " ".join(everything(generate={"count": 1000}))[:8000], []
    run_lengths = reverse_text._run_lengths
    monkeypatch.setattr(reverse_text, "_run_lengths", lambda a, b: read.append(len(a + b)) or run_lengths(a, b))
    assert 0 < reverse_text.likeness(spoil(text), text) < 1
    assert sum(read) < 15 * 2 * len(text)
