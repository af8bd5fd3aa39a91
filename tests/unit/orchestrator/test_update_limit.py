import pytest

from prime_rl.configs.orchestrator import ClientConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.orchestrator.servers.updates import WeightUpdates
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run
from prime_rl.transport.weights import ADAPTER_FILE


@pytest.mark.parametrize("sent_by", ["filesystem", "nccl", "adapter"])
def test_the_default_limit_for_a_weight_update_grows_with_the_weights(tmp_path, sent_by):
    run = Run(RunFolder(tmp_path / "run"), ModelConfig(name=str(tmp_path)), max_steps=1, seq_len=8)
    run.folder.broadcast(1).mkdir(parents=True)
    if sent_by == "adapter":
        (run.folder.broadcast(1) / ADAPTER_FILE).write_bytes(b"small")
    for shard in "ab":
        with ((run.folder.broadcast(1) if sent_by == "filesystem" else tmp_path) / f"{shard}.safetensors").open(
            "wb"
        ) as file:
            file.truncate(7 * 10**9)  # sparse, so it takes no room
    assert WeightUpdates(ClientConfig(), run).limit_s(1) == 300 + 14 * 50
