import re
import sys
import tomllib
from pathlib import Path

import pytest
import torch

from prime_rl.algorithm import Outcome
from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.loss import LossConfig
from prime_rl.configs.trainer import TrainerConfig
from prime_rl.errors import UserError
from prime_rl.tasks.advantages import load_advantage, try_advantage
from prime_rl.trainer.custom_loss import try_loss
from tests.trainer_cases import assert_same_gradients, gradients, make_batch, make_trainer, plain_model, plain_scores

PAGE = (Path(__file__).parents[3] / "docs/algorithms.md").read_text()
KINDS = {"loss": (LossConfig, try_loss), "advantage": (AlgoConfig, try_advantage)}


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def attempt(kind, code, import_path="my.py:f", **kwargs):
    """The code begins on line 2."""
    Path("my.py").write_text(f"from prime_rl.algorithm import LossOutputs\n{code}\n")
    model, trial = KINDS[kind]
    trial(model(type="custom", import_path=import_path, kwargs=kwargs))


def example(heading):
    """Save the section's Python under the name that its TOML gives. Returns both."""
    code, toml = re.search(rf"# {heading}\n.*?```python\n(.*?)```.*?```toml\n(.*?)```", PAGE, re.DOTALL).groups()
    Path(re.search(r'"(\w+\.py):', toml)[1]).write_text(code)
    return code, tomllib.loads(toml)


def test_the_loss_in_the_docs_trains(tiny_model):
    code, settings = example("Your own loss")
    config, model = TrainerConfig(**settings["trainer"]), plain_model(tiny_model)
    assert len(code.splitlines()) < 15
    try_loss(config.loss)
    batch, trainer = make_batch(model, noise=0.3), make_trainer(tiny_model, config)
    metrics = trainer.forward_backward(batch)
    ratios = [(plain_scores(model, each)[0] - torch.tensor(each.logprobs)).exp() for each in batch.rollouts]
    losses = [-each.advantage * 2 * (2 * (r - 1)).sigmoid() for each, r in zip(batch.rollouts, ratios, strict=True)]
    torch.cat(losses).mean().backward()
    assert_same_gradients(gradients(trainer), model)
    assert metrics["loss/ratio"] == pytest.approx(torch.cat(ratios).mean().item(), rel=1e-5)


def test_the_advantage_in_the_docs_leaves_one_out():
    config = AlgoConfig(**example("Your own advantage")[1]["orchestrator"]["algo"])
    try_advantage(config)
    assert load_advantage(config)([Outcome(reward, 1, 1, 1) for reward in (1, 0, 5)]) == [-1.5, -3, 4.5]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("", {"import_path": "other.py:f"}, r"there is no file .*other\.py"),
        ("", {"import_path": "my.py"}, "must be given as `file.py:function`"),
        ("", {"import_path": "no_such_module.f"}, "No module named 'no_such_module'"),
        ("def g(x): pass", {}, r"my\.py has no function `f`\. It has: g"),
        ("def f(x):\n  return (", {}, r"my\.py, line 3: .*SyntaxError"),
        ("import no_such_module", {}, r"my\.py, line 2: .*ModuleNotFoundError"),
        ("\ndef f(): pass", {}, r"my\.py, line 3: .*can't be called with \(inputs\)"),
        ("def f(x, scale): pass", {}, r"my\.py, line 2: .*missing a required argument: 'scale'"),
        ("def f(x): pass", {"scale": 1}, r"my\.py, line 2: .*unexpected keyword argument 'scale'"),
        ("async def f(x): pass", {}, r"my\.py, line 2: .*not `async`"),
        ("def g():\n  return 1 / 0\ndef f(x):\n  g()", {}, r"my\.py, line 3: .*raised ZeroDivisionError"),
        ("import json\ndef f(x):\n  json.loads('')", {}, r"my\.py, line 4: .*raised JSONDecodeError"),
        ("def f(x):\n  raise SystemExit(0)", {}, r"my\.py, line 3: .*raised SystemExit"),
        ("class F:\n  def __call__(self, x):\n    x.y\nf = F()", {}, r"my\.py, line 4: .*raised AttributeError"),
        ("def f(x): pass", {}, r"my\.py, line 2: .*must return .*and returned None"),
    ],
)
def test_a_function_that_cannot_be_loaded_or_called_is_named_with_its_line(kind, code, options, message):
    with pytest.raises(UserError, match=message):
        attempt(kind, code, **options)


