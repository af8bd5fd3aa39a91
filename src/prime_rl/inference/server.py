"""Start vLLM's own HTTP server with our plugins switched on: on the GPUs if there are any, else on the CPU."""

import asyncio
import difflib
import gc
import json
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import uvloop

from prime_rl.configs.inference import (
    CACHE_SIZES,
    CPU_KV_CACHE_BYTES,
    DEFAULT_PORT,
    UPDATING_GPU_FRACTION,
    InferenceConfig,
)
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.inference.access import is_loopback, require_token_for
from prime_rl.inference.plugins import require_supported_vllm
from prime_rl.models.folder import is_multimodal
from prime_rl.models.gpus import require_usable_gpus
from prime_rl.transport.wire import usable_port

PLUGINS = ("prime_rl_cpu", "prime_rl_patches", "prime_rl_routes")


def serve(config: InferenceConfig, model: ModelConfig, weights_dir: Path, *, port_is_held: bool = False) -> None:
    """Serve `model` until a signal comes, and raise if the engine dies first. Updates load from under `weights_dir`.

    `port_is_held` says that a launcher keeps the port for this server, with `hold_port`.
    """
    require_supported_vllm()
    require_token_for(config.host)
    if not port_is_held:
        usable_port(config.host, config.port or DEFAULT_PORT)
    os.environ.update(_defaults(config) | dict(os.environ) | _switches(config, weights_dir))

    gc.disable()  # imports make millions of objects and no garbage, yet looking for it takes seconds
    import torch  # torch and vLLM read the environment as they are imported

    if os.environ.get("PRIME_RL_CPU") != "1":
        require_usable_gpus()
    on_cpu = os.environ.get("PRIME_RL_CPU") == "1" or torch.cuda.device_count() == 0
    if on_cpu:
        os.environ.update(PRIME_RL_CPU="1", CUDA_VISIBLE_DEVICES="-1", TORCHDYNAMO_DISABLE="1")
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        sys.modules["flashinfer"] = None  # type: ignore[assignment]  # GPU kernels, optional and slow to import
    else:
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    arguments = parse_options(vllm_options(config, model, on_cpu=on_cpu))

    from vllm.entrypoints.launchers.api_server.entry import run_server_worker, setup_server

    gc.freeze()
    gc.enable()
    loop = _SignalledLoop()
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # until it is up, so that it ends its engine too
        runner.run(run_server_worker(*setup_server(arguments, reuse_port=port_is_held), arguments))
    if not loop.signalled:
        raise UserError("The server's engine has died. If no cause is logged above, it was killed, as for memory.")


class _SignalledLoop(uvloop.Loop):
    """Notes whether a signal came: vLLM's server returns in the same way after one as after its engine's death."""

    signalled = False

    def add_signal_handler(self, sig: int, callback: Callable[..., object], *args: Any) -> None:  # type: ignore[override]
        def note_and_handle() -> None:
            self.signalled = True
            callback(*args)

        super().add_signal_handler(sig, note_and_handle)


def _defaults(config: InferenceConfig) -> dict[str, str]:
    """Environment variables that the user's own override."""
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_DISABLE_LOG_LOGO": "1",
        "VLLM_MAX_STOP_STRINGS": "64",
        "OPENBLAS_NUM_THREADS": "1",
        # Longer than a training step: closing an idle connection races with the client's next request on it.
        "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "3600",
        # Idle threads wait out the gap between two layers, then sleep and leave the cores to the trainer.
        "GOMP_SPINCOUNT": "10000",
    }
    if is_loopback(config.host) or not {"nnodes", "data_parallel_address"} & config.vllm.keys():
        # The processes of a server on one host talk over loopback, wherever its HTTP port listens.
        defaults |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    return defaults


def _switches(config: InferenceConfig, weights_dir: Path) -> dict[str, str]:
    return {
        "VLLM_PLUGINS": ",".join(filter(None, (*PLUGINS, os.environ.get("VLLM_PLUGINS")))),
        "VLLM_SERVER_DEV_MODE": "0",
        "PRIME_RL_PATCHES": "1",
        "PRIME_RL_MASK_PATH": config.mask_path,
        "PRIME_RL_MAX_MASK_BYTES": str(config.max_mask_bytes),
        "PRIME_RL_MAX_REQUEST_BYTES": str(config.max_request_bytes),
        "PRIME_RL_ROUTED_EXPERTS": "1" if config.routed_experts else "",
        "PRIME_RL_WEIGHT_BITS": str(config.weight_bits or ""),
        "PRIME_RL_WEIGHTS_DIR": str(weights_dir.resolve()),
    }


