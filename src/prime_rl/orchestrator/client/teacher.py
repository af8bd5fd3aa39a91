"""A teacher on any vLLM server: the checks that it suits the student, and its logprobs on the ids of each mask."""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

import aiohttp
import msgspec
import numpy as np
from numpy.typing import NDArray
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay, wait_fixed

from prime_rl.errors import UserError
from prime_rl.models.teacher import ends_to_merge
from prime_rl.models.tokenizer import Tokenizer, named_end_tokens
from prime_rl.orchestrator.client.generation import GENERATE_ROUTE, Logprob, error_message
from prime_rl.orchestrator.client.server import KEEPALIVE_S
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.fields import read_field
from prime_rl.transport.wire import secret_in

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
RETRY_S = 0.5
TRANSIENT = (aiohttp.ClientError, TimeoutError)

Reply = TypeVar("Reply")


class TeacherRefusal(UserError):
    """The server answered 400."""


class TeacherConnection:
    def __init__(self, base_url: str, api_key_var: str | None, timeout_s: float) -> None:
        self.url, self._timeout_s = base_url.rstrip("/").removesuffix("/v1"), timeout_s
        headers = {"Content-Type": "application/json"}
        if api_key_var:
            if not (key := secret_in(api_key_var)):
                raise UserError(f"teacher.api_key_var names {api_key_var}, which is not set.")
            headers["Authorization"] = f"Bearer {key}"
        self._connections = asyncio.Semaphore(MAX_CONNECTIONS)  # waiting for one doesn't count against the time limit
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(keepalive_timeout=KEEPALIVE_S),
            timeout=aiohttp.ClientTimeout(total=timeout_s),
            headers=headers,
        )

    async def close(self) -> None:
        await self._session.close()

    async def call(self, route: str, body: dict[str, Any] | None, kind: type[Reply]) -> Reply:
        status, content = await self._send(route, body)
        if status in (401, 403):
            raise self.error("wants another API key. Name the variable that holds it in teacher.api_key_var")
        if status == 404 and route == GENERATE_ROUTE:
            raise self.error(f"has no {route}. Start it with `inference`, or with `vllm serve --enable-scale-out`")
        if status != 200:
            message = f"The teacher at {self.url} answers {route} with {status}: {error_message(content)[:1000]}"
            raise TeacherRefusal(message) if status == 400 else UserError(message)
        try:
            return msgspec.json.decode(content, type=kind)
        except msgspec.DecodeError as error:
            raise self.error(f"answers {route} with what vLLM would not ({error})") from error

    async def _send(self, route: str, body: dict[str, Any] | None) -> tuple[int, bytes]:
        """Send a request, and again while the server starts, restarts or is too busy: scoring changes nothing."""
        method, data = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(TRANSIENT),
            stop=stop_after_delay(self._timeout_s),
            wait=wait_fixed(RETRY_S),
            reraise=True,
        )
        try:
            async with self._connections:
                return await retrying(self._send_once, method, route, data)
        except TRANSIENT as error:
            fault = str(error) or type(error).__name__
            raise self.error(f"has not answered {route} in {self._timeout_s:g} s ({fault})") from error

    async def _send_once(self, method: str, route: str, data: bytes | None) -> tuple[int, bytes]:
        async with self._session.request(method, self.url + route, data=data) as response:
            content = await response.read()
        if response.status >= 500 or response.status == 429:
            raise aiohttp.ClientError(f"{response.status}: {error_message(content)[:1000]}")
        return response.status, content

    def error(self, fault: str) -> UserError:
        return UserError(f"The teacher at {self.url} {fault}.")


IDS_PER_DETOKENIZE = 4096


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Text(msgspec.Struct):
    prompt: str


class _Ending(msgspec.Struct):
    finish_reason: str
    stop_reason: int | str | None = None  # None at the tokenizer's own `eos_token`


class _Endings(msgspec.Struct):
    choices: tuple[_Ending]


