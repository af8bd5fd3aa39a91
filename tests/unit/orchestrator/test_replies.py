import json

import pytest

from prime_rl.orchestrator.servers.generation import RequestFailed, parse_reply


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
