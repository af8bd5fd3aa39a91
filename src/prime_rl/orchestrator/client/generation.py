"""One request to vLLM's token route, and the checks on its reply."""

import functools
import struct
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Sequence
from dataclasses import dataclass, field
from types import GenericAlias
from typing import Any

import msgspec
import numpy as np
import pybase64
from numpy.typing import NDArray

from prime_rl.configs.sampling import Constraints, SamplingConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks, TailDraws
from prime_rl.rollouts.episodes import Completion
from prime_rl.rollouts.fields import FIELDS, check_fields, read_field
from prime_rl.transport.wire import MISSING_MASK, MISSING_ROUTES, mask_seal

GENERATE_ROUTE = "/inference/v1/generate"
MISSING_LOGPROB = -9999.0  # what vLLM sends in place of one
ALL_IDS = 2**30
FLOAT16_TOLERANCE = 2**-10  # twice its relative rounding error


class RequestFailed(Exception):
    """The server refused one request, or gave up on it."""


class RequestInterrupted(RequestFailed):
    """The request ended before its answer did. Sending it again may work."""


@dataclass(frozen=True)
class Request:
    name: str
    prompt_ids: list[int]
    stop_token_ids: list[int]
    max_tokens: int
    sampling: SamplingConfig
    seed: int
    stop: tuple[str, ...] = ()  # these two come from a harness, and add to the sampling's own
    constraints: Constraints = field(default_factory=dict)
    routes_from: int = 0  # the reply leaves out the routes of this many of the prompt's first tokens
    # These two only save time, so it does no harm that a server without the patches ignores them.
    packed_logprobs: bool = False
    hold_s: float = 0  # how long the server's engine may keep tokens from its API process

    def body(self, cache_salt: str, stream: bool) -> bytes:
        extra_args: dict[str, object] = {"sampling_mask": "packed" if self.sampling.replays else "none"}
        if self.packed_logprobs:
            extra_args["logprobs"] = "packed"
        if self.hold_s:
            extra_args["hold_s"] = self.hold_s
        if self.sampling.wants_mask_logprobs:
            extra_args["mask_logprobs"] = True
        if self.sampling.tail_draws:
            extra_args["tail_samples"] = self.sampling.tail_draws
        if self.sampling.wants_routes:
            extra_args["routed_experts"] = True
        if self.sampling.min_tokens_to_keep:
            extra_args["min_tokens_to_keep"] = self.sampling.min_tokens_to_keep
        # Every knob is given, so that nothing is left to the model's generation_config.json.
        sampling_params: dict[str, Any] = {
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "top_k": self.sampling.top_k_bound,
            "min_p": self.sampling.min_p,
            "max_tokens": self.max_tokens,
            "stop_token_ids": self.stop_token_ids,
            "seed": self.seed,
            "logprobs": 0,
            "detokenize": False,
            "extra_args": extra_args,
            **self.sampling.constraints,
            **self.constraints,
        }
        if "min_tokens" in sampling_params:  # the prompt may leave less room
            sampling_params["min_tokens"] = min(sampling_params["min_tokens"], self.max_tokens)
        if self.sampling.replays and self.sampling.top_k_bound < 0 and self.sampling.constraints:
            sampling_params["top_k"] = ALL_IDS  # only a request that truncates gets masks
        if self.routes_from:
            sampling_params["routed_experts_prompt_start"] = self.routes_from
        if stop := (*self.stop, *(self.sampling.stop or ())):
            # Only then does the server need the text, which is matched as the model wrote it.
            text = {"detokenize": True, "skip_special_tokens": False, "spaces_between_special_tokens": False}
            sampling_params |= {"stop": stop, **text}
        body = {"request_id": self.name, "token_ids": self.prompt_ids, "sampling_params": sampling_params}
        return msgspec.json.encode({**body, "cache_salt": cache_salt, "stream": stream})


class Logprob(msgspec.Struct, gc=False):
    logprob: float


class _Logprobs(msgspec.Struct):
    content: list[Logprob] | None = None


class _Span(msgspec.Struct, gc=False):
    version: str


class Chunk(msgspec.Struct):
    """A whole answer, or a streamed piece of one."""

    token_ids: list[int] | None = None
    logprobs: _Logprobs | str | None = None
    sampling_mask: str | list[list[int]] | None = None  # lists come from a server with `mask_path = "stock"`
    finish_reason: str | None = None
    weight_versions: list[_Span] | None = None  # of the whole answer, in its last piece
    mask_seal: int | None = None
    tail: str | None = None


