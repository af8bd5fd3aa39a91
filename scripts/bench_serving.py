"""Time serving SmolLM2: sparse masks, no masks, vLLM's own sampler and masks, and `transformers.generate`."""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import benchlib
import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_rl.masks import SamplingMasks

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.integration.servers import GENERATE_ROUTE, Server, local_folder, start_server

ARMS = ("sparse", "masks-off", "stock", "transformers")
SAMPLING = {"temperature": 1.0, "top_k": benchlib.TOP_K, "top_p": benchlib.TOP_P}


def chat_prompts(folder: Path, count: int) -> list[list[int]]:
    chats = [[{"role": "user", "content": benchlib.PROMPTS[i % len(benchlib.PROMPTS)]}] for i in range(count)]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(chats, add_generation_prompt=True)["input_ids"]


def served(server: Server, prompts: list[list[int]], tokens: int, form: str) -> Callable[[], None]:
    """Send all prompts at once and decode the replies. A new salt each turn keeps earlier turns out of the cache."""
    sampling = {**SAMPLING, "max_tokens": tokens, "ignore_eos": True, "logprobs": 0, "detokenize": False}
    sampling["extra_args"] = {"sampling_mask": form}

    async def request(http: httpx.AsyncClient, prompt: list[int], seed: int, salt: str) -> None:
        body = {"token_ids": prompt, "sampling_params": {**sampling, "seed": seed}, "cache_salt": salt}
        choice = (await http.post(GENERATE_ROUTE, json=body)).raise_for_status().json()["choices"][0]
        masks = choice.get("sampling_mask") or []
        masks = SamplingMasks.from_base64(masks) if form == "packed" else masks
        assert len(choice["token_ids"]) == tokens and len(masks) == (0 if form == "none" else tokens)

    async def turn() -> None:
        salt, limits = os.urandom(8).hex(), httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(base_url=server.url, timeout=None, limits=limits, trust_env=False) as http:
            await asyncio.gather(*(request(http, prompt, seed, salt) for seed, prompt in enumerate(prompts)))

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
    parser.add_argument("--arms", nargs="+", default=ARMS, choices=ARMS)
    args = parser.parse_args()

    folder = local_folder(args.model)
    prompts = chat_prompts(folder, args.requests)
    settings = {"dtype": args.dtype, "kv_cache_bytes": 2**30, "env": {"PRIME_RL_CPU": str(int(args.device == "cpu"))}}
    settings["vllm"] = {"gpu_memory_utilization": 0.3}  # two servers and transformers share one GPU

    arms = {}
    with ExitStack() as servers:
        if {"sparse", "masks-off"} & set(args.arms):
            sparse = servers.enter_context(start_server(folder, **settings))
            arms["sparse"] = served(sparse, prompts, args.tokens, "packed")
            arms["masks-off"] = served(sparse, prompts, args.tokens, "none")
        if "stock" in args.arms:
            stock = servers.enter_context(start_server(folder, mask_path="stock", **settings))
            arms["stock"] = served(stock, prompts, args.tokens, "lists")
        if "transformers" in args.arms:
            arms["transformers"] = generated(folder, prompts, args.tokens, args.dtype, args.device)
        timings = benchlib.interleave({name: arms[name] for name in args.arms}, args.rounds, args.device)

    benchlib.report(f"{args.model}, {args.requests} requests x {args.tokens} tokens", timings, args.device)
    for name, timing in timings.items():
        print(f"{name}: {args.requests * args.tokens / timing.median:.0f} tokens/s")
    for slower, faster, target in (
        ("stock", "sparse", {"at_least": 2.5}),
        ("transformers", "sparse", {"at_least": 3}),
        ("sparse", "masks-off", {"at_most": 1.02}),
    ):
        if {slower, faster} <= timings.keys():
            benchlib.verdict(f"{slower} / {faster}", timings[slower].median / timings[faster].median, **target)


if __name__ == "__main__":
    main()
