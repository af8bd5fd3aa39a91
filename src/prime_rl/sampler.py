"""The `Sampler`: rollouts from a vLLM server for a training loop of your own."""

import asyncio
import io
import math
import os
import secrets
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent import futures
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeVar

import msgspec
import numpy as np

from prime_rl.configs.inference import InferenceConfig
from prime_rl.configs.loading import validated
from prime_rl.configs.orchestrator import ClientConfig, ConcurrencyConfig
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sampling import DEFAULT_TAIL_SAMPLES, SamplingConfig, TrainSamplingConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.descendants import removing
from prime_rl.errors import UserError
from prime_rl.files.text import require_whole_characters
from prime_rl.launcher.server_process import LocalServer
from prime_rl.masks import SamplingMasks
from prime_rl.models.chat import Chat
from prime_rl.models.folder import model_folder
from prime_rl.models.local import local_model, names_adapter
from prime_rl.orchestrator.client.client import Affinity, InferenceClient, Requirements, Weights
from prime_rl.orchestrator.client.generation import Request, RequestFailed
from prime_rl.orchestrator.client.thread import ClientThread
from prime_rl.rollouts.batch import Rollout
from prime_rl.run.folder import prune_broadcasts
from prime_rl.tasks.conversations import Conversation, as_messages

if TYPE_CHECKING:
    from prime_rl.trainer.ranks import Ranks

__all__ = ["SampledSequence", "Sampler"]

START_TIMEOUT_S = 3600
POLL_S = 0.05
HEARTBEAT_S = 10  # the first rank meets the others this often while it works, so that no collective times out

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | np.ndarray
T = TypeVar("T")


class SavesWeights(Protocol):
    @property
    def step(self) -> int: ...

    def save_weights(self, folder: Path, /, *, delta: bool) -> object: ...


@dataclass(frozen=True, eq=False)
class SampledSequence:
    """One completion of a prompt. `token_ids`, `logprobs` and `masks` have an entry for each sampled token."""

    text: str  # as reward functions get it
    finish_reason: Literal["stop", "length"]
    prompt_ids: np.ndarray = field(repr=False)
    token_ids: np.ndarray = field(repr=False)
    logprobs: np.ndarray = field(repr=False)
    masks: SamplingMasks | None = field(repr=False)  # None exactly when replay is off
    fields: dict[str, np.ndarray] = field(repr=False)  # such as tail draws and routes
    temperature: float
    policy_version: int  # the optimiser steps behind the weights that sampled it
    group: int  # shared by the completions of one prompt in one call

    def as_rollout(self) -> Rollout:
        """The prompt and the completion as one sequence to train on."""
        if not self.temperature:
            raise UserError(
                "A greedy completion was drawn from no distribution that the trainer could score. "
                'Sample with a temperature above 0, or train on its text with the loss "cross_entropy".'
            )
        token_ids = np.concatenate([self.prompt_ids, self.token_ids])
        return Rollout(
            token_ids=token_ids,
            sampled=np.arange(len(token_ids)) >= len(self.prompt_ids),
            logprobs=self.logprobs,
            masks=self.masks,
            temperature=self.temperature,
            advantage=0.0,
            reward=math.nan,
            policy_version=self.policy_version,
            group=self.group,
            source="",
            fields=self.fields,
        )


