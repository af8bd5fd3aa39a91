"""Scripted engine steps through vLLM's own output processor, collector and reply generators."""

import asyncio
import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
from transformers import AutoTokenizer
from vllm import SamplingParams
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest, RenderedGenerateResponse
from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.exceptions import GenerationError, VLLMValidationError
from vllm.sampling_params import RequestOutputKind as Kind
from vllm.v1.engine import EngineCoreOutput, EngineCoreRequest, FinishReason
from vllm.v1.engine.output_processor import OutputProcessor, RequestOutputCollector
from vllm.v1.engine.parallel_sampling import ParentRequest
from vllm.v1.outputs import LogprobsLists
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from prime_rl.inference.patches import apply_shared_vllm_patches
from prime_rl.inference.patches.mask_tensors import scheduler_lists
from prime_rl.inference.patches.packed_masks import VOCAB_SIZE_KEY
from prime_rl.masks import SamplingMasks, TailDraws
from prime_rl.rollouts.fields import read_field
from prime_rl.transport.wire import MISSING_MASK, mask_seal

VOCAB_SIZE = 20_000
STEP_SIZES = [1, 1, 3, 1, 2, 1, 1]  # Speculative decoding gives several tokens a step.
TOKENS = list(range(50, 60))
WIDTHS = [1, 511, 512, 513, VOCAB_SIZE, 3, 700, 2, VOCAB_SIZE - 1, 9]
MASKS = [sorted(np.random.default_rng(n).permutation(VOCAB_SIZE)[:n].tolist()) for n in WIDTHS]


@pytest.fixture(autouse=True)
def patched(restore_vllm):
    apply_shared_vllm_patches()


def logprobs_of(masks):
    """Each value tells its id."""
    return (np.concatenate(masks) / -1000).astype(np.float16)


def draws_of(tokens, count):
    ids = np.int32(tokens)[:, None] * 100 + np.arange(count, dtype=np.int32)
    return TailDraws(ids, np.float32(ids / -7))


class Engine:
    def __init__(
        self,
        kind,
        form="lists",
        *,
        interval=1,
        tokenizer=None,
        vocab_size=VOCAB_SIZE,
        queue=True,
        mask_logprobs=False,
        packed=False,
        draws=0,
        **params,
    ):
        extra_args = {"sampling_mask": form, VOCAB_SIZE_KEY: vocab_size, "mask_logprobs": mask_logprobs}
        extra_args |= {"logprobs": "packed"} if packed else {}
        extra_args["tail_samples"] = self.draws = draws
        self.scored = mask_logprobs  # a step's ids come with logprobs if any of its requests asks for them
        self.params = SamplingParams(top_p=0.9, logprobs=0, output_kind=kind, extra_args=extra_args, **params)
        self.processor = OutputProcessor(tokenizer, collect_stats=False, stream_interval=interval)
        self.queue = RequestOutputCollector(kind, "r") if queue else None
        parent = ParentRequest(self._request("r")) if self.params.n > 1 else None
        self.ids = [parent.get_child_info(i)[0] for i in range(self.params.n)] if parent else ["r"]
        for index, request_id in enumerate(self.ids):
            self.processor.add_request(self._request(request_id), None, parent, index, self.queue)

    def _request(self, request_id):
        request = EngineCoreRequest(request_id, [10], None, self.params, None, 0.0, None, None, None)
        request.external_req_id = "r"
        return request

    def step(self, tokens, masks, finish=None, choice=0):
        lists = None
        if masks is not None:
            logprobs, tails = logprobs_of(masks) if self.scored else None, draws_of(tokens, self.draws)
            counts = np.array([len(mask) for mask in masks])
            lists = scheduler_lists(np.concatenate(masks), counts, None, logprobs, tails, 0 * counts + self.draws)
            lists = lists.slice_request(0, len(masks))
        column = np.array(tokens)[:, None]
        logprobs = LogprobsLists(column, -column.astype(np.float32), np.ones(len(tokens), int), [0])
        output = EngineCoreOutput(self.ids[choice], list(tokens), finish_reason=finish, new_sampling_mask=lists)
        output = MsgpackDecoder(EngineCoreOutput).decode(MsgpackEncoder().encode(output))  # as between the processes
        return self.processor.process_outputs([output], packed_logprobs=logprobs).request_outputs

    def run(self, read_every=1, with_masks=True):
        """What a reader gets who looks after every `read_every` steps. Odd choices get the masks in reverse."""
        start = 0
        for number, size in enumerate(STEP_SIZES, 1):
            rows, start = slice(start, start + size), start + size
            finish = FinishReason.LENGTH if start == len(TOKENS) else None
            for choice in range(self.params.n):
                masks = (MASKS[::-1] if choice % 2 else MASKS)[rows] if with_masks else None
                self.step(TOKENS[rows], masks, finish, choice)
            if (finish is not None or number % read_every == 0) and (output := self.queue.get_nowait()):
                yield output


