"""A whole LoRA run of the `rl` command, and its resume."""

from prime_rl.run.folder import RunFolder
from prime_rl.transport.weights import ADAPTER_FILE
from tests.integration.runs import SHORT, run
from tests.peft_adapters import read_adapter

ARGUMENTS = [
    *("@", "reverse_text/lora", *SHORT[2:]),
    *("--orchestrator.async-level", "0", "--no-orchestrator.eval", "--monitors.wandb.mode", "disabled"),
]


def test_the_server_samples_from_the_trainers_adapter_before_and_after_a_resume(tmp_path):
    run("rl", [*ARGUMENTS, "--max-steps", "2"], tmp_path)
    resumed = run("rl", [*ARGUMENTS, "--max-steps", "4", "--resume"], tmp_path)
    lines, last = resumed.metrics, RunFolder(resumed.folder).broadcast(3)
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert all(line["mismatch_kl/all/mean"] < 1e-6 and not line["inference/unproven_servers"] for line in lines)
    assert [file.name for file in last.glob("*.safetensors")] == [ADAPTER_FILE]
    assert min(each.abs().max() for name, each in read_adapter(last).tensors.items() if "lora_B" in name) > 1e-3