@functools.cache
def _decoder(fields: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """For replies whose chunks may also hold these per-token fields."""
    chunk = msgspec.defstruct("Chunk", [(name, str | None, None) for name in fields], bases=(Chunk,))
    keys: list[Any] = [("choices", GenericAlias(list, chunk), []), ("error", dict[str, Any] | None, None)]
    return msgspec.json.Decoder(msgspec.defstruct("Reply", keys))


def parse_reply(content: bytes) -> list[Chunk]:
    rest, packed_masks = _without_packed_masks(content)
    try:
        reply = _decoder(tuple(FIELDS)).decode(rest)
    except msgspec.DecodeError as error:
        raise RequestFailed(f"its reply can't be read ({error}): {content[:200]!r}") from error
    if reply.error is not None:
        message = str(reply.error.get("message", reply.error))
        # Dropping such rollouts one by one would hide a broken server.
        raise UserError(message) if MISSING_MASK in message or MISSING_ROUTES in message else RequestFailed(message)
    if packed_masks and (owner := next((each for each in reply.choices if each.sampling_mask == ""), None)):
        owner.sampling_mask = packed_masks
    return reply.choices


def _without_packed_masks(content: bytes) -> tuple[bytes, str]:
    """Cut the first packed masks out of a reply. They are most of it, and a JSON parser would look at every byte."""
    key = b'"sampling_mask":"'
    start = content.find(key) + len(key)
    if start < len(key) or (end := content.find(b'"', start)) < 0 or content.find(b"\\", start, end) >= 0:
        return content, ""
    return content[:start] + content[end:], str(memoryview(content)[start:end], "latin-1")


def error_message(content: bytes) -> str:
    """What a refusal says, or all of it if it isn't in vLLM's shape."""
    try:
        return str(msgspec.json.decode(content)["error"]["message"])
    except (msgspec.DecodeError, KeyError, TypeError):
        return content.decode(errors="replace")


async def server_sent_events(blocks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The data of each event. A line of wide masks can be far longer than aiohttp's `readline` allows."""
    line = bytearray()
    async for block in blocks:
        *ends, rest = block.split(b"\n")
        for end in ends:
            line += end
            if line.startswith(b"data: {"):
                yield bytes(line[6:])
            line.clear()
        line += rest


def oldest_version(request: Request, chunks: Sequence[Chunk], asked: Collection[int]) -> int:
    """The oldest policy version that the reply names. Raise UserError if it names none, or one not in `asked`."""
    named = {span.version for span in _final_chunk(chunks).weight_versions or ()}
    if not named:
        raise _unfit(request, "it has no `weight_versions` to say which weights sampled it")
    if foreign := named - set(map(str, asked)):
        raise _unfit(
            request,
            f"it was sampled by policy version {min(foreign)}, and this run asked for "
            f"{' or '.join(map(str, sorted(asked)))}. Something else has changed the server's weights",
        )
    return min(map(int, named))


def join_chunks(request: Request, chunks: Sequence[Chunk], vocab_size: int, policy_version: int) -> Completion:
    """Join a reply's chunks. Raise UserError unless each token has its logprob and, with replay, lies in its mask."""
    cut_short = _final_chunk(chunks).finish_reason == "length"
    pieces = {name: [getattr(chunk, name, None) for chunk in chunks] for name in FIELDS}
    chunks = [chunk for chunk in chunks if chunk.token_ids or chunk.sampling_mask]
    try:
        token_ids = _token_ids(chunks)
        logprobs = _logprobs(chunks)
        masks = _masks(chunks, token_ids, vocab_size) if request.sampling.replays else None
        fields = {name: read_field(name, sent) for name, sent in pieces.items() if any(sent)}
        if request.sampling.tail_draws:
            fields["tail_ids"], fields["tail_logprobs"] = _tails(chunks, request.sampling.tail_draws, vocab_size)
        check_fields(fields, len(request.prompt_ids) - request.routes_from + len(token_ids), len(token_ids), masks)
        if masks is not None and request.sampling.wants_mask_logprobs:
            _check_mask_logprobs(fields.get("mask_logprobs"), masks, token_ids, logprobs)
        if request.sampling.wants_routes:
            _check_routes(fields.get("routed_experts"))
    except ValueError as error:
        raise _unfit(request, error) from error
    return Completion(token_ids, logprobs, masks, cut_short, policy_version, fields)


def _final_chunk(chunks: Sequence[Chunk]) -> Chunk:
    reason = chunks[-1].finish_reason if chunks else None
    if reason not in ("stop", "length"):
        raise RequestInterrupted(f"it ended half way (finish reason: {reason})")
    return chunks[-1]


def _unfit(request: Request, cause: object) -> UserError:
    return UserError(f"The reply to request {request.name} can't be trained on: {cause}.")


def _token_ids(chunks: Sequence[Chunk]) -> NDArray[np.int32]:
    try:  # struct reads a list over twice as fast as NumPy does
        packed = bytearray().join(struct.pack(f"{len(ids)}i", *ids) for chunk in chunks if (ids := chunk.token_ids))
    except struct.error:
        raise ValueError("it has a token id that doesn't fit in 32 bits") from None
    if not packed:
        raise ValueError("it has no tokens")
    return np.frombuffer(packed, np.int32)


def _logprobs(chunks: Sequence[Chunk]) -> NDArray[np.float32]:
    parts = []
    for chunk in chunks:
        if isinstance(sent := chunk.logprobs, str):
            parts.append(_unpacked("logprobs", sent, functools.partial(np.frombuffer, dtype="<f4")))
        else:
            parts.append(np.array([entry.logprob for entry in (sent and sent.content) or ()], np.float32))
        _check_count("logprobs", len(parts[-1]), chunk)
    values = np.concatenate(parts)
    if len(missing := np.flatnonzero(~np.isfinite(values) | (values <= MISSING_LOGPROB))):
        raise ValueError(f"token {missing[0]} has no logprob")
    return values


def _masks(chunks: Sequence[Chunk], token_ids: NDArray[np.int32], vocab_size: int) -> SamplingMasks:
    """Masks that the server has checked against these very tokens, and sealed, are passed on without being decoded."""
    parts, start, sealed = [], 0, True
    for chunk in chunks:
        if isinstance(sent := chunk.sampling_mask or [], str):
            part = _unpacked(
                "masks", sent, functools.partial(SamplingMasks.from_bytes, lazy=chunk.mask_seal is not None)
            )
        else:
            part = SamplingMasks.from_lists(sent, vocab_size)
        _check_count("masks", len(part), chunk)
        own, start = token_ids[start : start + len(part)], start + len(part)
        sealed = sealed and chunk.mask_seal is not None and chunk.mask_seal == mask_seal(part.to_bytes(), own)
        parts.append(part)
    masks = SamplingMasks.concat(parts)
    if not sealed and len(outside := np.flatnonzero(~masks.contains(token_ids))):
        raise ValueError(f"token {outside[0]} (id {token_ids[outside[0]]}) is not in its mask")
    return masks


def _tails(chunks: Sequence[Chunk], draws: int, vocab_size: int) -> TailDraws:
    """The trainer checks that they lie outside their masks, which are not decoded here."""
    parts = []
    for chunk in chunks:
        parts.append(_unpacked("tail draws", chunk.tail or "", functools.partial(TailDraws.from_bytes, draws=draws)))
        _check_count("rows of tail draws", len(parts[-1].ids), chunk)
    tails = TailDraws(*map(np.concatenate, zip(*parts, strict=True)))
    if tails.ids.max() >= vocab_size or not tails.logprobs.max() <= 0:
        raise ValueError("it has a tail draw outside the vocabulary, or one whose logprob is NaN or above 0")
    return tails


def _unpacked(what: str, text: str, read: Callable[[bytes], Any]) -> Any:
    try:
        return read(pybase64.b64decode(text, validate=True))
    except ValueError as error:
        raise ValueError(f"its {what} can't be read ({error})") from None


def _check_mask_logprobs(
    sent: np.ndarray | None, masks: SamplingMasks, token_ids: NDArray[np.int32], logprobs: NDArray[np.float32]
) -> None:
    """Each token's logprob comes twice, in 32 bits and in 16. If the two agree, the values line up with the ids."""
    if sent is None:
        raise ValueError("it has no `mask_logprobs`")
    if sent.ndim != 1 or not np.isfinite(sent).all():
        raise ValueError("its `mask_logprobs` are not one finite number for each mask id")
    ids, counts = masks.to_ids()
    own = sent[ids == token_ids.repeat(counts)]
    if len(odd := np.flatnonzero(np.abs(own - logprobs) > FLOAT16_TOLERANCE * (1 - logprobs))):
        raise ValueError(f"token {odd[0]} has the logprob {logprobs[odd[0]]:g}, but {own[odd[0]]:g} in `mask_logprobs`")


def _check_routes(sent: np.ndarray | None) -> None:
    """The trainer knows the model's routers, and checks the rest."""
    if sent is None:
        raise ValueError("it has no `routed_experts`")
    if sent.ndim != 3 or sent.dtype.kind not in "iu":
        raise ValueError("its `routed_experts` are not a list of ids for each layer of each token")


def _check_count(what: str, count: int, chunk: Chunk) -> None:
    if count != len(chunk.token_ids or ()):
        raise ValueError(f"it has {count} {what} for {len(chunk.token_ids or ())} tokens")