class Sampler:
    """Samples from `model`, on a server that it starts, or on those at `base_url`. Other keywords are [inference]'s.

    `renderer` and `client` hold the keys of those tables of [orchestrator]. Weight updates pass through a temporary
    folder, which is under `output_dir` if that is given. Under torchrun, every rank makes the same calls.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        dtype: Literal["auto", "bfloat16", "float32"] = "auto",
        trust_remote_code: bool = False,
        seed: int = 0,
        base_url: str | Sequence[str] | None = None,
        output_dir: str | os.PathLike[str] | None = None,
        renderer: Mapping[str, Any] | None = None,
        client: Mapping[str, Any] | None = None,
        **inference: Any,
    ) -> None:
        named = {"name": os.fspath(model), "dtype": dtype, "trust_remote_code": trust_remote_code}
        source, server = validated(ModelConfig, named), validated(InferenceConfig, inference)
        connection = validated(ClientConfig, {"base_url": base_url or [], **(client or {})})
        rendering = validated(RendererConfig, renderer or {}, "renderer")
        if connection.base_url and inference:
            raise UserError(f"`{min(inference)}` is set where a server starts, and `base_url` names one that runs.")
        self._seed, self._calls, self._groups, self._updates = _whole("seed", seed, 0), 0, 0, 0
        self._ranks = ranks = _joined_ranks()
        self._session: _Session | None = None
        self._takes_deltas = True
        resources = ExitStack()
        self._finalizer = weakref.finalize(self, _release, resources, os.getpid())
        try:
            with ranks.together() if ranks else nullcontext():
                if ranks is None or ranks.first:
                    self._session = _Session(source, server, connection, rendering, output_dir, resources)
            self._folder = Path(self._call(_Session.begin, returns=str))
        except BaseException:
            self.close()
            raise

    def sample(
        self, prompts: Iterable[Prompt], n: int = 1, *, seed: int | None = None, **sampling: Any
    ) -> list[list[SampledSequence]]:
        """Draw a group of `n` completions for each prompt: a text, a list of messages, or token ids.

        Other keywords are a sampling table's. Each call draws anew, unless it has the same `seed` as another.
        """
        if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable):
            raise UserError("`sample` takes a list of prompts. For a single one, pass `[prompt]`.")
        prompts = list(prompts)
        is_greedy = sampling.get("temperature") == 0 and sampling.keys() <= SamplingConfig.model_fields.keys()
        config = validated(SamplingConfig if is_greedy else TrainSamplingConfig, sampling)
        random = np.random.default_rng([self._seed, self._calls + 1] if seed is None else _whole("seed", seed, 0))
        seeds = random.integers(2**63, size=(len(prompts), _whole("n", n, 1))).tolist()
        if self._ranks:
            digest = zlib.crc32(msgspec.msgpack.encode([prompts, seeds, config.model_dump()], enc_hook=_plain))
            if len(set(self._ranks.gather(digest))) > 1:
                raise UserError("The ranks passed different arguments to `sample`. Each must make the same calls.")
        groups = self._call(_Session.sample, prompts, seeds, config, self._groups, returns=list[list[SampledSequence]])
        self._calls += seed is None
        self._groups += len(groups)
        return groups

    def update_weights(self, trainer: SavesWeights) -> None:
        """Sample from the trainer's current weights from now on. The server verifies them by their checksums."""
        self._require_open()
        self._updates += 1
        folder = self._folder / f"step_{self._updates}"
        trainer.save_weights(folder, delta=self._takes_deltas)
        self._takes_deltas = self._call(_Session.load, self._updates, folder, trainer.step, returns=bool)

    def close(self) -> None:
        """Stop the server, or free those at `base_url`. That also happens when the script ends."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Callable[..., Coroutine[Any, Any, T]], *arguments: Any, returns: Any) -> T:
        """Call a method of the first rank's session, and return its result on every rank."""
        self._require_open()
        session = self._session
        future = session.thread.submit(partial(method, session, *arguments)) if session else None
        try:
            return _result_on_all(self._ranks, future, returns) if self._ranks else future.result()  # type: ignore[union-attr]
        finally:
            if future and method is not _Session.load:  # after an interrupt, an update goes on before the next call
                future.cancel()

    def _require_open(self) -> None:
        if not self._finalizer.alive:
            raise UserError("This Sampler is closed. Make another.")


