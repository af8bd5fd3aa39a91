import base64
import json

import numpy as np
import pytest
from msgspec.structs import replace

from prime_rl.configs.sampling import TrainSamplingConfig
from prime_rl.errors import UserError
from prime_rl.masks import SamplingMasks
from prime_rl.orchestrator.client.generation import Chunk, Request, RequestFailed, join_chunks, parse_reply
from prime_rl.transport.wire import mask_seal


@pytest.mark.parametrize("masks", [["ab/+"], ["ab/+", "cd=="], [None, [[1]], "cd=="], ["", "cd=="], ['a"b'], []])
@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": ")])
@pytest.mark.parametrize("slash", ["/", r"\/"])
def test_masks_are_read_as_a_json_parser_reads_them(masks, separators, slash):
    reply = {"request_id": '"sampling_mask":"x"', "choices": [{"sampling_mask": each} for each in masks]}
    content = json.dumps(reply, separators=separators).replace("/", slash).encode()
    assert [chunk.sampling_mask for chunk in parse_reply(content)] == masks


def test_a_reply_that_ends_inside_its_masks_is_refused():
    with pytest.raises(RequestFailed, match="can't be read"):
        parse_reply(b'{"choices":[{"sampling_mask":"abcd')


def sealed_chunk(token_ids, rows, **fields):
    masks = SamplingMasks.from_lists(rows, 100)
    seal = mask_seal(masks.to_bytes(), np.array(token_ids))
    logprobs = base64.b64encode(np.zeros(len(token_ids), "<f4")).decode()
    return Chunk(token_ids, logprobs, masks.to_base64(), mask_seal=seal, **fields)


def joined(*chunks):
    return join_chunks(Request("one", [4], [], 9, TrainSamplingConfig(top_p=0.9), seed=0), chunks, 100, 0)


def test_a_seal_vouches_only_for_its_own_chunks_tokens_and_masks():
    first, last = sealed_chunk([1, 2], [[1], [2, 3]]), sealed_chunk([7], [[7]], finish_reason="stop")
    completion = joined(first, last)
    assert (completion.token_ids.tolist(), completion.masks.to_lists()) == ([1, 2, 7], [[1], [2, 3], [7]])
    other_masks = replace(first, sampling_mask=sealed_chunk([1, 2], [[2, 3], [1]]).sampling_mask)
    for spoiled in (replace(first, token_ids=[2, 1]), other_masks, replace(other_masks, mask_seal=None)):
        with pytest.raises(UserError, match=r"token 0 .* is not in its mask"):
            joined(spoiled, last)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"token_ids": [2**31]}, "doesn't fit in 32 bits"),
        ({"token_ids": []}, "no tokens"),
        ({"sampling_mask": "UFJN\u00e9"}, "masks can't be read"),
        ({"logprobs": "AAAA\nAA=="}, "logprobs can't be read"),
    ],
)
def test_a_malformed_choice_is_named(change, complaint):
    with pytest.raises(UserError, match=f"request one .*{complaint}"):
        joined(replace(sealed_chunk([7], [[7]], finish_reason="stop"), **change))
