"""Attention over a micro-batch, in which a token sees its own sequence and nothing else.

A long prefix is read in place, and the backward pass keeps only what it keeps for plain causal attention. A CPU
computes it with `tiled`, and a GPU with `flex`.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from prime_rl.trainer.attention.flex import block_mask, flex_attend
from prime_rl.trainer.attention.sight import Visibility
from prime_rl.trainer.attention.tiled import tiled_attend
from prime_rl.trainer.attention.tiles import cut_into_tiles
from prime_rl.trainer.packing import MicroBatch


@dataclass(frozen=True)
class Window:
    """What a layer with a sliding window gets in place of its mask. A token sees `size` tokens, itself among them."""

    size: int


@dataclass(frozen=True, eq=False)
class TreeAttention:
    """The attention of one micro-batch. Its layers share one plan for each window size."""

    micro_batch: MicroBatch
    plans: dict[int | None, Any] = field(default_factory=dict)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None = None) -> Tensor:
        """Takes [1, heads, nodes, width] and gives [1, nodes, heads, width]."""
        if window not in self.plans:
            visibility = Visibility.of(self.micro_batch, window)
            self.plans[window] = cut_into_tiles(visibility) if query.is_cpu else block_mask(visibility, query.device)
        return (tiled_attend if query.is_cpu else flex_attend)(query, key, value, self.plans[window], scale)


def window_as_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window | None:
    """A mask function for transformers. In some models only the mask tells a layer its window."""
    if use_vmap:  # set where a model lays a pattern of its own over the causal one
        raise NotImplementedError("its attention takes a mask of its own")
    return Window(local_size) if local_size else None


@torch.compiler.disable  # each micro-batch is another tree, for which a compiled layer would compile again
def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    tree_attention: TreeAttention | None = None,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """An attention function for transformers."""
    extras = [name for name in ("softcap", "s_aux", "position_bias") if options.get(name) is not None]
    if extras or not isinstance(attention_mask, Window | None) or tree_attention is None:
        raise NotImplementedError(f"its attention takes {' and '.join(extras) or 'a mask of its own'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return tree_attention(query, key, value, scale, attention_mask.size if attention_mask else None), None
