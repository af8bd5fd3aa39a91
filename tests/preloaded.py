"""Python processes that start with the libraries imported: a server otherwise spends 14 seconds on that, and a run 27.

`subprocess.Popen` of a Python program forks a process that has imported torch, transformers, verifiers, W&B and vLLM,
and runs the program there. The child has the parent, session, streams, variables and command line that it would have
had, and imports our own code afresh. Its children start in the same way. Tests marked `cold` start real interpreters,
as all do with `--cold` or on a machine with a GPU.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import io
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from prime_rl.descendants import PR_SET_CHILD_SUBREAPER

LIBRARIES = [
    *("torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp", "torch.distributed.run", "httpcore"),
    *("transformers.modeling_utils", "transformers.generation.utils", "transformers.models.auto.tokenization_auto"),
    *("numba", "wandb"),
]
SERVER_LIBRARIES = [
    *(
        "vllm.entrypoints.launchers.api_server.entry",
        "vllm.entrypoints.generate.api_router",
        "vllm.v1.engine.async_llm",
    ),
    *("vllm.entrypoints.openai.decisions.api_router", "vllm.entrypoints.openai.responses.serving"),
    *("vllm.entrypoints.anthropic.api_router", "vllm.v1.worker.cpu_worker", "compressed_tensors"),
    *("model_hosting_container_standards.sagemaker", "vllm.model_executor.models.qwen3"),
]
# Variables that Python or a library reads as it loads. A child that wants other values needs a real interpreter.
READ_ON_IMPORT = ("HF_", "HOME", "LANG", "LC_", "NUMBA_", "PYTHONH", "PYTHONUTF8", "TRITON_INTERPRET", "XDG_CACHE")
MAX_REQUEST_BYTES = 2**17
BIN = Path(sys.executable).parent
LIBRARY_PATH = sys.path[1:]  # in the template, whose first entry is its folder
real_start = subprocess.Popen._execute_child


@dataclass(frozen=True)
class Program:
    words: list[str]
    env: dict[str, str]
    cwd: str
    new_session: bool

    @property
    def arguments(self):
        """What follows `python` and its flags."""
        if self.words[0] != sys.executable:
            return self.words
        return self.words[2:] if self.words[1] in ("-u", "-P") else self.words[1:]

    def can_fork(self, loaded_with):
        first = self.words[0]
        is_python = first == sys.executable or (Path(first).parent == BIN and Path(first).name != "vllm")
        if not is_python or (self.arguments[0].startswith("-") and self.arguments[0] not in ("-c", "-m")):
            return False
        names = (name for name in {*self.env, *loaded_with} if name.startswith(READ_ON_IMPORT))
        names = (name for name in names if name != "HF_HUB_OFFLINE")  # `_take_place_of` sees to that one
        return all(self.env.get(name, "") == loaded_with.get(name, "") for name in names)


def starting_with(fork, loaded_with):
    """A stand-in for the method of `Popen` that starts the child. `fork(program, streams, prepare)` returns a pid."""

    def start(self, *arguments):
        given = inspect.signature(real_start).bind(self, *arguments).arguments
        if given["shell"] or given["pass_fds"] or isinstance(given["args"], str):
            return real_start(self, *arguments)
        env = dict(os.environ if given["env"] is None else given["env"])
        cwd = os.path.abspath(given["cwd"] or ".")
        program = Program(list(map(str, given["args"])), env, cwd, given["start_new_session"])
        wanted = (given["p2cread"], given["c2pwrite"], given["errwrite"])
        streams = [own if each == -1 else each for own, each in enumerate(wanted)]
        if not program.can_fork(loaded_with) or not (pid := fork(program, streams, given["preexec_fn"])):
            return real_start(self, *arguments)
        self.pid, self._child_created = pid, True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        return self._close_pipe_fds(*(given[name] for name in pipes))

    return start


class Template:
    """The process that a test's children are forked from. The test's own has threads and patches by then."""

    def __init__(self):
        self.start = starting_with(self._fork, dict(os.environ))
        self._env = os.environ | {"GLIBC_TUNABLES": ""}  # a fork would copy huge pages whole
        self._process, self._lock = None, threading.Lock()

    def _fork(self, program, streams, prepare):
        if prepare:
            return None
        with self._lock:
            if self._process is None:
                self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                room = " " * 2**14  # for the children's command lines
                command = [sys.executable, "-c", "import tests.preloaded as p; p.serve()", str(theirs.fileno()), room]
                quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
                with theirs:
                    self._process = subprocess.Popen(
                        command, env=self._env, cwd=Path(__file__).parents[1], pass_fds=[theirs.fileno()], **quiet
                    )
                self._requests.recv(1)
            ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # the template orphans the child, and so it becomes ours
            try:
                socket.send_fds(self._requests, [pickle.dumps(program)], streams)
                pid = int(self._requests.recv(16))
                self._requests.recv(1)
            finally:
                ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)
            return pid


def serve():
    """Be the template, until the tests' process ends."""
    requests, loaded_with = socket.socket(fileno=int(sys.argv[1])), dict(os.environ)
    _import_libraries()
    modules = set(sys.modules)

    def fork(program, streams, prepare=None):
        if sys.modules["torch"].distributed.is_initialized():  # a copy would take that group for its own
            return None
        with _signals_held():
            if not (pid := os.fork()):
                become(program, streams, prepare)
        return pid

    def become(program, streams, prepare):
        try:
            _take_place_of(program, streams)
            _forget_ours(modules)
            if prepare:
                prepare()
            os._exit(_run(program))
        finally:
            os._exit(1)

    subprocess.Popen._execute_child = starting_with(fork, loaded_with)
    requests.send(b".")
    while (request := socket.recv_fds(requests, MAX_REQUEST_BYTES, 3))[0]:
        if not (middle := os.fork()):
            requests.send(b"%d" % fork(pickle.loads(request[0]), request[1]))
            os._exit(0)
        os.waitpid(middle, 0)
        for stream in request[1]:
            os.close(stream)
        requests.send(b".")
    os._exit(0)


