import pytest

from prime_rl.orchestrator.client.client import Weights
from prime_rl.transport.weights import ADAPTER_FILE


@pytest.mark.parametrize("sent_by", ["filesystem", "nccl", "adapter"])
def test_the_default_limit_for_a_weight_update_grows_with_the_weights(tmp_path, sent_by):
    broadcast = tmp_path / "broadcast"
    broadcast.mkdir()
    if sent_by == "adapter":
        (broadcast / ADAPTER_FILE).write_bytes(b"small")
    for shard in "ab":
        with ((broadcast if sent_by == "filesystem" else tmp_path) / f"{shard}.safetensors").open("wb") as file:
            file.truncate(7 * 10**9)  # sparse, so it takes no room
    assert Weights(1, broadcast, tmp_path).time_limit_s(300) == 300 + 14 * 50
