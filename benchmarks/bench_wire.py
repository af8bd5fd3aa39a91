"""Masks inside a reply's JSON: packed, against vLLM's nested lists. This is host work on any device.

Each arm goes from the server's arrays of ids and counts to JSON text, and back to the arrays that a client uses.
As in vLLM's generate route, a reply is its pydantic model, dumped by Python's json. A third arm leaves the model
out, to show what the lists cost by themselves.
"""

import json
import os
from collections.abc import Callable
from functools import partial
from itertools import chain

import benchlib
import numpy as np

from prime_rl.inference.sampler import sample
from prime_rl.masks import SamplingMasks

os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateTokensChoice

LISTS, BARE_LISTS, PACKED = "vLLM's nested lists", "nested lists with no reply model", "packed"
dumps = partial(json.dumps, separators=(",", ":"))

ENCODERS: dict[str, Callable[[SamplingMasks], str]] = {
    LISTS: lambda masks: dumps(GenerateTokensChoice(index=0, sampling_mask=masks.to_lists()).model_dump()),
    BARE_LISTS: lambda masks: dumps({"sampling_mask": masks.to_lists()}),
    PACKED: lambda masks: dumps(GenerateTokensChoice(index=0).model_dump() | {"sampling_mask": masks.to_base64()}),
}


def decode(text: str) -> tuple[np.ndarray, np.ndarray]:
    mask = json.loads(text)["sampling_mask"]
    if isinstance(mask, str):
        return SamplingMasks.from_base64(mask).to_ids()
    return np.fromiter(chain.from_iterable(mask), np.int32), np.fromiter(map(len, mask), np.int32)


def round_trip(arm: str, replies: list[SamplingMasks]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [decode(ENCODERS[arm](masks)) for masks in replies]


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=9)
    parser.add_argument("--reply-tokens", type=int, nargs="+", default=[48, 384, 2048])
    args = parser.parse_args()
    masks = sample(benchlib.smollm2_logits(2048), top_k=benchlib.TOP_K, top_p=benchlib.TOP_P).masks
    print(f"{len(masks)} masks of SmolLM2: median {np.median(masks.counts):.0f} ids, mean {masks.counts.mean():.1f}")
    for encode in ENCODERS.values():
        assert SamplingMasks.from_ids(*decode(encode(masks)), masks.vocab_size) == masks

    for tokens in args.reply_tokens:
        replies = [masks[start : start + tokens] for start in range(0, len(masks), tokens)]
        timings = benchlib.interleave({arm: partial(round_trip, arm, replies) for arm in ENCODERS}, args.rounds)
        benchlib.report(f"Encoding and decoding them in replies of {tokens} tokens", timings)
        lists, packed = (sum(map(len, map(ENCODERS[arm], replies))) / len(masks) for arm in (LISTS, PACKED))
        print(f"Bytes a token: {lists:.1f} as nested lists, {packed:.1f} packed")
        benchlib.verdict("Smaller", lists / packed, at_least=2.5)
        benchlib.verdict("Faster", timings[LISTS].median / timings[PACKED].median, at_least=10)


if __name__ == "__main__":
    main()
