"""Random decode steps, and the plain reference for their masks."""

from dataclasses import dataclass

import numpy as np
import torch

from prime_rl.inference.patches.mask_logprobs import LEAST_LOGPROB, SCORED_ID, is_scored

VOCAB_SIZE = 4_203  # Over one block of the kernel, and not a whole number of bytes.
EDGE_WIDTHS = [1, 511, 512, 513, VOCAB_SIZE]


@dataclass
class Step:
    logits: torch.Tensor
    cu_num_logits: torch.Tensor
    num_sampled: torch.Tensor
    rows_per_request: int

    def capture(self, tensors, max_num_kept):
        return tensors.from_logits(
            self.logits, self.cu_num_logits, self.num_sampled, max_num_kept, self.rows_per_request
        )

    def read(self, captured):
        return by_request(captured.tolists(self.num_sampled.cpu().numpy()), self.num_sampled.tolist())

    def expected(self):
        return [
            [self.logits[first + slot].isfinite().nonzero().flatten().tolist() for slot in range(sampled)]
            for first, sampled in zip(self.cu_num_logits.tolist(), self.num_sampled.tolist(), strict=False)
        ]

    def assert_reads_as(self, ours, stock):
        """vLLM's own tensors are uninitialised past a row's ids, and on a GPU in the bitsets of empty rows."""
        width = stock.token_ids.shape[1]
        listed = torch.arange(width, device=stock.counts.device) < stock.counts[:, None]
        assert torch.equal(ours.counts, stock.counts)
        assert torch.equal(ours.token_ids, stock.token_ids.where(listed, -1))
        assert torch.equal(ours.packed_mask, (stock.packed_mask * listed[:, :1]).cpu())
        assert not ours.overflow_bitsets[ours.counts <= width].any()

    def assert_has_logprobs(self, captured):
        records = captured.tolists(self.num_sampled.cpu().numpy()).token_ids.view(SCORED_ID)
        firsts = zip(self.cu_num_logits.tolist(), self.num_sampled.tolist(), strict=False)
        rows = [self.logits[first + slot].double().cpu() for first, sampled in firsts for slot in range(sampled)]
        assert records["id"].tolist() == [token for masks in self.expected() for mask in masks for token in mask]
        assert_float16_of(records["logprob"], torch.cat([row[row.isfinite()].log_softmax(0) for row in rows]))


def assert_float16_of(found, exact):
    assert found.dtype == np.float16
    np.testing.assert_allclose(found.astype(float), exact.clamp(min=LEAST_LOGPROB), rtol=2**-11, atol=2e-6)


def by_request(lists, num_sampled):
    """Reads masks as vLLM's scheduler does."""
    if is_scored(lists.token_ids):
        lists = lists._replace(token_ids=lists.token_ids.view(SCORED_ID)["id"])
    assert lists.token_ids.dtype == np.int32
    return [lists.slice_request(i, n).to_nested_list() if n else [] for i, n in enumerate(num_sampled)]


def random_step(seed, dtype=torch.float32, rows_per_request=1, device="cpu"):
    """Has masks of each edge width, masks widened by ties, narrow masks, and a request that sampled nothing."""
    rng = np.random.default_rng(seed)
    widths = [*EDGE_WIDTHS, "ties", int(rng.integers(2, 40)), None]
    rows, cu_num_logits, num_sampled = [], [0], []
    for index in rng.permutation(len(widths)):
        num_logits = int(rng.integers(1, rows_per_request + 1))
        rows += [_row(rng, widths[index] or 5) for _ in range(num_logits)]
        cu_num_logits.append(len(rows))
        num_sampled.append(int(rng.integers(1, num_logits + 1)) if widths[index] else 0)
    # vLLM's logits are a view of a padded vocabulary.
    logits = torch.nn.functional.pad(torch.stack(rows), (0, 21)).to(device, dtype)[:, :VOCAB_SIZE]
    as_int32 = {"dtype": torch.int32, "device": device}
    return Step(
        logits, torch.tensor(cu_num_logits, **as_int32), torch.tensor(num_sampled, **as_int32), rows_per_request
    )


def _row(rng, width):
    values = torch.from_numpy(rng.normal(size=VOCAB_SIZE).astype(np.float32))
    if width == "ties":
        values = values.round()
        return values.masked_fill(values < values.topk(512).values[-1], -torch.inf)
    values[::7] -= 1e5 * (width > 500)  # further down than a float16 reaches
    dropped = rng.permutation(VOCAB_SIZE)[width:]
    values[dropped] = -torch.inf
    values[dropped[:1]], values[dropped[1:2]] = torch.nan, torch.inf
    return values
