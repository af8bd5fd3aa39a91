"""The environment variables of the programs that a worker starts, which may run commands that the model wrote.

Users' own Python reads all of the shell's variables, since a judge needs its key. A program that is started with no
`env` of its own gets only those that say how to run programs on this machine, and the config's `env_vars`.

Replaces: the `os.environ` that verifiers' subprocess runtime sees, and the default `env` of `subprocess` and asyncio.
Why: verifiers passes on every variable that doesn't have "API_KEY" in its name, and Python passes on all.
Delete when: never for Python. For verifiers, when its runtime can be told what to pass on.
"""

import functools
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import uvloop
import verifiers.v1 as vf
from verifiers.v1.runtimes.backends import subprocess as local_runtime

MACHINE = re.compile(
    r"""
    HOME | USER | LOGNAME | SHELL | TERM | TZ | TMPDIR | LANG | LANGUAGE | LC_\w+ | XDG_RUNTIME_DIR
    | \w*PATH | \w+_HOME | VIRTUAL_ENV | CONDA_PREFIX | PYENV_ROOT | PYTHON(HOME|HASHSEED|UNBUFFERED|UTF8|IOENCODING)
    | CUDA_VISIBLE_DEVICES | \w+_NUM_THREADS | CC | CXX | DOCKER_(HOST|CONTEXT|CONFIG|TLS_VERIFY)
    | SSL_CERT_(FILE|DIR) | (REQUESTS|CURL)_CA_BUNDLE | NODE_EXTRA_CA_CERTS | PIP_CERT | (?i:(HTTPS?|ALL|NO)_PROXY)
    | (UV|PIP)_(CACHE_DIR|FIND_LINKS|INDEX_URL|EXTRA_INDEX_URL) | UV_(INDEX|DEFAULT_INDEX|NATIVE_TLS|PYTHON_INSTALL_DIR)
    """,
    re.VERBOSE,
)
LOGIN = re.compile(r"(^|://)[^/@]+@")  # in the address of a proxy or an index


def inherited(env_vars: Mapping[str, str]) -> dict[str, str]:
    machine = {name: os.environ[name] for name in filter(MACHINE.fullmatch, os.environ)}
    return {name: value for name, value in machine.items() if not LOGIN.search(value)} | dict(env_vars)


def limit_inheritance(env_vars: Mapping[str, str]) -> None:
    """Limit what programs inherit from now on. A `multiprocessing` pool runs users' own code, and inherits all."""

    def by_default(start: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(start)
        def started(*arguments: Any, env: Mapping[str, str] | None = None, **options: Any) -> Any:
            return start(*arguments, env=inherited(env_vars) if env is None else env, **options)

        return started

    def in_runtime(start: Callable[..., Any]) -> Callable[..., Any]:
        async def started(backend: object, runtime: vf.Runtime, argv: list[str], env: dict[str, str]) -> Any:
            return await start(backend, runtime, argv, inherited(env_vars) | runtime.process_env(env))

        return started

    for owner, name, wrap in (
        (subprocess.Popen, "__init__", by_default),
        (uvloop.Loop, "subprocess_exec", by_default),  # asyncio's own loop goes through Popen
        (uvloop.Loop, "subprocess_shell", by_default),
        (local_runtime.SubprocessBackend, "run", in_runtime),
        (local_runtime.SubprocessBackend, "exec", in_runtime),
    ):
        setattr(owner, name, wrap(getattr(owner, name)))
    local_runtime.os = SimpleNamespace(**vars(os) | {"environ": {}})
