"""What the proof of a weight update costs the trainer and the server, on SmolLM2-135M in bfloat16."""

import itertools
import shutil
import sys
from pathlib import Path

import benchlib
import torch
from safetensors.torch import load_file

from prime_rl.checksums import weight_checksums
from prime_rl.configs.shared import ModelConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.trainer.model.policy import Policy
from prime_rl.trainer.ranks import Ranks
from prime_rl.trainer.state.broadcast import broadcast
from prime_rl.transport.weights import CHECKSUMS_FILE

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.servers import start_server


def main() -> None:
    rounds = benchlib.parser(__doc__).parse_args().rounds
    policy = Policy(
        ModelConfig(name=benchlib.MODEL, dtype="bfloat16"), TrainerConfig(), 256, Ranks(torch.device("cpu"))
    )
    with start_server(benchlib.MODEL) as server:
        proven, plain, versions = server.weights_dir / "proven", server.weights_dir / "plain", itertools.count(1)
        broadcast(policy, proven)
        shutil.copytree(proven, plain, ignore=shutil.ignore_patterns(CHECKSUMS_FILE))
        tensors = load_file(proven / "model.safetensors")
        cases = {
            "trainer: a whole broadcast": lambda: broadcast(policy, server.weights_dir / "scratch"),
            "trainer: its checksums": lambda: weight_checksums(tensors.items()),
            "server: an update with proof": lambda: server.update_weights(next(versions), proven).raise_for_status(),
            "server: an update without": lambda: server.update_weights(next(versions), plain).raise_for_status(),
        }
        benchlib.report("A weight update", benchlib.interleave(cases, rounds))
        assert "matches the trainer's checksums" in server.log.read_text()


if __name__ == "__main__":
    main()
