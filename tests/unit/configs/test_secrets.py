"""Which settings are hidden, from whom, and in which messages."""

import hashlib
import json
import os
import stat
import subprocess
import sys
from typing import Any, get_args, get_origin

import pytest
import tomli_w

from prime_rl.configs import secrets
from prime_rl.configs.commands import RLConfig, SFTConfig
from prime_rl.configs.loading import load_config
from prime_rl.configs.secrets import MARK, hide_secrets, is_private, refuse_marks, scrub
from prime_rl.configs.tree import flatten, plain_type, tables
from prime_rl.errors import UserError
from prime_rl.launcher.supervisor import Log

TABLE = {
    "data": {"path": "a.csv"},
    "rewards": [{"function": "a.py:judge", "kwargs": {"url": "http://host/judge?key=hush1", "also": [{"a": "hush2"}]}}],
}
ENVIRONMENT = {
    "env": {"taskset": {"id": "words.py", "judge": {"id": "hush3"}, "size": 7}, "agent": {"harness": {"id": "null"}}}
}
SETTINGS = {
    "env_vars": {"OPENAI_KEY": "hush4"},
    "trainer": {
        "env_vars": {"A": "hush5"},
        "loss": {"type": "custom", "import_path": "a.py:f", "kwargs": {"b": "hush6"}},
    },
    "inference": {"vllm": {"note": "hush7", "quantization": "fp8", "max_num_seqs": 4}},
    "orchestrator": {"train": {"source": [TABLE, ENVIRONMENT]}, "client": {"base_url": ["http://me:hush8@host:1/v1"]}},
    "slurm": {"pre_run_command": "export A=hush9", "options": {"export": "ALL,B=hush10", "qos": "high"}},
}


@pytest.fixture(autouse=True)
def fresh_user(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(secrets, "_loaded", {})
    secrets._user_key.cache_clear()
    yield
    secrets._user_key.cache_clear()


def load(tmp_path, settings):
    (path := tmp_path / "a.toml").write_text(tomli_w.dumps(settings))
    return load_config(RLConfig, ["@", str(path)])


def test_secrets_are_hidden_by_place_and_what_users_compare_by_is_not(tmp_path):
    saved = load(tmp_path, SETTINGS).as_data()
    shown = hide_secrets(saved)
    assert json.dumps(saved).count("hush") == 10 and "hush" not in json.dumps(shown)
    source = "orchestrator.train.source"
    kept = {
        f"{source}.0.rewards.0.function": "a.py:judge",
        f"{source}.1.env.taskset.id": "words.py",
        f"{source}.1.env.taskset.size": 7,
        f"{source}.1.env.agent.harness.id": "null",
        "inference.vllm.quantization": "fp8",
        "slurm.options.qos": "high",
    }
    assert flatten(shown).items() >= kept.items()
    assert hide_secrets(shown) == shown
    in_pair = {"paired": {"arms": {"a": SETTINGS}, "grid": {key: [value] for key, value in flatten(SETTINGS).items()}}}
    assert "hush" not in json.dumps(hide_secrets(in_pair)) and json.dumps(hide_secrets(in_pair)).count("words.py") == 2


@pytest.mark.parametrize("model", [RLConfig, SFTConfig])
def test_every_table_that_takes_any_text_is_private_or_checked_elsewhere(model):
    public = {
        name
        for prefix, _, keys in tables(model)
        for name, field in keys.items()
        if get_origin(kind := plain_type(field.annotation)) is dict
        and get_args(kind)[1] in (Any, str)
        and not is_private([prefix.replace(".N.", ".0.") + name, "x"])
    }
    assert public <= {"sampling", "chat_template_kwargs", "json_schema"}


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("http://127.0.0.1:8000/v1", "http://127.0.0.1:8000/v1"),
        ("http://host:8000/@me", "http://host:8000/@me"),
        ("https://me:p@s/s@host/a", "https://*@host/a"),
        ("https://me:p@ss@host/a", "https://*@host/a"),
        ("https://token@host", "https://*@host"),
        ("postgres://me:a/b@host/db?sslkey=a&b=c#d", "postgres://*@host/db?*"),
        ("https:/host/rows.csv?sig=a", "https:/host/rows.csv?*"),
        ("Can't reach 'http://host/judge?key=x'. Is it up?", "Can't reach 'http://host/judge?*'. Is it up?"),
    ],
)
def test_a_url_keeps_its_host_and_path(url, shown):
    assert MARK.sub("*", hide_secrets(url)) == shown and hide_secrets(hide_secrets(url)) == hide_secrets(url)