def reply(engine, outputs):
    """The body that `/inference/v1/generate` sends for these outputs."""

    async def results():
        for output in outputs:
            yield output

    async def body():
        serving = ServingTokens.__new__(ServingTokens)
        serving.enable_force_include_usage = serving.enable_prompt_tokens_details = serving.enable_log_outputs = False
        serving.return_tokens_as_token_ids, serving.render_lock = False, None
        request = GenerateRequest(token_ids=[10], sampling_params=engine.params)
        arguments = request, results(), "r", "model", SimpleNamespace()
        if engine.params.output_kind == Kind.DELTA:
            return "".join([part async for part in serving.serve_tokens_stream_generator(*arguments)])
        response = await serving.serve_tokens_full_generator(*arguments)
        if isinstance(response, RenderedGenerateResponse):
            return b"".join(response.parts).decode()
        return json.dumps(response.model_dump(), separators=(",", ":"))

    return asyncio.run(body())


def choices(body):
    events = [event.removeprefix("data: ") for event in body.split("\n\n")]
    return [choice for event in events if event.startswith("{") for choice in json.loads(event)["choices"]]


def as_lists(mask):
    return SamplingMasks.from_base64(mask).to_lists() if isinstance(mask, str) else mask


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("interval", [1, 2, 4])
@pytest.mark.parametrize("read_every", [1, 2, 100])
def test_outputs_carry_one_mask_a_token_however_they_are_batched_and_merged(kind, interval, read_every):
    outputs = [result.outputs[0] for result in Engine(kind, interval=interval).run(read_every)]
    if kind != Kind.DELTA:
        assert all(output.sampling_mask is None for output in outputs[:-1])
        outputs = outputs[-1:]
    assert all("token_ids" not in vars(output.sampling_mask) for output in outputs), "expanded before being read"
    assert all(len(output.sampling_mask.token_ids) == len(output.token_ids) for output in outputs)
    assert [token for output in outputs for token in output.token_ids] == TOKENS
    assert [mask for output in outputs for mask in output.sampling_mask.token_ids] == MASKS


@pytest.mark.parametrize(("kind", "read_every"), [(Kind.FINAL_ONLY, 1), (Kind.DELTA, 1), (Kind.DELTA, 100)])
@pytest.mark.parametrize(("form", "json_type"), [("packed", str), ("lists", list)])
def test_each_choice_has_its_own_masks_in_the_form_asked_for(kind, read_every, form, json_type):
    engine = Engine(kind, form, n=3)
    found = [[], [], []]
    for choice in choices(reply(engine, engine.run(read_every))):
        assert isinstance(choice["sampling_mask"], json_type)
        found[choice["index"]] += as_lists(choice["sampling_mask"])
    assert found == [MASKS, MASKS[::-1], MASKS]


@pytest.mark.parametrize("kind", [Kind.FINAL_ONLY, Kind.DELTA])
@pytest.mark.parametrize(("form", "vllm_has_masks"), [("lists", True), ("none", False)])
def test_replies_in_lists_or_without_masks_are_vllms_own_byte_for_byte(monkeypatch, kind, form, vllm_has_masks):
    monkeypatch.setattr("time.time", lambda: 0.0)
    ours, stock = Engine(kind, form), Engine(kind, vocab_size=None)
    assert type(stock.processor.request_states["r"].sampling_mask_chunks) is list
    assert reply(ours, ours.run(2)) == reply(stock, stock.run(2, with_masks=vllm_has_masks))


