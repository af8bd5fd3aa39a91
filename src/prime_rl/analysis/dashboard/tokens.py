"""A rollout's tokens with their text, probabilities and masks: from the step's batch, or from a report's sample."""

import math
import os
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import msgspec
import numpy as np

from prime_rl.analysis.runs import StoredRun
from prime_rl.analysis.steps import Place, read_step
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import file_version
from prime_rl.models import folder as models
from prime_rl.models.tokenizer import TokenTexts, as_characters, load_tokenizer
from prime_rl.rollouts.batch import Batch, Rollout, read_batch
from prime_rl.rollouts.transcripts import Transcript
from prime_rl.run.folder import RunFolder

Decode = Callable[[int], str]
_LOADING = threading.Lock()  # transformers' lazy imports are not safe from two threads at once


def vocabulary(folder: RunFolder) -> tuple[Decode, str]:
    """Give a decoder of token ids. Without a tokenizer a token shows as its id, and the second value says why."""
    try:
        model = _model_folder(folder)
        with _LOADING:
            return _texts(model, file_version(model)).__getitem__, ""
    except (UserError, OSError) as error:
        return "<{}>".format, f"Tokens are shown as ids. {error}"


def _model_folder(folder: RunFolder) -> Path:
    """Find a folder with the run's tokenizer, and never a hub id, which would be fetched."""
    started_from = os.access(folder.launch, os.R_OK) and models.read_settings(folder.launch).get("model_dir")
    for name in (folder.weights, started_from, StoredRun(folder).summary.model):
        if name and any((path := Path(name).expanduser().absolute()).glob("tokenizer*")):
            return path
    raise UserError("The run has no `weights/` yet, and the model that it started from is not on this machine.")


@lru_cache(4)
def _texts(model: Path, file_version: object) -> TokenTexts:
    """Load a tokenizer. `--clean` can put another model's tokenizer in the same place."""
    return TokenTexts(load_tokenizer(ModelConfig(name=str(model), trust_remote_code=False)))


NO_MASKS = "This token has no mask: it was sampled without `orchestrator.train.sampling.replay`."
NO_PROBABILITIES = (
    "The batch holds the probability of the sampled id alone. It has the other ids' too with "
    "`orchestrator.train.sampling.mask_logprobs`."
)
ONLY_A_SAMPLE = "A sample keeps its first tokens and a few ids of each mask, with no probabilities."
_READING = threading.Lock()  # or a few quick clicks would each hold a copy of a large batch


class Token(msgspec.Struct, frozen=True, omit_defaults=True):
    text: str
    id: int | None = None
    sampled: bool = False
    probability: float | None = None  # the sampler's
    mask_size: int | None = None
    starts_sequence: bool = False  # other than the episode's first
    advantage: float | None = None  # if the tokens of its episode differ in that
    in_text: str | None = None  # its share of the running text, if that differs: a character can span tokens


class Tokens(msgspec.Struct, frozen=True):
    tokens: list[Token]
    notice: str = ""


class MaskId(msgspec.Struct, frozen=True):
    text: str
    drawn: bool
    id: int | None = None
    probability: float | None = None


class Mask(msgspec.Struct, frozen=True):
    ids: list[MaskId]  # the likeliest first
    has_more: bool = False  # that can be asked for
    notice: str = ""


def tokens_of(folder: RunFolder, place: Place, index: int) -> Tokens:
    step = read_step(folder, place)
    transcript = step.transcript(index)
    if step.samples:
        kept = step.samples[index].tokens
        tokens = [Token(each.text, sampled=True, mask_size=each.mask_size) for each in kept]
        return Tokens(_in_text(tokens), ONLY_A_SAMPLE)
    try:
        sequences = _sequences(folder, place, transcript)
    except UserError as error:
        return Tokens([], str(error))
    decode, notice = vocabulary(folder)
    tokens = []
    for rollout in sequences:
        sizes = [None] * len(rollout.logprobs) if rollout.masks is None else rollout.masks.counts.tolist()
        advantages = [None] * len(sizes) if rollout.token_advantages is None else rollout.token_advantages.tolist()
        drawn = zip(np.exp(rollout.logprobs).tolist(), sizes, advantages, strict=True)
        for at, (token, sampled) in enumerate(zip(rollout.token_ids.tolist(), rollout.sampled.tolist(), strict=True)):
            probability, size, advantage = next(drawn) if sampled else (None, None, None)
            tokens.append(Token(decode(token), token, sampled, probability, size, at == 0 and bool(tokens), advantage))
    return Tokens(_in_text(tokens), notice)