@pytest.mark.parametrize(
    ("kind", "result", "message"),
    [
        ("loss", "x.log_ratio.sum()", "a `LossOutputs`"),
        ("loss", "LossOutputs(x.log_ratio)", r"a scalar tensor.*a Tensor of shape \(5,\)"),
        ("loss", "LossOutputs(x.log_ratio.sum().item())", "a scalar tensor"),
        ("loss", "LossOutputs(x.log_ratio.sum().detach())", "has no gradient"),
        ("loss", "LossOutputs(x.log_ratio.exp().add_(1).sum())", "modified by an inplace operation"),
        ("loss", "LossOutputs(x.log_ratio.sum(), [1])", "as `metrics` a dict"),
        ("loss", "LossOutputs(x.log_ratio.sum(), {'a': 'b'})", "as the metric `a`"),
        ("loss", "LossOutputs(x.log_ratio.sum(), {'mean': 1})", "`loss/mean` is taken"),
        ("advantage", "[[0, 1]] * 8", "one for each turn or token, for an outcome with 1 turns and 10 sampled tokens"),
        *(
            ("advantage", result, "a list of 8 finite numbers")
            for result in ("[0]", "0.5", "['1'] * 8", "[float('nan')] * 8", "dict(enumerate(x))", "x")
        ),
    ],
)
def test_a_result_of_the_wrong_shape_is_named_with_its_line(kind, result, message):
    with pytest.raises(UserError, match=rf"(?s)my\.py, line 2: the custom {kind} `my\.py:f` .*{message}"):
        attempt(kind, f"def f(x): return {result}")


@pytest.mark.parametrize(("import_path", "helper"), [("code/mine.py:f", "code/beside"), ("in_cwd.f", "in_cwd")])
def test_a_file_can_import_its_neighbour_and_a_module_can_lie_in_the_working_directory(import_path, helper):
    Path("code").mkdir()
    Path("code/mine.py").write_text("from beside import f")
    Path(f"{helper}.py").write_text("def f(group): return [7]")
    assert load_advantage(AlgoConfig(type="custom", import_path=import_path))([Outcome(1, 1, 1, 1)]) == [7]


def test_a_custom_advantage_gets_its_kwargs_and_the_penalised_rewards_and_may_return_an_array():
    Path("json.py").write_text(
        "import numpy\ndef f(group, scale): return scale * numpy.array([o.reward for o in group])"
    )
    penalty = {"num_input_tokens_weight": 0, "num_turns_weight": 0}
    config = AlgoConfig(type="custom", import_path="json.py:f", kwargs={"scale": 2}, length_penalty=penalty)
    assert load_advantage(config)([Outcome(1, 10, 5, 1), Outcome(1, 20, 5, 1)]) == [1.75, 1.5]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise ValueError('late')", r"my\.py, line 4: .*ValueError: late"),
        ("return LossOutputs(x.log_ratio.exp().add_(1).sum())", r"my\.py, line 2: .*inplace"),
    ],
)
def test_a_loss_that_fails_only_on_real_data_is_named_too(body, message, tiny_model):
    attempt("loss", f"def f(x):\n  if len(x.advantages) > 5:\n    {body}\n  return LossOutputs(x.log_ratio.sum())")
    config = TrainerConfig(loss={"type": "custom", "import_path": "my.py:f"})
    with pytest.raises(UserError, match=message):
        make_trainer(tiny_model, config).forward_backward(make_batch(plain_model(tiny_model)))