@pytest.mark.parametrize(("kind", "read_every"), [(Kind.FINAL_ONLY, 1), (Kind.DELTA, 1), (Kind.DELTA, 3)])
@pytest.mark.parametrize("form", ["packed", "lists"])
def test_logprobs_follow_the_ids_of_each_choice_and_chunk(kind, read_every, form):
    engine = Engine(kind, form, n=2, mask_logprobs=True)
    found = [[], []]
    for choice in choices(reply(engine, engine.run(read_every))):
        found[choice["index"]] += (masks := as_lists(choice["sampling_mask"]))
        sent = np.load(io.BytesIO(base64.b64decode(choice["mask_logprobs"])))
        np.testing.assert_array_equal(sent, logprobs_of(masks), strict=True)
        np.testing.assert_array_equal(read_field("mask_logprobs", [choice["mask_logprobs"]]), sent, strict=True)
    assert found == [MASKS, MASKS[::-1]]


@pytest.mark.parametrize("kind", [Kind.FINAL_ONLY, Kind.DELTA])
@pytest.mark.parametrize("form", ["packed", "lists"])
def test_a_neighbour_that_asks_for_logprobs_changes_no_byte_of_a_reply(monkeypatch, kind, form):
    monkeypatch.setattr("time.time", lambda: 0.0)
    alone, beside = Engine(kind, form), Engine(kind, form)
    beside.scored = True
    assert (body := reply(alone, alone.run())) == reply(beside, beside.run())
    assert "mask_logprobs" not in body


@pytest.mark.parametrize(("kind", "read_every"), [(Kind.FINAL_ONLY, 1), (Kind.DELTA, 1), (Kind.DELTA, 3)])
@pytest.mark.parametrize("form", ["packed", "lists", "none"])
@pytest.mark.parametrize("flat", [False, True])
def test_packed_logprobs_are_vllms_own_and_change_no_other_field(kind, read_every, form, flat):
    ours, plain = (Engine(kind, form, n=2, packed=packed, flat_logprobs=flat) for packed in (True, False))
    for got, expected in zip(*(choices(reply(each, each.run(read_every))) for each in (ours, plain)), strict=True):
        logprobs = [entry["logprob"] for entry in expected.pop("logprobs")["content"]]
        assert np.frombuffer(base64.b64decode(got.pop("logprobs")), "<f4").tolist() == logprobs
        got.pop("mask_seal", None)
        assert got == expected


@pytest.mark.parametrize("outside", [None, 0, 5, 9])
def test_masks_are_sealed_only_if_each_holds_its_token(outside):
    tokens = [VOCAB_SIZE if at == outside else mask[-1] for at, mask in enumerate(MASKS)]
    engine = Engine(Kind.FINAL_ONLY, "packed", packed=True)
    engine.step(tokens[:5], MASKS[:5])  # enough for a block of its own
    engine.step(tokens[5:], MASKS[5:], FinishReason.LENGTH)
    (choice,) = choices(reply(engine, [engine.queue.get_nowait()]))
    seal = mask_seal(base64.b64decode(choice["sampling_mask"]), np.array(tokens))
    assert choice.get("mask_seal") == (seal if outside is None else None)


def test_a_mask_without_the_logprobs_that_were_asked_for_fails_the_request():
    engine = Engine(Kind.DELTA, mask_logprobs=True)
    engine.scored = False
    with pytest.raises(GenerationError, match=f"{MISSING_MASK} with logprobs"):
        list(engine.run())


def test_an_event_with_no_tokens_has_no_masks():
    engine = Engine(Kind.DELTA, "packed")
    engine.step(TOKENS[:1], MASKS[:1])
    first = engine.queue.get_nowait()
    engine.processor.abort_requests(["r"], internal=True)
    token, abort = choices(reply(engine, [first, engine.queue.get_nowait()]))
    assert as_lists(token["sampling_mask"]) == MASKS[:1]
    assert (abort["finish_reason"], abort["token_ids"], abort["sampling_mask"]) == ("abort", [], None)