async def check_model(teacher: TeacherConnection, name: str | None, seq_len: int) -> None:
    served = (await teacher.call("/v1/models", None, _Models)).data
    model = next((model for model in served if name in (None, model.id)), None)
    if model is None:
        raise teacher.error(f"serves {[model.id for model in served]}, and teacher.name is {name!r}")
    if model.max_model_len is not None and model.max_model_len <= seq_len:
        raise teacher.error(
            f"has a max_model_len of {model.max_model_len}. To score a rollout of `seq_len` tokens it needs "
            f"{seq_len + 1}: raise the one, or lower the other"
        )


async def check_tokenizer(teacher: TeacherConnection, name: str | None, tokenizer: Tokenizer) -> None:
    """Each of the student's ids must be the same text to the teacher, which may have further ids of its own."""
    for start in range(0, len(tokenizer), IDS_PER_DETOKENIZE):
        ids = list(range(start, min(start + IDS_PER_DETOKENIZE, len(tokenizer))))
        try:
            text = (await teacher.call("/detokenize", {"model": name, "tokens": ids}, _Text)).prompt
        except TeacherRefusal as error:
            raise UserError(f"Can't compare the teacher's tokenizer with the student's. {error}") from error
        # Classes that load one tokenizer differ in the spaces that they put between tokens, or tidy away.
        ours, theirs = str(tokenizer.decode(ids)).replace(" ", ""), text.replace(" ", "")
        if ours != theirs:
            same = next(at for at in itertools.count() if ours[at : at + 1] != theirs[at : at + 1])
            raise teacher.error(
                f"has another tokenizer than the student. Among the ids {ids[0]} to {ids[-1]}, it reads "
                f"{theirs[same:][:24]!r} where the student reads {ours[same:][:24]!r}"
            )


async def check_end_tokens(teacher: TeacherConnection, name: str | None, tokenizer: Tokenizer) -> list[int]:
    """Returns those that the KL counts as one. No route names the teacher's, so make it write each special token."""

    async def ending(token: int) -> _Ending:
        sampling = {"allowed_token_ids": [token], "max_tokens": 1, "temperature": 1, "top_k": 1, "detokenize": False}
        body = {"model": name, "token_ids": [0], "sampling_params": sampling}
        return (await teacher.call(GENERATE_ROUTE, body, _Endings)).choices[0]

    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    tokens = sorted(special.union(named_end_tokens(tokenizer)))
    endings = zip(tokens, await asyncio.gather(*map(ending, tokens)), strict=True)
    ends = {token: each.stop_reason for token, each in endings if each.finish_reason == "stop"}
    if (eos := next((token for token, reason in ends.items() if reason is None), None)) is None:
        raise teacher.error(
            f"has an `eos_token` that is none of the student's special tokens, such as {tokenizer.eos_token!r}. "
            "The student would learn never to stop. Choose a teacher whose end tokens the student has"
        )
    return ends_to_merge(tokenizer, eos, set(ends))


MAX_IDS_PER_TOKEN = 2**14  # in one request, if the server's `max_logprobs` allows as many
MAX_IDS_PER_REQUEST = 2**21  # with padding. Their JSON stays under half the default `inference.max_request_bytes`
MAX_REQUESTS_PER_ROLLOUT = 64
MAX_LOGPROB = 1e-3  # 0, and room for rounding
RAISE_MAX_LOGPROBS = "raise its max_logprobs (`--max-logprobs`, or `inference.vllm.max_logprobs`)"


class _Scores(msgspec.Struct):
    prompt_token_id_logprobs: str | None = None
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None  # one for each token of the prompt


