"""One layer's attention over a pack: FlexAttention on a GPU, and tiles on a CPU."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpu_checks.common import Bench, Result, relative_gap
from prime_rl.trainer.model.attention import TreeAttention
from prime_rl.trainer.packing import pack_sequences

ERROR, MOST_KEPT = 0.02, 1.2


def plain_attention(query: Tensor, key: Tensor, value: Tensor, window: int | None) -> Tensor:
    """One sequence, in float32. Gives [tokens, heads, width]."""
    positions = torch.arange(query.shape[2], device=query.device)
    distance = positions[:, None] - positions
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    sees = (distance >= 0) & (distance < (window or len(positions)))
    return functional.scaled_dot_product_attention(query, key, value, sees)[0].transpose(0, 1)


def check_attention(bench: Bench, windowed: bool) -> Result:
    sizes, long, kept = bench.sizes, bench.sizes.long, {}
    window, heads = sizes.window if windowed else None, sizes.width // sizes.head_dim
    sequences = [np.repeat([0, 1 + at], [long.prompt_tokens, long.answer_tokens]) for at in range(long.answers)]
    (micro_batch,) = pack_sequences(sequences, sum(map(len, sequences)))
    attend = partial(TreeAttention(micro_batch), scale=sizes.head_dim**-0.5, window=window)

    def random(count: int) -> Tensor:
        return torch.randn(1, len(micro_batch.token_ids), count, sizes.head_dim, device=bench.device).bfloat16()

    states, upstream = (
        [random(n).transpose(1, 2).requires_grad_() for n in (2 * heads, heads, heads)],
        random(2 * heads),
    )

    def ours() -> tuple[Tensor, ...]:
        output = attend(*states)
        return output, *torch.autograd.grad(output, states, upstream)

    wide, expected = [each.detach().float().requires_grad_() for each in states], torch.zeros_like(upstream).float()
    for at, path in enumerate(micro_batch.paths):
        own = slice(long.prompt_tokens if at else 0, None)  # the prompt's outputs count once
        output = plain_attention(*(each[:, :, path] for each in wide), window)[own]
        output.backward(upstream[0, path[own]].float())
        expected[0, path[own]] = output.detach()
    names, wanted = ("output", "queries' gradient", "keys' gradient", "values' gradient"), [each.grad for each in wide]
    errors = {name: (relative_gap(*two), ERROR) for name, *two in zip(names, ours(), [expected, *wanted], strict=True)}

    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.setdefault(each.data_ptr(), each), lambda t: t):
        least = sum(each.nbytes for each in (*states, attend(*states)))
    errors["bytes kept, over its inputs and output"] = sum(each.nbytes for each in kept.values()) / least, MOST_KEPT
    work = f"{long.prompt_tokens:,} + {long.answers} x {long.answer_tokens} tokens"
    return Result(errors, *bench.measure(ours), work)


CHECKS = {
    "attention": partial(check_attention, windowed=False),
    "windowed_attention": partial(check_attention, windowed=True),
}
