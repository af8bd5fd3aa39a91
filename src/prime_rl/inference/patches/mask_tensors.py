"""One decode step's masks on their way from the processed logits to vLLM's scheduler."""

import functools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import SamplingMaskLists

from prime_rl.inference.patches.mask_logprobs import LEAST_LOGPROB, scored_ids
from prime_rl.masks import SamplingMasks, TailDraws
from prime_rl.masks.layout import MAX_CAPTURED_IDS, bitset_bytes
from prime_rl.masks.tails import WORDS_PER_DRAW

NO_ID = -1


class SparseSamplingMaskTensors(NamedTuple):
    """Has the methods of vLLM's `SamplingMaskTensors`. A mask is the ids whose processed logit is finite.

    Each request has `rows_per_request` rows, of which those past its sampled tokens are empty.
    """

    token_ids: torch.Tensor
    """[rows, width] Each mask's lowest ids, ascending, and then `NO_ID`."""
    counts: torch.Tensor
    """[rows] The true size of each mask. A row overflows when that is over `width`."""
    overflow_bitsets: torch.Tensor
    """[rows, bitset_bytes] Zeros, except in the rows that overflow. It stays on the device."""
    vocab_size: int
    rows_per_request: int = 1
    logprobs: torch.Tensor | None = None
    """[rows, width] In float16, those of `token_ids`. Only `with_logprobs` sets this and the next."""
    overflow_logprobs: torch.Tensor | None = None
    """[rows, vocab_size] Each row begins with the logprobs of all its ids. It stays on the device."""
    tail_ids: torch.Tensor | None = None
    """[rows, the most draws] Only `with_tails` sets this and the next two."""
    tail_logprobs: torch.Tensor | None = None
    draws: torch.Tensor | None = None
    """[rows] How many of them each row's request asked for. It is on the host."""

    @classmethod
    def from_logits(
        cls,
        logits: torch.Tensor,
        cu_num_logits: torch.Tensor,
        num_sampled_tokens: torch.Tensor,
        max_num_kept: int,
        rows_per_request: int = 1,
    ) -> "SparseSamplingMaskTensors":
        """`max_num_kept` only sizes the rows: a wider mask, as ties give, is still exact."""
        vocab_size = logits.shape[1]
        width = max(1, min(max_num_kept, MAX_CAPTURED_IDS, vocab_size))
        tensors = capture(logits, cu_num_logits, num_sampled_tokens, rows_per_request, width)
        return cls(*tensors, vocab_size, rows_per_request)

    def with_logprobs(self, logits: torch.Tensor, cu_num_logits: torch.Tensor) -> "SparseSamplingMaskTensors":
        """Add each id's logprob within its mask, from the arguments that `from_logits` had."""
        logprobs = logits.new_empty((len(self.counts), self.vocab_size), dtype=torch.float16)
        if _runs_triton(logits):
            from prime_rl.inference.patches.capture_kernel import fill_logprobs_with_triton

            fill_logprobs_with_triton(
                logits, cu_num_logits, self.rows_per_request, self.token_ids, self.counts, logprobs
            )
        else:
            for row in self.counts.nonzero().flatten().tolist():
                request, slot = divmod(row, self.rows_per_request)
                values = logits[cu_num_logits[request] + slot].float()
                logprobs[row, : self.counts[row]] = values[values.isfinite()].log_softmax(0).clamp(min=LEAST_LOGPROB)
        return self._replace(logprobs=logprobs[:, : self.token_ids.shape[1]].contiguous(), overflow_logprobs=logprobs)

    def with_tails(
        self,
        logits: torch.Tensor,
        cu_num_logits: torch.Tensor,
        draws: np.ndarray,
        width: int,
        untruncated: torch.Tensor,
        seeds: torch.Tensor,
        positions: torch.Tensor,
    ) -> "SparseSamplingMaskTensors":
        """Add tail draws. `untruncated`, `seeds` and `positions` have a row for each row of `logits`."""
        from prime_rl.inference.patches.capture_kernel import draw_tails_with_triton

        ids = self.token_ids[:, :1].repeat(1, width)
        logprobs = torch.full_like(ids, -torch.inf, dtype=torch.float32)
        draw_tails_with_triton(
            logits, untruncated, seeds, positions, cu_num_logits, self.rows_per_request, self.counts, ids, logprobs
        )
        of_rows = torch.from_numpy(draws.repeat(self.rows_per_request))
        return self._replace(tail_ids=ids, tail_logprobs=logprobs, draws=of_rows)

    @classmethod
    def cat(cls, chunks: Sequence["SparseSamplingMaskTensors"]) -> "SparseSamplingMaskTensors":
        layouts = {(chunk.token_ids.shape[1], chunk.vocab_size, chunk.rows_per_request) for chunk in chunks}
        if len(layouts) != 1:
            raise ValueError(f"masks to join need one (width, vocab_size, rows_per_request), got {sorted(layouts)}")
        fields = zip(*chunks, strict=True)
        return cls._make(torch.cat(parts) if isinstance(parts[0], torch.Tensor) else parts[0] for parts in fields)

    def to_cpu_nonblocking(self) -> "SparseSamplingMaskTensors":
        small = {name: getattr(self, name) for name in ("token_ids", "counts", "logprobs", "tail_ids", "tail_logprobs")}
        return self._replace(
            **{name: each.to("cpu", non_blocking=True) for name, each in small.items() if each is not None}
        )

    @property
    def packed_mask(self) -> torch.Tensor:
        """[rows, bitset_bytes] Every row's bitset, which vLLM's own class holds. Here it is built, on the host."""
        ids, offsets, _ = self._replace(rows_per_request=1, logprobs=None, draws=None).tolists()
        return torch.from_numpy(SamplingMasks.from_ids(ids, np.diff(offsets), self.vocab_size).to_bitsets())

    def tolists(self, num_sampled_tokens: np.ndarray | None = None) -> SamplingMaskLists:
        """Call it once the copy has finished, on any thread."""
        counts, width = self.counts.tolist(), self.token_ids.shape[1]
        taken, first_rows = sampled_rows(len(counts), self.rows_per_request, num_sampled_tokens)
        sizes = {row: counts[row] for row in taken.tolist()}
        wide = [row for row, size in sizes.items() if size > width]
        ids = _end_to_end(self.token_ids, sizes, wide, map(_ids_in, _fetch(self.overflow_bitsets, wide)))
        logprobs = tails = draws = None
        if self.logprobs is not None and self.overflow_logprobs is not None:
            fetched = _fetch(self.overflow_logprobs[:, : max(counts, default=0)], wide)
            logprobs = _end_to_end(self.logprobs, sizes, wide, fetched)
        if self.draws is not None and self.tail_ids is not None and self.tail_logprobs is not None:
            tails = TailDraws(self.tail_ids.cpu().numpy()[taken], self.tail_logprobs.cpu().numpy()[taken])
            draws = self.draws.numpy()[taken]
        return scheduler_lists(ids, np.fromiter(sizes.values(), np.int64), first_rows, logprobs, tails, draws)


