"""Time serving SmolLM2: masks, with probabilities or tail draws too, no masks, vLLM's sampler, and `transformers`."""

import asyncio
import json
import os
import sys
from base64 import b64decode
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import benchlib
import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_rl.masks import SamplingMasks, TailDraws
from prime_rl.rollouts.fields import read_field

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.servers import GENERATE_ROUTE, Server, local_folder, start_server

ARMS = ("sparse", "probabilities", "draws", "masks-off", "stock", "transformers")
SAMPLING = {"temperature": 1.0, "top_k": benchlib.TOP_K, "top_p": benchlib.TOP_P}


def chat_prompts(folder: Path, count: int) -> list[list[int]]:
    chats = [[{"role": "user", "content": benchlib.PROMPTS[i % len(benchlib.PROMPTS)]}] for i in range(count)]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def served(
    server: Server,
    prompts: list[list[int]],
    tokens: int,
    stream: bool,
    form: str,
    logprobs: bool = False,
    model: str | None = None,
    draws: int = 0,
) -> Callable[[], int]:
    """Send all prompts at once, decode the replies and count their bytes. A new salt each turn empties the cache."""
    sampling = {**SAMPLING, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    routes = "routed_experts" in server.status().patches
    sampling["extra_args"] = {"sampling_mask": form, "mask_logprobs": logprobs, "routed_experts": routes}
    sampling["extra_args"]["tail_samples"] = draws

    async def request(http: httpx.AsyncClient, prompt: list[int], seed: int, salt: str) -> int:
        body = {"token_ids": prompt, "sampling_params": {**sampling, "seed": seed}, "cache_salt": salt, "model": model}
        reply = (await http.post(GENERATE_ROUTE, json=body | {"stream": stream})).raise_for_status().text
        chunks = [json.loads(line.removeprefix("data: "))["choices"][0] for line in reply.split("\n") if "{" in line]
        masks = [chunk.get("sampling_mask") or [] for chunk in chunks]
        masks = [SamplingMasks.from_base64(each) for each in masks] if form == "packed" else masks
        assert sum(len(chunk["token_ids"]) for chunk in chunks) == tokens
        assert sum(map(len, masks)) == (0 if form == "none" else tokens)
        if logprobs:
            values = read_field("mask_logprobs", [chunk["mask_logprobs"] for chunk in chunks])
            assert len(values) == sum(each.counts.sum() for each in masks)
        if routes:
            assert len(read_field("routed_experts", [chunks[-1]["routed_experts"]])) == len(prompt) + tokens - 1
        if draws:
            assert sum(len(TailDraws.from_bytes(b64decode(chunk["tail"]), draws).ids) for chunk in chunks) == tokens
        return len(reply)

    async def turn() -> int:
        salt, limits = os.urandom(8).hex(), httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=limits, trust_env=False) as http:
            return sum(await asyncio.gather(*(request(http, ids, seed, salt) for seed, ids in enumerate(prompts))))

    return lambda: asyncio.run(turn())


def generated(folder: Path, prompts: list[list[int]], tokens: int, dtype: str, device: str) -> Callable[[], None]:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(device)
    return lambda: model.generate(**inputs, **SAMPLING, do_sample=True, max_new_tokens=tokens, eos_token_id=None)


def main() -> None:
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("--model", default=benchlib.MODEL)
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--requests", type=int, default=64, help="they take turns at eight prompts, as groups do")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--stream", action="store_true", help="take the replies token by token")
    parser.add_argument("--arms", nargs="+", default=ARMS, choices=[*ARMS, "routes"], help="`routes` needs experts")
    args = parser.parse_args()

    folder = local_folder(args.model)
    prompts = chat_prompts(folder, args.requests)
    settings = {"dtype": args.dtype, "kv_cache_bytes": 2**30, "env": {"PRIME_RL_CPU": str(int(args.device == "cpu"))}}
    settings["vllm"] = {"gpu_memory_utilization": 0.3}  # two servers and transformers share one GPU

    arms = {}
    with ExitStack() as servers:
        if {"sparse", "probabilities", "draws", "masks-off"} & set(args.arms):
            sparse = servers.enter_context(start_server(folder, **settings))
            arms["sparse"] = served(sparse, prompts, args.tokens, args.stream, "packed")
            arms["probabilities"] = served(sparse, prompts, args.tokens, args.stream, "packed", logprobs=True)
            arms["draws"] = served(sparse, prompts, args.tokens, args.stream, "packed", draws=4)
            arms["masks-off"] = served(sparse, prompts, args.tokens, args.stream, "none")
        if "stock" in args.arms:
            stock = servers.enter_context(start_server(folder, mask_path="stock", **settings))
            arms["stock"] = served(stock, prompts, args.tokens, args.stream, "lists")
        if "routes" in args.arms:
            capturing = servers.enter_context(start_server(folder, routed_experts=True, **settings))
            arms["routes"] = served(capturing, prompts, args.tokens, args.stream, "packed")
        if "transformers" in args.arms:
            arms["transformers"] = generated(folder, prompts, args.tokens, args.dtype, args.device)
        timings = benchlib.interleave({name: arms[name] for name in args.arms}, args.rounds, args.device)
        if "draws" in args.arms:
            added = (arms["draws"]() - arms["sparse"]()) / (args.requests * args.tokens)
            benchlib.verdict(f"Four draws add {added:.1f} bytes a token, against 40", added / 40, at_most=1)

    benchlib.report(f"{args.model}, {args.requests} requests x {args.tokens} tokens", timings, args.device)
    for name, timing in timings.items():
        print(f"{name}: {args.requests * args.tokens / timing.median:.0f} tokens/s")
    for slower, faster, target in (
        ("stock", "sparse", {"at_least": 2.5}),
        ("transformers", "sparse", {"at_least": 3}),
        ("sparse", "masks-off", {"at_most": 1.02}),
        ("probabilities", "sparse", {"at_most": 1.05}),
        ("draws", "sparse", {"at_most": 1.05}),
    ):
        if {slower, faster} <= timings.keys():
            benchlib.verdict(f"{slower} / {faster}", timings[slower].median / timings[faster].median, **target)


if __name__ == "__main__":
    main()
