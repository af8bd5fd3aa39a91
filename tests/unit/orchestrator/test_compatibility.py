"""A source's own sampling counts in what a run needs of its servers."""

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.spec import compile_spec
from prime_rl.errors import UserError
from prime_rl.orchestrator.client.client import Requirements
from prime_rl.transport.wire import ServerStatus


def with_second_source(shared=1.0, **sampling):
    env = {"taskset": {"id": "reverse-text"}}
    sources = [{"name": "plain", "env": env}, {"name": "own", "env": env, "sampling": sampling}]
    return OrchestratorConfig(train={"sampling": {"top_p": shared}, "source": sources})


def needed_patches(config, mask_path):
    return Requirements(config.samplings(), 128).patches(mask_path)


def check_server(url, status, config, token_count, trains=True):
    Requirements(config.samplings(), token_count, trains=trains).check(url, status)


def test_a_patch_is_needed_for_the_source_that_has_no_top_k_bound():
    assert needed_patches(with_second_source(0.9, top_p=0.5), "sparse").keys() == {"packed_masks", "sparse_capture"}
    needed = needed_patches(with_second_source(0.9, top_p=0.5, top_k=-1), "sparse")
    assert "`orchestrator.train.source.1.sampling`" in needed["per_request_masks"]
    assert needed_patches(with_second_source(temperature=0.5), "sparse") == {}


@pytest.mark.parametrize(
    "setting", [{"mask_logprobs": True}, {"min_tokens_to_keep": 2}, {"routed_experts": True}], ids=str
)
def test_a_server_that_would_ignore_a_setting_is_refused(setting):
    (name,), config = setting, with_second_source(0.9, **setting)
    patches = ["packed_masks", "sparse_capture"]
    check_server("url", ServerStatus("model", 128, 0, [*patches, name], "sparse", "processed"), config, 128)
    with pytest.raises(UserError, match=rf"lacks the patch {name}.*source\.1\.sampling\.{name}"):
        check_server("url", ServerStatus("model", 128, 0, patches, "sparse", "processed"), config, 128)


@pytest.mark.parametrize(
    ("sampling", "complaint"),
    [
        ({"mask_logprobs": True}, "needs masks"),
        ({"mask_logprobs": True, "top_p": 0.9, "replay": False}, "needs masks"),
        ({"min_tokens_to_keep": 3, "top_k": 2}, "more than top_k"),
    ],
)
def test_sampling_that_contradicts_itself_is_refused(sampling, complaint):
    with pytest.raises(ValueError, match=complaint):
        OrchestratorConfig(train={"sampling": sampling})


def test_raw_logprobs_are_refused_for_the_source_that_they_would_mislead():
    raw = ServerStatus("model", 128, 0, [], "stock", "raw")
    check_server("url", raw, with_second_source(max_completion_tokens=4), 128)
    with pytest.raises(UserError, match=r"temperature of `orchestrator\.train\.source\.1\.sampling`"):
        check_server("url", raw, with_second_source(temperature=0.5), 128)


def test_routing_replay_needs_a_server_that_captures_even_with_no_masks():
    config = with_second_source(temperature=0.5).with_routes()
    check_server("url", ServerStatus("model", 128, 0, ["routed_experts"], "stock", "processed"), config, 128)
    with pytest.raises(UserError, match=r"routing replay.*`routed_experts = true`"):
        check_server("url", ServerStatus("model", 128, 0, [], "stock", "processed"), config, 128)


def test_evals_of_a_run_that_stores_routes_need_no_server_that_captures():
    config, plain = with_second_source(routed_experts=True), ServerStatus("model", 128, 0, [], "stock", "processed")
    check_server("url", plain, config, 128, trains=False)
    with pytest.raises(UserError, match="lacks the patch routed_experts"):
        check_server("url", plain, config, 128)


def test_a_server_captures_routes_if_any_part_of_its_config_needs_them():
    def captures(**settings):
        return compile_spec(RLConfig(**settings), "inference").inference.routed_experts

    assert not captures()
    assert captures(inference={"routed_experts": True})
    assert captures(trainer={"enable_router_replay": True})
    assert captures(orchestrator=with_second_source(routed_experts=True))