def _end_to_end(table: torch.Tensor, sizes: dict[int, int], wide: list[int], whole: Iterable[np.ndarray]) -> np.ndarray:
    """The first `sizes[row]` values of these rows of the table. `whole` has those of the `wide` ones, which overflow.

    Slicing memory costs the same for any width, where an array operation would read the rows' padding too.
    """
    values = table.cpu().numpy()
    flat, width = values.ravel().data, values.shape[1]
    pieces = {row: flat[row * width : row * width + size] for row, size in sizes.items()}
    for row, own in zip(wide, whole, strict=True):
        pieces[row] = own[: sizes[row]].data
    return np.frombuffer(bytearray().join(pieces.values()), values.dtype)


def _ids_in(bitset: np.ndarray) -> np.ndarray:
    return np.unpackbits(bitset, bitorder="little").view(np.bool_).nonzero()[0].astype(np.int32)


def _runs_triton(logits: torch.Tensor) -> bool:
    return not logits.is_cpu or os.environ.get("TRITON_INTERPRET") == "1"


def capture(
    logits: torch.Tensor, cu_num_logits: torch.Tensor, num_sampled: torch.Tensor, rows_per_request: int, width: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Ids, counts and bitsets, without waiting for the device. With a width of 0, every row has its bitset."""
    rows = len(num_sampled) * rows_per_request
    ids = logits.new_full((rows, width), NO_ID, dtype=torch.int32)
    counts = logits.new_empty(rows, dtype=torch.int32)
    bitsets = logits.new_zeros((rows, bitset_bytes(logits.shape[1])), dtype=torch.uint8)
    if not _runs_triton(logits):
        fill = _fill_on_cpu
    else:
        from prime_rl.inference.patches.capture_kernel import fill_with_triton as fill  # type: ignore[assignment]
    fill(logits, cu_num_logits, num_sampled, rows_per_request, ids, counts, bitsets)
    return ids, counts, bitsets


def sampled_rows(
    rows: int, rows_per_request: int, num_sampled: np.ndarray | None
) -> tuple[np.ndarray, list[int] | None]:
    """The rows that the scheduler takes and, if a request has several, where each request's begin among them.

    `num_sampled` can be less than it was at capture: vLLM discards the tokens of unfinished prefills afterwards.
    """
    if rows_per_request == 1:
        return np.arange(rows), None
    if num_sampled is None:
        raise ValueError("masks with several rows a request need num_sampled_tokens")
    return np.flatnonzero(np.arange(rows_per_request) < num_sampled[:, None]), [0, *num_sampled.cumsum().tolist()]


def scheduler_lists(
    ids: np.ndarray,
    counts: np.ndarray,
    first_rows: list[int] | None,
    logprobs: np.ndarray | None = None,
    tails: TailDraws | None = None,
    draws: np.ndarray | None = None,
) -> SamplingMaskLists:
    """Masks as vLLM's scheduler takes them. Behind the ids of a row that has any come its first `draws` of `tails`."""
    ids = ids.astype(np.int32, copy=False)
    if tails is not None and draws is not None:
        words, added = tails.to_words(), WORDS_PER_DRAW * draws * (counts > 0)
        places, counts = counts.cumsum().repeat(added), counts + added
        ids = np.insert(ids, places, words[np.arange(words.shape[1]) < added[:, None]])
        logprobs = None if logprobs is None else np.insert(logprobs, places, 0)
    offsets = np.concatenate(([0], counts.cumsum()))
    return SamplingMaskLists(ids if logprobs is None else scored_ids(ids, logprobs), offsets, first_rows)


def _fill_on_cpu(
    logits: torch.Tensor,
    cu_num_logits: torch.Tensor,
    num_sampled: torch.Tensor,
    rows_per_request: int,
    *outputs: torch.Tensor,
) -> None:
    ids, counts, bitsets = (tensor.numpy() for tensor in outputs)
    counts.fill(0)
    for request, (first, sampled) in enumerate(zip(cu_num_logits.tolist(), num_sampled.tolist(), strict=False)):
        for slot in range(min(sampled, rows_per_request)):
            row = request * rows_per_request + slot
            kept = np.isfinite(logits[first + slot].detach().float().numpy())
            counts[row] = count = np.count_nonzero(kept)
            if count > ids.shape[1]:
                bitsets[row] = np.packbits(kept, bitorder="little")
            if ids.shape[1]:
                ids[row, :count] = kept.nonzero()[0][: ids.shape[1]]


def _fetch(table: torch.Tensor, rows: list[int]) -> Sequence[np.ndarray]:
    """Copy just these rows to the host, on a stream of their own: the main one is busy with the next forward pass."""
    if not rows or table.is_cpu:
        return [table[row].numpy() for row in rows]
    fetched = torch.empty((len(rows), table.shape[1]), dtype=table.dtype, device="cpu", pin_memory=True)
    stream = _side_stream(table.device)
    with stream:
        for into, row in zip(fetched, rows, strict=True):
            into.copy_(table[row], non_blocking=True)
    stream.synchronize()
    return list(fetched.numpy())


@functools.cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)
