"""A teacher on a vLLM server: its logprobs on the ids of each mask, through vLLM's own token route."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from prime_rl.models.tokenizer import Tokenizer
from prime_rl.orchestrator.servers.generation import GENERATE_ROUTE, Logprob
from prime_rl.orchestrator.servers.teacher_checks import check_end_tokens, check_model, check_tokenizer
from prime_rl.orchestrator.servers.teacher_connection import TeacherConnection, TeacherRefusal
from prime_rl.rollouts.batch import Rollout
from prime_rl.rollouts.fields import read_field

logger = logging.getLogger(__name__)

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
