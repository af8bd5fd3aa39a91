"""The logits of wide masks, picked out of the tiles of the whole product."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay.sparse import entries
from prime_rl.trainer.replay.tiles import HeadGradients, logit_tiles, product_dtype, spans, tile_shape, weight_blocks


def wide_logits(hidden: Tensor, weight: Tensor, masks: SamplingMasks, picked: np.ndarray) -> Tensor:
    """The same as `sparse_logits`, and faster where masks hold much of the vocabulary."""
    _, rows, ids = entries(masks.take(picked), hidden.device)
    hidden = hidden.index_select(0, torch.from_numpy(np.flatnonzero(picked)).to(hidden.device))
    dtype = product_dtype(hidden, weight, replay=True)
    with torch.autocast(hidden.device.type, enabled=False):
        return _PickedLogits.apply(hidden.to(dtype), weight, rows, ids)


class _PickedLogits(torch.autograd.Function):
    """`(hidden @ weight.T)[rows, ids]`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, weight, rows, ids)
        picked, tiles = torch.empty_like(ids, dtype=torch.float32), _entries_by_tile(hidden, weight, rows, ids)
        for columns, block in weight_blocks(weight, hidden.dtype):
            for span, logits in logit_tiles(hidden, block):
                here = next(tiles)
                picked[here] = logits[rows[here] - span.start, ids[here] - columns.start]
        return picked

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, ids = ctx.saved_tensors
        gradients = HeadGradients(hidden, weight, ctx.needs_input_grad)
        tiles = _entries_by_tile(hidden, weight, rows, ids)
        with torch.autocast(hidden.device.type, enabled=False):
            for columns, block in gradients.blocks():
                for span in spans(hidden, axis=0):
                    here, tile = next(tiles), grad.new_zeros(span.stop - span.start, len(block))
                    tile[rows[here] - span.start, ids[here] - columns.start] = grad[here]
                    gradients.add(span, tile)
        return gradients.by_hidden, gradients.by_weight, None, None


def _entries_by_tile(hidden: Tensor, weight: Tensor, rows: Tensor, ids: Tensor) -> Iterator[Tensor]:
    """The entries that lie in each tile, block after block."""
    (height, width), per_block = tile_shape(hidden.device), len(spans(hidden, axis=0))
    tiles = ids // width * per_block + rows // height
    counts = tiles.bincount(minlength=per_block * len(spans(weight, axis=1)))
    return iter(tiles.argsort(stable=True).split(counts.tolist()))
