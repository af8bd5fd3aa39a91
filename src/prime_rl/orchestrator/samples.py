"""A few episodes of a step, as a person reads them."""

from collections.abc import Sequence
from typing import Any

from prime_rl.masks import SamplingMasks
from prime_rl.models.token_texts import TokenTexts
from prime_rl.orchestrator.environments.tasks import prompt_of
from prime_rl.orchestrator.groups import Group
from prime_rl.run.reports import Sample, SampleToken

SAMPLES = 4
SAMPLE_TOKENS = 256
SAMPLE_CANDIDATES = 12


def samples(groups: Sequence[Group], tokenizer: Any) -> list[Sample]:
    """The first episode of each of the first few groups."""
    shown = [group for group in groups if group.kept][:SAMPLES]
    texts = TokenTexts(tokenizer)
    return [_sample(group, tokenizer, texts) for group in shown]


def _sample(group: Group, tokenizer: Any, texts: TokenTexts) -> Sample:
    episode = group.kept[0]
    tokens: list[SampleToken] = []
    for turn in episode.turns:
        shown = turn.completion.token_ids[: SAMPLE_TOKENS - len(tokens)].tolist()
        tokens += _sample_tokens(shown, turn.completion.masks, texts)
    replies = (tokenizer.decode(turn.completion.token_ids, skip_special_tokens=True) for turn in episode.turns)
    return Sample(group.source.name, prompt_of(group.task), "\n".join(replies), episode.reward, tokens)


def _sample_tokens(ids: Sequence[int], masks: SamplingMasks | None, texts: TokenTexts) -> list[SampleToken]:
    if masks is None:
        return [SampleToken(texts[token]) for token in ids]
    tokens = []
    for row, token in enumerate(ids):
        mask = masks.row(row)
        candidates = [token, *mask[mask != token][: SAMPLE_CANDIDATES - 1].tolist()]
        tokens.append(SampleToken(texts[token], len(mask), [texts[candidate] for candidate in candidates]))
    return tokens