@pytest.mark.parametrize("kind", Kind)
def test_a_stop_string_inside_a_chunk_ends_tokens_logprobs_and_masks_together(tiny_model, kind):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    engine = Engine(kind, interval=3, tokenizer=tokenizer, stop=[tokenizer.decode(TOKENS[3])], mask_logprobs=True)
    (result,) = engine.run(read_every=100)
    output = result.outputs[0]
    assert (list(output.token_ids), len(output.logprobs), output.sampling_mask.token_ids) == (TOKENS[:4], 4, MASKS[:4])
    np.testing.assert_array_equal(np.concatenate(output.sampling_mask.logprobs), logprobs_of(MASKS[:4]))


@pytest.mark.parametrize("kind", [Kind.FINAL_ONLY, Kind.DELTA])
@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize(
    ("form", "size"),
    [("packed", SamplingMasks.from_lists(MASKS, VOCAB_SIZE).nbytes), ("lists", 4 * (sum(WIDTHS) + len(WIDTHS)))],
)
@pytest.mark.parametrize("logprobs", [False, True])
def test_a_request_may_use_max_mask_bytes_and_not_a_byte_more(monkeypatch, kind, n, form, size, logprobs):
    size += 2 * sum(WIDTHS) * logprobs
    monkeypatch.setenv("PRIME_RL_MAX_MASK_BYTES", str(n * size))
    assert list(Engine(kind, form, n=n, mask_logprobs=logprobs).run())[-1].finished
    monkeypatch.setenv("PRIME_RL_MAX_MASK_BYTES", str(n * size - 1))
    with pytest.raises(VLLMValidationError, match=r"request r exceed inference\.max_mask_bytes"):
        list(Engine(kind, form, n=n, mask_logprobs=logprobs).run())


def test_the_offline_engine_reports_the_limit_as_the_requests_error(monkeypatch):
    monkeypatch.setenv("PRIME_RL_MAX_MASK_BYTES", "100")
    (result,) = Engine(Kind.FINAL_ONLY, queue=False).step(TOKENS, MASKS, FinishReason.LENGTH)
    output = result.outputs[0]
    assert (output.finish_reason, output.sampling_mask) == ("error", None)
    assert "max_mask_bytes" in output.stop_reason


@pytest.mark.parametrize("kind", Kind)
@pytest.mark.parametrize("lost", [None, [[]]])
def test_a_token_without_its_mask_fails_the_request(kind, lost):
    engine = Engine(kind)
    engine.step(TOKENS[:1], MASKS[:1])
    engine.step(TOKENS[1:2], lost, FinishReason.LENGTH)
    with pytest.raises(GenerationError, match=rf"{MISSING_MASK}.* masks for . tokens of request r"):
        engine.queue.get_nowait()


@pytest.mark.parametrize("kind", [Kind.DELTA, Kind.FINAL_ONLY])
@pytest.mark.parametrize("read_every", [1, 3])
@pytest.mark.parametrize("logprobs", ["none", "its own", "another request's"])
def test_tail_draws_are_parted_from_their_masks_and_come_with_their_tokens(kind, read_every, logprobs):
    engine = Engine(kind, "packed", mask_logprobs=logprobs == "its own", draws=3)
    engine.scored = logprobs != "none"
    chunks = [chunk for chunk in choices(reply(engine, engine.run(read_every))) if chunk["token_ids"]]
    assert [mask for chunk in chunks for mask in as_lists(chunk["sampling_mask"])] == MASKS
    assert all(base64.b64decode(chunk["tail"]) == draws_of(chunk["token_ids"], 3).to_bytes() for chunk in chunks)
    if logprobs == "its own":
        found = read_field("mask_logprobs", [chunk["mask_logprobs"] for chunk in chunks])
        assert np.array_equal(found, logprobs_of(MASKS))


def test_a_mask_that_comes_without_its_draws_fails_the_request_and_is_not_cut_short():
    engine = Engine(Kind.FINAL_ONLY, draws=1)
    engine.draws = 0
    engine.step(TOKENS[:1], MASKS[1:2])
    with pytest.raises(GenerationError, match=f"{MISSING_MASK} with tail draws"):
        engine.queue.get_nowait()
