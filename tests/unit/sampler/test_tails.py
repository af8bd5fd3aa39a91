import numpy as np
import pytest
import torch

from prime_rl.inference.sampler import sample
from prime_rl.masks import MAX_VOCAB_SIZE, TailDraws
from tests.tail_checks import assert_drawn_from, assert_frequencies, tail_of

pytestmark = pytest.mark.usefixtures("two_threads")

TRUNCATIONS = [{"top_p": 0.8}, {"top_k": 5}, {"min_p": 0.3}, {"top_p": 0.01, "min_tokens_to_keep": 3}]


def logits_with_bans(rows, vocab_size=1003, dtype=torch.float32):
    """Rounded, so that masks end among ties. Every fifth id is ruled out."""
    logits = (4 * torch.randn(rows, vocab_size, generator=torch.Generator().manual_seed(0))).round() / 2
    logits[:, ::5] = -torch.inf
    return logits.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("truncation", TRUNCATIONS, ids=str)
def test_draws_follow_the_softmax_outside_the_mask_and_nothing_else(truncation, dtype):
    logits = logits_with_bans(1, dtype=dtype)
    drawn = sample(logits.expand(5000, -1), temperature=0.7, seeds=np.arange(5000), tail_samples=4, **truncation)
    tail = tail_of(logits[0].double() / 0.7, drawn.masks.row(0))
    assert_drawn_from(tail, *drawn.tails)
    assert_frequencies(tail, drawn.tails.ids)
    for other in (drawn.tokens.numpy(), drawn.tails.ids[:, 1]):
        assert abs(np.corrcoef(other, drawn.tails.ids[:, 0])[0, 1]) < 0.05


@pytest.mark.parametrize("truncation", TRUNCATIONS, ids=str)
def test_a_seed_gives_the_same_token_and_the_same_first_draws_however_many_are_asked_for(truncation):
    logits, counts = logits_with_bans(600), np.arange(600) % 5
    plain, some, most = (
        sample(logits, seeds=np.arange(600), want_mask_logprobs=True, tail_samples=draws, **truncation)
        for draws in (0, counts, 4)
    )
    assert plain.tails is None and plain.masks == some.masks
    assert all(torch.equal(vars(plain)[name], vars(some)[name]) for name in ("tokens", "logprobs", "mask_logprobs"))
    asked = np.arange(4) < counts[:, None]
    assert np.array_equal(np.isfinite(some.tails.logprobs), asked)
    assert np.array_equal(some.tails.ids[asked], most.tails.ids[asked])


def test_an_empty_tail_has_no_draws_and_one_that_underflows_has_its_own_scale():
    logits = torch.tensor([[-torch.inf, 1, 2, -torch.inf], [0, 1, 2, 3], [0, -5000, -5000.5, -torch.inf]])
    drawn = sample(logits, top_k=[2, 4, 1], temperature=0.5, seeds=[1, 2, 3], tail_samples=16)
    ids, logprobs = drawn.tails
    assert ids[:2].tolist() == [[1] * 16, [0] * 16] and np.isneginf(logprobs[:2]).all()
    assert set(ids[2]) == {1, 2}
    assert_drawn_from(tail_of(logits[2] * 2, [0]), ids[2], logprobs[2])


def test_draws_last_through_their_bytes_and_their_words():
    tails = TailDraws(np.int32([[0, MAX_VOCAB_SIZE - 1], [255, 65_536]]), np.float32([[0, -np.inf], [-1e-7, -88.1]]))
    assert tails.to_bytes()[7:14] == b"\xff\xff\xff\x00\x00\x80\xff" and len(tails.to_bytes()) == 28
    for found in (TailDraws.from_bytes(tails.to_bytes(), 2), TailDraws.from_words(tails.to_words())):
        assert all(a.dtype == b.dtype and np.array_equal(a, b) for a, b in zip(found, tails, strict=True))
