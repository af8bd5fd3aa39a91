import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prime_rl.configs.shared import ModelConfig
from prime_rl.models import chat as growing_text
from prime_rl.models.chat import GrowingText
from prime_rl.models.tokenizer import encode, load_tokenizer
from tests.chat_cases import examples_of
from tests.conftest import SMOLLM2
from tests.trainer_cases import chat

PARTS = ["a", "b", " ", "\n", "<", ">", "<e>", "<e>", "<s>"]
ADDED = {
    "plain": [AddedToken("<e>", normalized=False)],
    "takes the spaces after it": [AddedToken("<e>", normalized=False, rstrip=True)],
    "takes the spaces before it": [AddedToken("<e>", normalized=False, lstrip=True)],
    "a word by itself": [AddedToken("<e>", normalized=False, single_word=True)],
    "normalized": [AddedToken("<e>", normalized=True)],
    "inside another": [AddedToken(text, normalized=False) for text in ("<e>", "a<e")],
    "begins another": [AddedToken(text, normalized=False) for text in ("<e>", "<e>a")],
    "not added": [],
}


def merging_tokenizer(added, start):
    """As in SentencePiece models, the start of a text is marked, in one of the ways that those do it."""
    merges = [("a", "b"), ("▁", "a"), ("a", "<"), ("▁", "<"), (">", "a")]
    vocab = [*"ab▁\n<>es", *map("".join, merges)]
    backend = Tokenizer(models.BPE({text: token for token, text in enumerate(vocab)}, merges))
    if start == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=start, split=False)
    backend.add_tokens([*added, AddedToken("<s>", normalized=False, rstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("start", ["first", "always", "normalizer"])
@pytest.mark.parametrize("case", ADDED)
def test_a_text_that_grows_and_is_rewritten_has_the_tokens_of_the_whole(case, start):
    tokenizer, rng, text = merging_tokenizer(ADDED[case], start), random.Random(0), ""
    growing = GrowingText(tokenizer, range(len(tokenizer)))
    for _ in range(200):
        text = text[: rng.randrange(60)] + "".join(rng.choices(PARTS, k=6))
        assert growing.encode(text) == encode(tokenizer, text)


def test_fine_tuning_tokenises_a_conversation_about_once(monkeypatch):
    tokenizer, encoded = load_tokenizer(ModelConfig(name=SMOLLM2)), []
    messages = chat(*(f"\n Message {number}: {'word ' * 20}" for number in range(60)))
    examples = examples_of(iter([messages] * 2), tokenizer, 4096)
    examples.take(1)  # the first also tries each role
    monkeypatch.setattr(growing_text, "encode", lambda *given: encoded.extend(ids := encode(*given)) or ids)
    turns = examples.take(1)
    for_prompts = len(encoded) - sum(len(turn.answer) for turn in turns)
    assert for_prompts < 1.5 * len(turns[-1].token_ids)
    for turn, index in zip(turns, range(len(messages) - 59, len(messages), 2), strict=True):
        prompt = tokenizer.apply_chat_template(messages[:index], add_generation_prompt=True)["input_ids"]
        assert turn.token_ids[: turn.prompt_length].tolist() == prompt
        assert tokenizer.decode(turn.answer) == messages[index]["content"] + "<|im_end|>"
