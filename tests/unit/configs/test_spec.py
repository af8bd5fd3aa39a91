import json

import pytest

from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.layers import SHIPPED_CONFIGS
from prime_rl.configs.loading import load_config
from prime_rl.configs.spec import Spec, compile_spec

SOURCE = "--orchestrator.train.source.0"
CENTERED = f"--trainer.loss.score-centering true --orchestrator.train.sampling.top-p 1 {SOURCE}.sampling.top-p 0.9"
CASES = [
    *(f"@ {path}" for path in SHIPPED_CONFIGS.glob("reverse_text/*.toml")),
    f"@ reverse_text/tiny {CENTERED}",
    "@ reverse_text/moe --trainer.enable-router-replay --inference.vllm.max-num-seqs None --no-ckpt",
    "@ reverse_text/qwen3_sft --no-ckpt --eval.source.0.env.taskset.id reverse-text",
]


def compiled(arguments, command=None):
    return compile_spec(load_config(SFTConfig if "_sft" in arguments else RLConfig, arguments.split()), command)


@pytest.mark.parametrize("arguments", CASES, ids=range(len(CASES)))
def test_a_process_reads_the_spec_that_the_launcher_saved(arguments):
    spec = compiled(arguments)
    read = Spec.model_validate(json.loads(json.dumps(spec.model_dump(mode="json"))))
    assert read.model_dump() == spec.model_dump()


def test_it_has_only_the_parts_that_run_and_they_know_what_the_others_need():
    parts = ("inference", "orchestrator", "trainer", "sft")
    for command, expected in {"rl": parts[:3], "orchestrator": parts[:2], "trainer": parts[2:3]}.items():
        spec = compiled("@ reverse_text/tiny", command)
        assert tuple(part for part in parts if getattr(spec, part)) == expected
    spec = compiled(f"@ reverse_text/moe {CENTERED} --trainer.enable-router-replay")
    sampling = spec.orchestrator.samplings()["orchestrator.train.source.0.sampling"]
    assert sampling.mask_logprobs and sampling.routed_experts and spec.inference.routed_experts
    assert "mask_logprobs" not in str(spec.settings)  # so a resume or an arm can change the loss alone