@contextmanager
def _signals_held():
    """Python would drop what a handler raises in one of the hooks that run around a fork."""
    caught, is_main = [], threading.current_thread() is threading.main_thread()
    numbers = [each for each in (signal.SIGINT, signal.SIGTERM) if is_main and callable(signal.getsignal(each))]
    handlers = {each: signal.signal(each, lambda number, _: caught.append(number)) for each in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)
    for number in caught:
        signal.raise_signal(number)


def _import_libraries():
    """vLLM's as the server imports them. All but a few of our own modules are then forgotten."""
    from prime_rl.configs.inference import InferenceConfig
    from prime_rl.inference import server

    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    os.environ.update(server._defaults(InferenceConfig()), VLLM_PLUGINS=server.PLUGINS[0], PRIME_RL_CPU="1")
    sys.modules["flashinfer"] = None
    for name in [*SERVER_LIBRARIES, "prime_rl.orchestrator.loop"]:
        importlib.import_module(name)
    del sys.modules["flashinfer"]
    sys.modules["numba"].njit(lambda: 0)()  # it imports the rest of itself as it first compiles
    sys.modules["torch"].cuda._is_in_bad_fork = lambda: False  # or vLLM spawns its engine, to spare a GPU that we lack
    del sys.modules["torch.distributed.run"]  # a program
    _forget_ours({"prime_rl", "prime_rl.errors"})  # vLLM keeps our platform, which raises UserError
    gc.freeze()


def _forget_ours(but):
    for name in [name for name in sys.modules if name.startswith("prime_rl") and name not in but]:
        package, _, child = name.rpartition(".")
        if package in but:
            vars(sys.modules[package]).pop(child, None)
        del sys.modules[name]


_kept = []


def _take_place_of(program, streams):
    """Do what `exec` would."""
    import huggingface_hub
    import numpy
    import torch

    if program.new_session:
        os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for own, stream in enumerate([os.dup(each) for each in streams]):
        os.dup2(stream, own)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):  # not closed: the parent's objects still have the numbers
        if descriptor > 2 and descriptor != nothing:
            os.dup2(nothing, descriptor, inheritable=False)
    for own, name in enumerate(("stdin", "stdout", "stderr")):
        raw = open(own, "wb" if own else "rb", buffering=0 if own else -1, closefd=False)  # noqa: SIM115
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace" if own == 2 else "strict", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    os.chdir(program.cwd)
    os.environ.clear()
    os.environ.update(program.env)
    huggingface_hub.constants.HF_HUB_OFFLINE = program.env.get("HF_HUB_OFFLINE") == "1"
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    ctypes.memmove(start, "\0".join(program.words).encode()[: end - start - 1].ljust(end - start, b"\0"), end - start)
    torch.set_num_threads(int(program.env.get("OMP_NUM_THREADS", os.cpu_count())))
    numpy.random.seed()
    atexit._clear()
    sys.excepthook = sys.__excepthook__
    sys.modules["logging"].root.handlers.clear()
    _kept.append(sys.modules["__main__"])
    sys.modules["__main__"] = ModuleType("__main__")
    gc.enable()


def _run(program):
    """Do what `python` would, and return its exit code."""
    first, *rest = program.arguments
    folder = program.cwd if first in ("-c", "-m") else os.path.dirname(os.path.abspath(first))
    own = [] if program.words[1:2] == ["-P"] else [folder]
    sys.path[:] = [*own, *filter(None, program.env.get("PYTHONPATH", "").split(":")), *LIBRARY_PATH]
    sys.path_importer_cache.clear()
    sys.argv = [first, *rest[1:]] if first in ("-c", "-m") else [first, *rest]
    code = 0
    try:
        if first == "-m":
            runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        elif first == "-c":
            exec(rest[0], vars(sys.modules["__main__"]))
        else:
            runpy.run_path(first, run_name="__main__")
    except SystemExit as exit:
        if not isinstance(code := exit.code or 0, int):
            print(code, file=sys.stderr)
            code = 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        code = 130 if isinstance(error, KeyboardInterrupt) else 1
    with suppress(BaseException):
        threading._shutdown()
    atexit._run_exitfuncs()
    return code
