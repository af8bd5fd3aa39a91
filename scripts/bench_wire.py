"""Masks inside a reply's JSON: packed, against vLLM's nested lists. This is host work on any device.

Each arm goes from the server's arrays of ids and counts to JSON text, and back to the arrays that a client uses.
The JSON library is Python's own, as in vLLM's generate route and in httpx.
"""

import json
from functools import partial
from itertools import chain

import benchlib
import numpy as np

from prime_rl.inference.sampler import sample
from prime_rl.masks import SamplingMasks


def as_lists(masks: SamplingMasks) -> str:
    return json.dumps({"sampling_mask": masks.to_lists()}, separators=(",", ":"))


def as_packed(masks: SamplingMasks) -> str:
    return json.dumps({"sampling_mask": masks.to_base64()}, separators=(",", ":"))


def lists_round_trip(replies: list[SamplingMasks]) -> list[tuple[np.ndarray, np.ndarray]]:
    decoded = (json.loads(as_lists(masks))["sampling_mask"] for masks in replies)
    return [
        (np.fromiter(chain.from_iterable(rows), np.int32), np.fromiter(map(len, rows), np.int32)) for rows in decoded
    ]


def packed_round_trip(replies: list[SamplingMasks]) -> list[tuple[np.ndarray, np.ndarray]]:
    return [SamplingMasks.from_base64(json.loads(as_packed(masks))["sampling_mask"]).to_ids() for masks in replies]


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=9)
    parser.add_argument("--reply-tokens", type=int, nargs="+", default=[48, 384, 2048])
    args = parser.parse_args()
    masks = sample(benchlib.smollm2_logits(2048), top_k=benchlib.TOP_K, top_p=benchlib.TOP_P).masks
    print(f"{len(masks)} masks of SmolLM2: median {np.median(masks.counts):.0f} ids, mean {masks.counts.mean():.1f}")

    for tokens in args.reply_tokens:
        replies = [masks[start : start + tokens] for start in range(0, len(masks), tokens)]
        for plain, packed in zip(lists_round_trip(replies), packed_round_trip(replies), strict=True):
            assert all(map(np.array_equal, plain, packed))
        arms = {"nested lists": partial(lists_round_trip, replies), "packed": partial(packed_round_trip, replies)}
        timings = benchlib.interleave(arms, args.rounds)
        benchlib.report(f"Encoding and decoding them in replies of {tokens} tokens", timings)
        lists, packed = (sum(len(encode(reply)) for reply in replies) / len(masks) for encode in (as_lists, as_packed))
        print(f"Bytes a token: {lists:.1f} as nested lists, {packed:.1f} packed")
        benchlib.verdict("Smaller", lists / packed, at_least=2.5)
        benchlib.verdict("Faster", timings["nested lists"].median / timings["packed"].median, at_least=10)


if __name__ == "__main__":
    main()
