"""A config that is too large or too deep is refused with its limit, before the work that it would take."""

import pytest

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.layers import MAX_DEPTH
from prime_rl.configs.loading import load_config
from prime_rl.configs.paired import MAX_RUNS, PairedConfig
from prime_rl.errors import UserError

KWARGS = "trainer.loss.kwargs"
DEEP_VALUES = {
    "lists": lambda depth: "[" * depth + "1" + "]" * depth,
    "tables": lambda depth: "{a = " * depth + "1" + "}" * depth,
    "dotted key": lambda depth: "{" + "a." * depth + "a = 1}",
    "quoted key": lambda depth: '{"' + "a." * depth + 'a" = 1}',
}


@pytest.fixture
def load(tmp_path):
    def load(text="", *flags):
        (tmp_path / "a.toml").write_text(f'trainer.loss.type = "custom"\ntrainer.loss.import_path = "a.py:f"\n{text}')
        return load_config(RLConfig, ["@", "reverse_text/tiny", "@", str(tmp_path / "a.toml"), *flags])

    return load


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n".join(f"grid.{KWARGS}.k{n} = {list(range(10))}" for n in range(6)), "1 x 1,000,000 x 1"),
        (f"grid.max_steps = {list(range(1, 20_001))}", "20,000 values"),
        ("arms = {a = {}, b = {}}\nseeds = [\n" + ",\n".join(map(str, range(20_000))) + "]", "2 x 1 x 20,000"),
        ("\n".join(f"arms.a{n} = {{}}" for n in range(MAX_RUNS + 1)), "1,001 x 1 x 1"),
        (f"grid.max_steps = {list(range(1, 41))}\nseeds = {list(range(26))}", "1 x 40 x 26"),
    ],
    ids=["grid", "one key", "seeds", "arms", "together"],
)
def test_a_pair_has_a_limit_on_its_runs(load, text, complaint):
    with pytest.raises(UserError, match=f"a.toml, line .*{complaint}, and a pair may have at most 1,000 runs"):
        load(f"[paired]\n{text}")


def test_a_pair_may_reach_the_limit():
    assert len(PairedConfig(grid={"max_steps": list(range(1, MAX_RUNS + 1))}).planned_arms()) == MAX_RUNS


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 20_000])
@pytest.mark.parametrize("kind", DEEP_VALUES)
def test_a_value_has_a_limit_on_its_depth(load, kind, depth):
    value = DEEP_VALUES[kind](depth)
    with pytest.raises(UserError, match=r"a.toml: tables and lists are nested more than 64 deep"):
        load(f"{KWARGS}.x = {value}")
    with pytest.raises(UserError, match=rf"^--{KWARGS}.x: tables and lists are nested more than 64 deep"):
        load("", f"--{KWARGS}.x", value)


def test_a_key_has_the_same_limit(load):
    key = KWARGS + ".a" * 20_000
    for arguments in ([f"{key} = 1"], [f"[{key}]"], ["", f"--{key}", "1"]):
        with pytest.raises(UserError, match="more than 64 deep") as refusal:
            load(*arguments)
        assert len(str(refusal.value)) < 400


@pytest.mark.parametrize("kind", DEEP_VALUES)
def test_a_value_within_the_limit_is_read_and_so_is_prose(load, kind):
    text = f"{KWARGS}.x = {DEEP_VALUES[kind](MAX_DEPTH - 5)}\n{KWARGS}.y = '''\n{'Be brief. ' * 100}'''"
    assert load(text).trainer.loss.kwargs.keys() == {"x", "y"}


def test_a_chain_of_files_has_a_limit(load, tmp_path):
    for n in range(MAX_DEPTH + 2):
        (tmp_path / f"{n}.toml").write_text(f'extends = "{n + 1}.toml"')
    with pytest.raises(UserError, match="chain of more than 64 files"):
        load('extends = "0.toml"')


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("seed =\N{NO-BREAK SPACE}1", "NO-BREAK SPACE"),
        ("run.name = “a”", "LEFT DOUBLE QUOTATION"),
        ("```", "code fence"),
    ],
)
def test_a_character_that_was_pasted_into_a_config_is_named(load, text, cause):
    with pytest.raises(UserError, match=f"not valid TOML.*line 3.*{cause}"):
        load(text)