def _in_text(tokens: list[Token]) -> list[Token]:
    pairs = zip(tokens, as_characters(token.text for token in tokens), strict=True)
    return [token if text == token.text else msgspec.structs.replace(token, in_text=text) for token, text in pairs]


def mask_of(folder: RunFolder, place: Place, index: int, position: int, most: int) -> Mask:
    """Give up to `most` ids of the mask of `tokens_of(...)[position]`, and the sampled one in any case."""
    step = read_step(folder, place)
    transcript = step.transcript(index)
    if step.samples and position < len(kept := step.samples[index].tokens):
        return Mask([MaskId(text, at == 0) for at, text in enumerate(kept[position].candidates)])
    at = position
    for rollout in _sequences(folder, place, transcript):
        if 0 <= at < len(rollout.sampled) and rollout.sampled[at]:
            return _mask(folder, rollout, at, most)
        at -= len(rollout.sampled)
    raise UserError(f"Token {position} of this rollout was not sampled.")


def _mask(folder: RunFolder, rollout: Rollout, at: int, most: int) -> Mask:
    if rollout.masks is None:
        return Mask([], notice=NO_MASKS)
    row = int(rollout.sampled[:at].sum())
    ids = rollout.masks.row(row)
    is_drawn, stored = ids == rollout.token_ids[at], rollout.fields.get("mask_logprobs")
    if stored is None:
        probabilities = np.where(is_drawn, np.exp(rollout.logprobs[row]), np.nan)
    else:
        start = int(rollout.masks.counts[:row].sum())
        logprobs = stored[start : start + len(ids)].astype(np.float64)
        probabilities = np.exp(logprobs - np.logaddexp.reduce(logprobs))
    order = np.argsort(-probabilities, kind="stable")  # NaN sorts last, and is null in JSON
    shown = order[(np.arange(len(ids)) < most) | is_drawn[order]]
    decode, _ = vocabulary(folder)
    entries = zip(ids[shown].tolist(), is_drawn[shown].tolist(), probabilities[shown].tolist(), strict=True)
    return Mask(
        [MaskId(decode(token), drawn, token, probability) for token, drawn, probability in entries],
        has_more=len(shown) < len(ids),
        notice=NO_PROBABILITIES if stored is None and len(ids) > 1 else "",
    )


def _sequences(folder: RunFolder, place: Place, transcript: Transcript) -> list[Rollout]:
    """Find an episode in its batch. It is several sequences if a turn rewrote the history."""
    if place.is_eval:
        raise UserError("Tokens come from a step's batch, and an eval has none.")
    if transcript.episode is None:
        why = f"it was dropped as `{transcript.dropped}`" if transcript.dropped else transcript.detail
        raise UserError(f"Tokens come from the step's batch, and this rollout is not in it{why and ': '}{why}.")
    path = folder.batch(place.step)
    if not (current := file_version(path)):
        kept = StoredRun(folder).summary.keep_batches
        raise UserError(
            f"The batch of {place} is not kept, so its tokens and masks can't be shown. "
            f"The run keeps its last {'few' if kept is None else kept} batches: "
            "raise `trainer.keep_batches` to keep more."
        )
    with _READING:
        batch = _batch(path, current)
    key = transcript.group, transcript.episode, transcript.reward
    sequences = [
        each
        for each in batch.rollouts
        if (each.group, each.episode, None if math.isnan(each.reward) else each.reward) == key
    ]
    if not sequences:
        raise UserError(f"The batch of {place} doesn't hold this rollout. A resumed run may be repeating the step.")
    return sequences


@lru_cache(1)
def _batch(path: Path, file_version: object) -> Batch:
    return read_batch(path)