def vllm_options(config: InferenceConfig, model: ModelConfig, *, on_cpu: bool) -> dict[str, Any]:
    """The arguments of `vllm serve`, by their Python names."""
    options: dict[str, Any] = {
        "model": model.name,
        "dtype": model.dtype,
        "trust_remote_code": model.trust_remote_code,
        "load_format": "safetensors",
        "host": config.host,
        "port": config.port or DEFAULT_PORT,
        "allowed_origins": "[]",
        "enable_scale_out": True,
        "disable_uvicorn_access_log": True,
        "generation_config": "vllm",  # the request alone decides the sampling, never the model's own defaults
        "logprobs_mode": f"{config.logprobs}_logprobs",
        "return_sampling_mask": config.logprobs == "processed",
        "kv_cache_memory_bytes": config.kv_cache_bytes,
    }
    if is_nested := is_multimodal(Path(model.name)):
        options["language_model_only"] = True
    if config.routed_experts:
        options["enable_return_routed_experts"] = True
    if config.weight_bits and "weight_transfer_config" in config.vllm:
        raise UserError(
            'inference.weight_bits rounds weights as they are read: use weight_broadcast.type = "filesystem".'
        )
    if on_cpu:
        if "weight_transfer_config" in config.vllm:
            raise UserError('weight_broadcast.type = "nccl" needs GPUs, and there are none. Use "filesystem".')
        if config.vllm.get("speculative_config"):
            raise UserError("inference.vllm.speculative_config needs a GPU.")
        for key in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
            if config.vllm.get(key, 1) != 1:
                raise UserError(f"inference.vllm.{key} needs GPUs. On CPUs, start several servers instead.")
        options |= {
            "kv_cache_memory_bytes": config.kv_cache_bytes or CPU_KV_CACHE_BYTES,
            "max_model_len": "auto",  # the model's own, or as much as the KV cache holds
            "max_num_seqs": 256,
            "enforce_eager": True,
        }
    options |= config.vllm
    if on_cpu:  # where sleeping needs no allocator of its own
        options.pop("enable_sleep_mode", None)
    if config.enable_fp32_lm_head:
        options["hf_overrides"] = _with_float32_head(options.get("hf_overrides") or {}, is_nested)
    if "weight_transfer_config" in options and not any(map(options.get, CACHE_SIZES)):
        options["gpu_memory_utilization"] = UPDATING_GPU_FRACTION
    return options


def _with_float32_head(overrides: Any, is_nested: bool) -> dict[str, Any]:
    """vLLM reads `head_dtype` from the model's config, or from that of its text, so it joins the user's overrides."""
    try:
        ours = {"head_dtype": "float32"}
        joined = ours | (json.loads(overrides) if isinstance(overrides, str) else overrides)
        return joined | ({"text_config": ours | joined.get("text_config", {})} if is_nested else {})
    except (TypeError, ValueError):
        raise UserError(f"inference.vllm.hf_overrides must be a table, and is {overrides!r:.60}.") from None


def parse_options(options: dict[str, Any]) -> Namespace:
    """Put the options through vLLM's own parser, which knows their types and defaults."""
    from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    class Parser(FlexibleArgumentParser):
        def error(self, message: str) -> NoReturn:
            raise UserError(f"inference.vllm: {message}")

    parser = make_arg_parser(Parser())
    flags = parser._option_string_actions
    words: list[str] = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if flag not in flags:
            nearest = difflib.get_close_matches(key, [action.dest for action in flags.values()], n=1, cutoff=0)[0]
            raise UserError(f"inference.vllm.{key} is not an argument of vLLM. Did you mean {nearest}?")
        if value is True:
            words.append(flag)
        elif value is False:
            words += {f"--no{flag[1:]}"} & flags.keys()
        elif value is not None:
            values = value if isinstance(value, list) and flags[flag].nargs in ("*", "+") else [value]
            words += [flag, *(each if isinstance(each, str) else json.dumps(each) for each in values)]
    arguments = parser.parse_args(words)
    validate_parsed_serve_args(arguments)
    return arguments