class _Session:
    """The server, the client and the renderer of a Sampler. Closing `resources` ends it."""

    def __init__(
        self,
        model: ModelConfig,
        inference: InferenceConfig,
        config: ClientConfig,
        renderer: RendererConfig,
        output_dir: str | os.PathLike[str] | None,
        resources: ExitStack,
    ) -> None:
        self._folder, self._server = _new_folder(output_dir, is_shared=bool(config.base_url)), None
        resources.enter_context(removing(self._folder))
        urls, token, limit_s = config.base_url, None, config.timeout_s
        if not urls or names_adapter(model):
            model = model.model_copy(update={"name": str(local_model(model, seed=0))})
        if not urls:
            self._server = LocalServer(inference, model, self._folder)
            resources.callback(self._server.stop)
            urls, token, limit_s = [self._server.url], self._server.token, START_TIMEOUT_S
        self._chat, self._base, self._stream = Chat(model, renderer), model_folder(model.name), config.stream
        self._steps = {0: 0}  # the trainer's, for each policy version of the server
        needs, wait = Requirements({}, len(self._chat.tokenizer)), partial(_wait, self._server, limit_s)
        self.thread = ClientThread(partial(InferenceClient, urls, config, self._folder.name, needs, wait, token))
        resources.callback(self.thread.close)

    async def begin(self, client: InferenceClient) -> str:
        """Wait for a server with the starting weights, and return the folder for updates."""
        await client.update_weights(Weights(0, None, self._base))
        return str(self._folder)

    async def load(self, version: int, folder: Path, step: int, client: InferenceClient) -> bool:
        """Return whether the servers take deltas."""
        self._steps[version] = step
        try:
            await client.update_weights(Weights(version, folder, self._base))
        finally:  # the newest's chain stays, for the next delta and for a server that starts again
            await asyncio.to_thread(prune_broadcasts, self._folder, version - 1)
        return not client.no_deltas

    async def sample(
        self,
        prompts: list[Any],
        seeds: list[list[int]],
        sampling: SamplingConfig,
        first_group: int,
        client: InferenceClient,
    ) -> list[list[SampledSequence]]:
        statuses = await client.statuses()
        if isinstance(sampling, TrainSamplingConfig):
            sampling = _with_trainer_fields(sampling, set.intersection(*(set(s.patches) for s in statuses.values())))
            if sampling.constraints and not sampling.tail_draws:
                raise UserError("A grammar or a ban needs tail draws, or the kept mass would count what it rules out.")
        for url, status in statuses.items():
            Requirements({"sampling": sampling}, len(self._chat.tokenizer), self._stream).check(url, status)
        max_len = min(status.max_model_len or sys.maxsize for status in statuses.values())
        rendered = [self._render(prompt, f"prompts[{index}]", max_len) for index, prompt in enumerate(prompts)]
        slots, call = asyncio.Semaphore(ConcurrencyConfig().max_inflight), secrets.token_hex(4)

        async def draw(index: int, member: int, affinity: Affinity) -> SampledSequence:
            prompt_ids, seed, name = rendered[index], seeds[index][member], f"{call}-{index}-{member}"
            max_tokens = min(max_len - len(prompt_ids), sampling.max_completion_tokens or max_len)
            request = Request(name, prompt_ids, self._chat.stop_token_ids, max_tokens, sampling, seed)
            try:
                async with slots:
                    completion = await client.generate(request, affinity)
            except RequestFailed as error:
                raise UserError(f"The request for prompts[{index}] failed: {error}") from error
            return SampledSequence(
                text=self._chat.text(completion.token_ids.tolist(), prompt_ids),
                finish_reason="length" if completion.cut_short else "stop",
                prompt_ids=np.array(prompt_ids, np.int32),
                token_ids=completion.token_ids,
                logprobs=completion.logprobs,
                masks=completion.masks,
                fields=dict(completion.fields),
                temperature=sampling.temperature,
                policy_version=self._steps[completion.policy_version],
                group=first_group + index,
            )

        async with asyncio.TaskGroup() as draws:
            groups = [
                [draws.create_task(draw(index, member, affinity)) for member in range(len(seeds[index]))]
                for index, affinity in enumerate(Affinity() for _ in prompts)
            ]
        return [[task.result() for task in group] for group in groups]

    def _render(self, prompt: Any, place: str, max_len: int) -> list[int]:
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(prompt, str | list | tuple) or not prompt:
            raise UserError(
                f"{place} must be a text, a list of messages or a list of token ids, and is {prompt!r:.60}."
            )
        if all(isinstance(each, Integral) for each in prompt):
            prompt_ids = list(map(int, prompt))
        else:
            asked = Conversation(as_messages(prompt) if isinstance(prompt, str) else prompt, place)
            require_whole_characters(asked, place)
            if asked[-1]["role"] not in ("user", "tool"):
                raise UserError(f"{place}: the messages must end with the user's, for the model to answer.")
            with self._chat.blaming(place):
                self._chat.require_whole(asked, None)
                prompt_ids = self._chat.render(asked)
        if len(prompt_ids) >= max_len:
            raise UserError(
                f"{place} has {len(prompt_ids)} tokens, which leaves none of the server's {max_len} for a reply. "
                "That limit is the model's, or comes from `kv_cache_bytes` or `vllm.max_model_len`."
            )
        return prompt_ids