class TeacherServer:
    """Make one with `connect`, and call `score` for each batch. Every failure is a UserError."""

    def __init__(self, connection: TeacherConnection, name: str | None, top_k: int) -> None:
        self._connection, self._name, self._top_k = connection, name, top_k
        self._error = connection.error
        self._max_logprobs = 1  # the most ids that it is known to score at one token
        self._ends: list[int] = []  # scored at every token, if the student ends its replies differently
        self._warned = False

    @classmethod
    @asynccontextmanager
    async def connect(
        cls,
        base_url: str,
        tokenizer: Tokenizer,
        seq_len: int,
        *,
        name: str | None = None,
        api_key_var: str | None = None,
        top_k: int = 0,
        timeout_s: float = 300,
    ) -> AsyncIterator["TeacherServer"]:
        """Wait for the server, and refuse one that can't score what a student with this tokenizer writes.

        `name` is the model's name on the server; None is its first. The key in `api_key_var` is the only one ever sent.
        `timeout_s` bounds both the wait for one reply, and how long a request that fails is tried again.
        """
        connection = TeacherConnection(base_url, api_key_var, timeout_s)
        try:
            await check_model(connection, name, seq_len)
            await check_tokenizer(connection, name, tokenizer)
            teacher = cls(connection, name, top_k)
            await teacher._probe()
            teacher._ends = await check_end_tokens(connection, name, tokenizer)
            yield teacher
        finally:
            await connection.close()

    async def score(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """The rollouts with the `teacher_*` fields added. Those with no masks get no `teacher_logprobs`."""
        tasks = [asyncio.create_task(self._score(rollout)) for rollout in rollouts]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def _score(self, rollout: Rollout) -> Rollout:
        positions = rollout.sampled.nonzero()[0]
        tokens = rollout.token_ids[positions]
        ids, counts = (tokens, np.ones(len(tokens), np.int32)) if rollout.masks is None else rollout.masks.to_ids()
        fields: dict[str, np.ndarray] = {}
        if self._ends:
            fields["teacher_end_ids"] = np.tile(np.array(self._ends, np.int32), (len(tokens), 1))
            logprobs, _ = await self._ask(rollout.token_ids, positions, [self._ends] * len(tokens))
            fields["teacher_end_logprobs"] = logprobs.reshape(len(tokens), -1)
        draws = rollout.fields.get("tail_ids", np.empty((len(tokens), 0), np.int32))  # scored behind their mask's ids
        ids, counts = np.insert(ids, counts.cumsum().repeat(draws.shape[1]), draws.ravel()), counts + draws.shape[1]
        width = self._width(positions, counts)
        logprobs = np.empty(len(ids), np.float32)
        starts = counts.cumsum() - counts
        # Each request takes the next `width` ids of every mask that has any left. The first also takes the top k.
        for done in range(0, int(counts.max()), width):
            left = counts > done
            places = list(map(np.arange, starts[left] + done, starts[left] + counts[left].clip(max=done + width)))
            rows = [ids[each].tolist() for each in places]
            top_k = 0 if done else self._top_k
            logprobs[np.concatenate(places)], reply = await self._ask(rollout.token_ids, positions[left], rows, top_k)
            if top_k:
                fields |= self._top_fields(reply, positions, top_k)
        if draws.size:
            behind = counts.cumsum()[:, None] + np.arange(-draws.shape[1], 0)
            fields["teacher_tail_logprobs"] = logprobs[behind]
            ids, logprobs, counts = np.delete(ids, behind), np.delete(logprobs, behind), counts - draws.shape[1]
        fields["teacher_token_logprobs"] = logprobs[ids == tokens.repeat(counts)]
        if rollout.masks is not None:
            fields["teacher_logprobs"] = logprobs
        return replace(rollout, fields={**rollout.fields, **fields})

    def _width(self, positions: NDArray[np.intp], counts: NDArray[np.int32]) -> int:
        """How many ids of each of these masks one request takes."""
        width = max(1, min(self._max_logprobs, MAX_IDS_PER_REQUEST // int(positions[-1] + 1 - positions[0])))
        requests = -(-int(counts.max()) // width)
        cost = f"takes {width} ids a token in one request, so a mask of {counts.max()} ids needs {requests} requests"
        advice = "Lower sampling.top_k" + (f", or {RAISE_MAX_LOGPROBS}" if width == self._max_logprobs else "")
        if requests > MAX_REQUESTS_PER_ROLLOUT:
            raise self._error(f"{cost}, and the limit is {MAX_REQUESTS_PER_ROLLOUT}. {advice}")
        if requests > 1 and not self._warned:
            self._warned = True
            logger.warning("The teacher at %s %s. That is exact, but slow. %s.", self._connection.url, cost, advice)
        return width

    async def _ask(
        self, token_ids: NDArray[np.int32], positions: NDArray[np.intp], rows: list[list[int]], top_k: int = 0
    ) -> tuple[NDArray[np.float32], _Scores]:
        """The logprobs of each row's ids in place of the token at its position, end to end; and the whole reply."""
        first, last = int(positions[0]), int(positions[-1])
        by_position = dict(zip(positions.tolist(), rows, strict=True))
        asked = [by_position.get(position, []) for position in range(first, last + 1)]
        sampling = {
            "prompt_logprob_token_ids": asked,
            "prompt_logprob_start": first - 1,
            "prompt_logprobs": top_k or None,
            "skip_reading_prefix_cache": False,  # it reads no further than `prompt_logprob_start`: a group's prompt
            # One token has to be sampled. With this top_k, even an unpatched server that returns masks accepts that.
            **{"max_tokens": 1, "temperature": 1, "top_k": 1, "detokenize": False},
        }
        body = {"model": self._name, "token_ids": token_ids[: last + 1].tolist(), "sampling_params": sampling}
        reply = await self._connection.call(GENERATE_ROUTE, body, _Scores)
        sizes = np.array([len(row) for row in asked])
        try:
            table = read_field("teacher_logprobs", [reply.prompt_token_id_logprobs])
            logprobs = table[np.arange(sizes.max()) < sizes[:, None]]
        except (ValueError, IndexError) as error:
            raise self._error(
                f"gives no scores for `prompt_logprob_token_ids` that fit the request ({error})"
            ) from error
        self._require_logprobs(logprobs)
        return logprobs, reply

    def _top_fields(self, reply: _Scores, positions: NDArray[np.intp], k: int) -> dict[str, np.ndarray]:
        by_position = dict(enumerate(reply.prompt_logprobs or ()))
        ids, logprobs = (np.empty((len(positions), k), dtype) for dtype in (np.int32, np.float32))
        for row, position in enumerate(positions.tolist()):
            entries = by_position.get(position) or {}  # the top k, and the rollout's own token
            if len(entries) < k:
                raise self._error(f"gives {len(entries)} of its top {k} ids at token {position}")
            top = sorted((-entry.logprob, token) for token, entry in entries.items())[:k]
            ids[row], logprobs[row] = [token for _, token in top], [-cost for cost, _ in top]
        self._require_logprobs(logprobs)
        return {"teacher_top_ids": ids, "teacher_top_logprobs": logprobs}

    def _require_logprobs(self, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            raise self._error("gives a logprob that is not finite")
        if values.max() > MAX_LOGPROB:
            raise self._error("gives scores above 0, so they are logits. Start it with `--logprobs-mode raw_logprobs`")

    async def _probe(self) -> None:
        """See that the server scores at all, and find its `max_logprobs`. No route tells that, so bisect."""
        prompt, position = np.zeros(2, np.int32), np.array([1])
        _, reply = await self._ask(prompt, position, [[0]], top_k=1)
        self._top_fields(reply, position, 1)  # of all scores, the highest is the likeliest to give logits away
        most = MAX_IDS_PER_TOKEN
        while self._max_logprobs < most:
            middle = (self._max_logprobs + most + 1) // 2
            try:
                await self._ask(prompt, position, [[0] * middle])
                self._max_logprobs = middle
            except TeacherRefusal:
                most = middle - 1
        if self._top_k > most:
            raise self._error(f"gives its top {most} ids at most. Lower teacher.top_k, or {RAISE_MAX_LOGPROBS}")
