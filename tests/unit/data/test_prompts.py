import json
import unicodedata
from itertools import islice

import pytest

from prime_rl.configs.data import DemonstrationsConfig, PromptsConfig
from prime_rl.data.demonstrations import demonstrations
from prime_rl.data.prompts import load_prompts
from prime_rl.data.reverse_text import score
from prime_rl.errors import UserError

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


def test_own_conversations_must_end_with_an_answer(tmp_path):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ih"}]
    path = tmp_path / "chats.jsonl"
    path.write_text(json.dumps({"messages": chat}))
    assert next(demonstrations(DemonstrationsConfig(conversations=path), 0)) == chat
    path.write_text(json.dumps({"messages": chat[::-1]}))
    with pytest.raises(UserError, match=r"line 1.*assistant"):
        demonstrations(DemonstrationsConfig(conversations=path), 0)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [("so <reversed_text> dcba\n</reversed_text>", 1), ("<reversed_text>dc</reversed_text>", 2 / 3), ("dcba", 0)],
)
def test_the_score_is_the_likeness_of_the_tagged_answer(reply, expected):
    assert score("abcd", reply) == pytest.approx(expected)


def test_a_stray_nul_is_named_and_not_taken_for_utf_16(tmp_path):
    (tmp_path / "p.txt").write_bytes("red door\ncafé au lait\0\nblue sky\n".encode())
    with pytest.raises(UserError, match=r"line 2.*NUL"):
        load_prompts(PromptsConfig(path=tmp_path / "p.txt"), "train")
