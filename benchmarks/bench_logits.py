"""The CPU server's head on SmolLM2's own hidden states: what float32 logits cost, and the mismatch that they remove.

The KL is from the distribution that a token is drawn from to the one that exact logits give on the same mask.
"""

import benchlib
import torch

from prime_rl.algorithm.distributions import kl, normalize
from prime_rl.inference.cpu.head import float32_logits
from prime_rl.inference.cpu.layers import pack_linear
from prime_rl.inference.sampler import sample
from prime_rl.trainer.replay import mask_logprobs


@torch.no_grad()
def main() -> None:
    parser = benchlib.parser(__doc__)
    parser.add_argument("--rows", type=int, default=64, help="requests in a decode step")
    args = parser.parse_args()
    hidden, weight = benchlib.smollm2_head()
    (layer := torch.nn.Module()).weight = weight
    pack_linear(layer, remove_weight=False)
    heads = {
        "bfloat16": lambda x: layer.cpu_linear(x, weight, None),
        "float32, ours": lambda x: float32_logits(layer.cpu_linear(x, weight, None), x, weight, None, len(weight)),
        "float32, vLLM's": lambda x: x.float() @ weight.float().T,
    }
    settings, step = (
        {"top_k": benchlib.TOP_K, "top_p": benchlib.TOP_P},
        hidden[:: len(hidden) // args.rows].contiguous(),
    )
    arms = {name: lambda head=head: sample(head(step), **settings) for name, head in heads.items()}
    timings = benchlib.interleave(arms, args.rounds, turn_s=0.3)
    benchlib.report(f"The head and the sampler, {len(step)} x {weight.shape[1]} x {len(weight):,}", timings)
    for name, head in heads.items():
        drawn = sample(head(hidden), **settings, want_mask_logprobs=True)
        sizes = torch.from_numpy(drawn.masks.counts)
        mismatch = kl(normalize(drawn.mask_logprobs, sizes), mask_logprobs(hidden, weight, drawn.masks), sizes)
        print(f"KL with {name}: {mismatch.mean():.1e}")


if __name__ == "__main__":
    main()