def _with_trainer_fields(sampling: TrainSamplingConfig, patches: set[str]) -> TrainSamplingConfig:
    """Unless it is told otherwise, ask for the routes and the tail draws that servers with these patches can send."""
    offered = {
        "routed_experts": "routed_experts" in patches,
        "tail_samples": DEFAULT_TAIL_SAMPLES if sampling.replays and "tail_draws" in patches else 0,
    }
    return sampling.model_copy(update={key: value for key, value in offered.items() if getattr(sampling, key) is None})


def _new_folder(output_dir: str | os.PathLike[str] | None, is_shared: bool) -> Path:
    """A folder for weight updates. Only a server of our own, and ranks on this host, can use a private one."""
    name = f"sampler-{secrets.token_hex(8)}"
    is_shared |= os.environ.get("LOCAL_WORLD_SIZE") != os.environ.get("WORLD_SIZE")
    if output_dir is None and not is_shared:
        return Path(tempfile.mkdtemp(prefix="sampler-"))
    folder = Path(output_dir or "outputs", name).expanduser().absolute()  # the default of `inference` too
    folder.mkdir(parents=True)
    return folder


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"`{name}` must be a whole number of at least {least}, and is {value!r}.")
    return int(value)


def _joined_ranks() -> "Ranks | None":
    """None for a process that is alone, which then needs no torch."""
    distributed = sys.modules.get("torch.distributed")
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 and not (distributed and distributed.is_initialized()):
        return None
    from prime_rl.trainer.ranks import join_ranks

    return join_ranks()


async def _wait(server: LocalServer | None, limit_s: float, ready: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + limit_s
    while not ready():
        if server:
            server.require_running()
        if time.monotonic() > deadline:
            raise UserError(f"The Sampler waited {limit_s:g} s for {what}.")
        await asyncio.sleep(POLL_S)


def _release(resources: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        resources.close()


def _result_on_all(ranks: "Ranks", future: futures.Future[T] | None, kind: Any) -> T:
    """Wait for the first rank's future, and give every rank its result, of the type `kind`, or its failure."""
    while not ranks.max(len(futures.wait([future], HEARTBEAT_S).done) if future else 0):
        pass
    failure = future.exception() if future else None
    result = msgspec.msgpack.encode(future.result(), enc_hook=_pack) if future and not failure else None
    message, result = ranks.gather([str(failure), result])[0]
    if result is None:
        raise failure or UserError(message)
    return msgspec.msgpack.decode(result, type=kind, dec_hook=_unpack)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _pack(value: np.ndarray | SamplingMasks) -> bytes:
    if isinstance(value, SamplingMasks):
        return value.to_bytes()
    np.save(file := io.BytesIO(), value)
    return file.getvalue()


def _unpack(kind: type, data: bytes) -> object:
    return SamplingMasks.from_bytes(data, lazy=True) if kind is SamplingMasks else np.load(io.BytesIO(data))
