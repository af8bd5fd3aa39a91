"""What Qwen3-0.6B's layers keep for the backward pass, in bfloat16, and the time of a forward and backward pass.

A few layers with random weights are run, on one sequence. The bytes are scaled to the model's 28 layers.
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import benchlib
import numpy as np
import torch

from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.model.probe import hidden_states
from prime_rl.trainer.packing import pack_sequences
from prime_rl.trainer.ranks import Ranks

sys.path.insert(0, str(Path(__file__).parents[1] / "scripts"))
from gpu_checks.common import FULL, Bench
from gpu_checks.training import model_folder

OWN, FUSED, COMPILED = "transformers' norms", "fused norms", "compile"


def forward(policy: Policy, tokens: int) -> torch.Tensor:
    (pack,) = pack_sequences([np.arange(tokens) % policy.vocab_size], tokens)
    return hidden_states(policy.model, pack, policy.ranks.device)


def kept_bytes(policy: Policy, tokens: int) -> int:
    kept, weights = {}, {weight.untyped_storage().data_ptr() for weight in policy.parameters()}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        forward(policy, tokens)
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


def main() -> None:
    parser = benchlib.parser(__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--compile", action="store_true", help="add that arm, which takes a minute or two to start")
    args = parser.parse_args()
    with TemporaryDirectory() as scratch:
        bench = Bench(args.device, replace(FULL, vocab_size=1024), Path(scratch))
        source = ModelConfig(name=str(model_folder(bench, "dense", args.layers)), dtype="bfloat16")
        load = partial(Policy, source, seq_len=args.tokens, ranks=Ranks(torch.device(args.device)))
        policies = {OWN: load(TrainerConfig()), FUSED: load(TrainerConfig())}
        if args.compile:
            policies[COMPILED] = load(TrainerConfig(model={"compile": True}))
    for module in policies[OWN].modules():
        if type(module).__name__.endswith("RMSNorm"):
            del module.forward
    arms = {name: lambda each=each: forward(each, args.tokens).sum().backward() for name, each in policies.items()}
    timings = benchlib.interleave(arms, args.rounds, args.device)
    benchlib.report(f"{args.tokens:,} tokens through {args.layers} layers and back", timings, args.device)
    for name, policy in policies.items():
        mib = kept_bytes(policy, args.tokens) / args.tokens / args.layers * FULL.layers / 2**20
        print(f"Kept with {name}: {mib:.2f} MiB a token")


if __name__ == "__main__":
    main()
