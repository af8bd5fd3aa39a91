"""An adapter as the starting model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from prime_rl.configs.shared import ModelConfig
from prime_rl.entrypoints import export_model
from prime_rl.errors import UserError
from prime_rl.models.local import local_model
from tests.peft_adapters import save_adapter
from tests.trainer_cases import plain_model

STORED = Path(__file__).parents[2] / "stored"
IDS = torch.tensor([[4, 50, 51, 52, 2, 5]])

pytestmark = pytest.mark.slow


def export(*arguments):
    export_model.run(export_model.parser().parse_args(list(map(str, arguments))))


@pytest.mark.parametrize(
    "settings",
    [{}, {"use_rslora": True, "modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}],
    ids=str,
)
def test_an_adapter_of_pefts_is_exported_as_peft_runs_it(tiny_model, tmp_path, settings):
    adapted = save_adapter(tiny_model, tmp_path / "adapter", **settings)
    export(tmp_path / "adapter", "--output-dir", tmp_path / "merged")
    torch.testing.assert_close(plain_model(tmp_path / "merged")(IDS).logits, adapted(IDS).logits, atol=1e-4, rtol=0)


def test_one_of_ours_gives_what_its_run_exports_and_knows_its_base(tiny_model, tmp_path):
    run, base = STORED / "lora_v1", STORED / "v2/weights"
    export(run, "--base", base, "--output-dir", tmp_path / "run")
    export(run / "weights", "--base", base, "--output-dir", tmp_path / "adapter")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("run", "adapter")))
    with pytest.raises(UserError, match="is not the base that the adapter was trained on"):
        export(run / "weights", "--base", tiny_model, "--output-dir", tmp_path / "wrong")


def test_an_adapter_that_cannot_be_merged_says_why(tiny_model, tmp_path):
    save_adapter(shutil.copytree(tiny_model, tmp_path / "base"), folder := tmp_path / "adapter")
    settings = folder / "adapter_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"use_dora": True}))
    with pytest.raises(UserError, match="sets use_dora"):
        export(folder, "--output-dir", tmp_path / "merged")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(UserError, match=r"The base of the adapter .* is not at .*base"):
        local_model(ModelConfig(name=str(folder)), 0)