def test_marks_tell_values_apart_and_only_their_owner_can_make_them(tmp_path):
    def mark(value, state):
        code = f"from prime_rl.configs.secrets import *; print(hide_secrets({value!r}, ['env_vars', 'A']), end='')"
        return subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | {"XDG_STATE_HOME": state}, text=True
        )

    own = hide_secrets("x", ["env_vars", "A"])
    assert own == mark("x", str(tmp_path / "state")) != hide_secrets("y", ["env_vars", "A"])
    assert own != mark("x", str(tmp_path / "another")) and hashlib.sha256(b"x").hexdigest()[:8] not in own
    (key,) = (tmp_path / "state/prime_rl").iterdir()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert MARK.fullmatch(mark("x", str(key / "not a folder")))


@pytest.mark.parametrize(
    "settings",
    [
        {"env_vars": {"PIN": 4242}},
        {"env_vars": "A=4242"},
        {"inference": {"vllm": ["4242"]}},
        {"orchestrator": {"train": {"source": {"env": {"key": "4242"}}}}},
        {"orchestrator": {"train": {"source": [{"rewards": [{"function": "f", "kwargs": "4242"}]}]}}},
        {"orchestrator": {"client": {"base_url": "ftp://me:4242@host"}}},
        {"orchestrator": {"algo": {"type": "opd", "teacher": {"name": "a", "base_url": "htp://host?key=4242"}}}},
    ],
)
def test_a_mistake_in_a_secret_does_not_quote_it(tmp_path, settings):
    with pytest.raises(UserError, match="line") as refusal:
        load(tmp_path, settings)
    assert "4242" not in str(refusal.value).replace(str(tmp_path), "")


def test_an_error_loses_the_secrets_that_it_quotes_and_nothing_else(tmp_path):
    built_in = {"function": "exact_match", "kwargs": {"column": "ground_truth"}}
    source = TABLE | {"rewards": [*TABLE["rewards"], built_in]}
    variables = {"OPENAI_KEY": "sk-123", "DEBUG": "true", "N": "1", "TMPDIR": str(tmp_path)}
    load(tmp_path, {"env_vars": variables, "orchestrator": {"train": {"source": [source]}}})
    assert scrub("Wrong key sk-123 for url: /judge?key=hush1") == (
        "Wrong key <env_vars.OPENAI_KEY> for url: /judge?<kwargs.url>"
    )
    plain = f"{tmp_path}/a.csv, line 1: ground_truth is not true"
    assert scrub(plain) == plain


def test_a_log_is_private_and_its_end_is_shown_without_secrets(tmp_path):
    load(tmp_path, {"env_vars": {"KEY": "sk-123"}})
    (path := tmp_path / "trainer.log").touch(0o644)
    with subprocess.Popen(["echo", "error: no sk-123 at http://host?a=b"], stdout=subprocess.PIPE) as process:
        tail = Log(path, process.stdout).tail(5)
    assert MARK.sub("*", tail).endswith("error: no <env_vars.KEY> at http://host?*")
    assert "sk-123" in path.read_text() and stat.S_IMODE(path.stat().st_mode) == 0o600


def test_marks_are_refused_as_values():
    refuse_marks(SETTINGS)
    with pytest.raises(UserError, match=r"owner can read env_vars\.OPENAI_KEY, "):
        refuse_marks(hide_secrets(SETTINGS))
