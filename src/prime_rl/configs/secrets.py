"""The settings that only a run's owner may read, and what others see in their place.

A secret is known by its place in the config, never by its name: any string in a table that is passed on to other code,
and the login and query of any URL.
"""

import hmac
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from prime_rl.configs.tree import Key, dotted, leaves, value_at
from prime_rl.errors import UserError

# These match a dotted key without its items' numbers, and with a dot at each end.
PRIVATE_KEY = re.compile(r"\.(env_vars|kwargs|source\.env|inference\.vllm|slurm\.(pre_run_command|options\.export))\.")
CHOICE_KEY = re.compile(  # within those tables, the choices that users compare runs by
    r"""\.source\.env\.(id|\w+\.(model|harness\.id|runtime\.type)
            |taskset\.(id|instruction|prompts\.(path|dataset|dataset_split|column)))\.$
    |\.inference\.vllm\.(quantization|kv_cache_dtype|max_model_len|scheduling_policy|tool_call_parser|reasoning_parser
            |(attention|moe|all2all|distributed_executor)_backend)\.$""",
    re.VERBOSE,
)
URL = re.compile(  # a `Path` keeps only one of the two slashes
    r"""(?P<scheme>\w://|https?:/(?!/)) (?:(?P<login>[^\s/?:\[]+:(?!\d+[/?])\S{1,256}|[^\s/?]+)@)?
    (?P<place>[^\s?#]*) (?:[?#](?P<query>\S*[^\s'".,;:)]))?""",
    re.VERBOSE,
)
MARK = re.compile(r"<hidden:[0-9a-f]{8}>")
NO_VALUE = ("", "None")
MIN_QUOTED_CHARS, MAX_WORD_CHARS = 4, 8

_loaded: dict[str, str] = {}  # the secrets of the configs that this process has read, each with its key


def is_private(key: Key) -> bool:
    name = re.sub(r"\.\d+(?=\.)", "", f".{dotted(key)}.")
    return bool(PRIVATE_KEY.search(name)) and not CHOICE_KEY.search(name)


def hide_secrets(data: Any, key: Key = ()) -> Any:
    """The settings at a key, with a mark for each secret. One user's marks are equal where the secrets are."""
    if isinstance(data, dict):
        return {name: hide_secrets(value, [*key, name]) for name, value in data.items()}
    if isinstance(data, list):
        return [hide_secrets(value, [*key, index]) for index, value in enumerate(data)]
    if not isinstance(data, str) or data in NO_VALUE:
        return data
    return _mark(data) if is_private(key) else URL.sub(_hidden_url, data)


def holds_secret(data: Any, key: Key) -> bool:
    """Whether the settings at a key have a secret, or the mark of one."""
    return MARK.search(str(hide_secrets(data, key))) is not None


def quoted(value: Any, key: Key) -> str:
    """The start of a key's value, for a message about a mistake in it. That may be a secret of the wrong type."""
    if is_private(key):
        return f"of type {type(value).__name__}"
    return f"{hide_secrets(value, key)!r:.60}"


def refuse_marks(data: dict[str, Any]) -> None:
    """Settings that were copied from where secrets are hidden would pass the marks on as values."""
    if keys := [dotted(key) for key, value in leaves(data) if isinstance(value, str) and MARK.search(value)]:
        raise UserError(f"Only the run's owner can read {', '.join(keys)}. Give values of your own.")


def remember_secrets(data: dict[str, Any]) -> None:
    """Note a config's secrets for `scrub`."""
    for key, value in leaves(data):
        if isinstance(value, str) and not _is_for_built_in_reward(data, key):
            _loaded.update(dict.fromkeys(filter(_stands_out, _secrets_in(value, key)), dotted(key[-2:])))


def scrub(text: str) -> str:
    """Text from other code, such as an error, without URLs' logins and queries, or the secrets of a loaded config."""
    return scrub_values(URL.sub(_hidden_url, text))


def scrub_values(text: str) -> str:
    """Text with a key's name in place of each secret of a loaded config."""
    for secret in sorted(_loaded, key=len, reverse=True):
        text = text.replace(secret, f"<{_loaded[secret]}>")
    return text


def _secrets_in(value: str, key: Key) -> Iterator[str]:
    """An HTTP library quotes a URL piece by piece."""
    if is_private(key):
        yield value
    for url in URL.finditer(value):
        login, query = url["login"] or "", url["query"] or ""
        yield from (login, login.partition(":")[2], query, *(pair.partition("=")[2] for pair in query.split("&")))


def _stands_out(secret: str) -> bool:
    """To replace each `1`, `true` or `/tmp` in a message would garble it."""
    is_word = len(secret) <= MAX_WORD_CHARS and (secret.isalpha() or secret.isdecimal())
    return len(secret) >= MIN_QUOTED_CHARS and not is_word and not os.path.exists(secret)


def _is_for_built_in_reward(data: dict[str, Any], key: Key) -> bool:
    """Our own messages about such a keyword have to name the column that it gives."""
    return list(key[-2:]) == ["kwargs", "column"] and str(value_at(data, [*key[:-2], "function"]) or "").isidentifier()


def _hidden_url(url: re.Match[str]) -> str:
    login, query = url["login"], url["query"]
    return url["scheme"] + (f"{_mark(login)}@" if login else "") + url["place"] + (f"?{_mark(query)}" if query else "")


def _mark(secret: str) -> str:
    """The digest is keyed, so nobody else can test a guess against it."""
    if MARK.fullmatch(secret):
        return secret
    return f"<hidden:{hmac.digest(_user_key(), secret.encode(errors='backslashreplace'), 'sha256').hex()[:8]}>"


@cache
def _user_key() -> bytes:
    """Made at its first use. Where it can't be kept, marks agree only within one command."""
    key = secrets.token_bytes(32)
    with suppress(OSError, RuntimeError):  # the second is for a user with no home
        path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "prime_rl" / "key"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as scratch, suppress(FileExistsError):
                scratch.write(key)
                os.fsync(scratch.fileno())
                os.link(scratch.name, path)  # it appears whole and private, and the first of two processes wins
        return path.read_bytes() or key
    return key
