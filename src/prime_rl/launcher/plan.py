"""From a config to the processes that will run it, refusing early whatever can't work on this machine."""

import os
import secrets
import socket
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from prime_rl.configs.commands import RLConfig
from prime_rl.configs.inference import CPU_KV_CACHE_BYTES, DEFAULT_PORT, SHARED_GPU_KV_CACHE_BYTES
from prime_rl.errors import UserError
from prime_rl.launcher.children import Process
from prime_rl.launcher.launch_record import resolve_dtype
from prime_rl.launcher.machine import DTYPE_BYTES, core_count, require_memory, visible_gpus
from prime_rl.launcher.models import local_model, local_teacher, parameter_count
from prime_rl.launcher.placement import Placement, place
from prime_rl.launcher.processes import (
    ServerAddress,
    part_process,
    remote_process,
    server_process,
    trainer_grace_s,
    trainer_process,
)
from prime_rl.launcher.slurm import Nodes, allocated_nodes
from prime_rl.models.folder import require_positions
from prime_rl.run.folder import RunFolder
from prime_rl.transport.ports import LOOPBACK, hold_port, usable_port
from prime_rl.transport.wire import TOKEN_VARIABLE


@dataclass(frozen=True)
class Plan:
    model: Path  # before any warm start
    on_cpu: bool
    server_urls: list[str]
    vllm: dict[str, Any]
    processes: list[Process]
    teachers: dict[str, Path] = field(default_factory=dict)  # those that the trainer holds, by their names


def place_processes(config: RLConfig, roles: Collection[str]) -> Placement:
    placement = place(
        config.deployment,
        visible_gpus(),
        num_servers=config.num_servers if "orchestrator" in roles else 0,
        trains="trainer" in roles and "trainer" not in config.deployment.remote,
        apart=bool(allocated_nodes(config.slurm).infer),
    )
    on_gpus = any(placement.server_gpus) and (placement.train_gpus or "trainer" in config.deployment.remote)
    if config.weight_broadcast.type == "nccl" and (placement.shared or not on_gpus):
        raise UserError('weight_broadcast.type = "nccl" needs GPUs of their own for both sides. Use "filesystem".')
    return placement


def plan(config: RLConfig, folder: RunFolder, roles: Collection[str], start_step: int = 0) -> Plan:
    """`roles` holds "trainer", "orchestrator" or both. The servers come with the orchestrator."""
    nodes, placement = allocated_nodes(config.slurm), place_processes(config, roles)
    local = {role for role in roles if role not in config.deployment.remote}
    num_servers = len(placement.server_gpus)
    if "orchestrator" in roles:
        _settle_token(config)
    addresses = _addresses(config, num_servers, nodes)

    model = local_model(config.model, config.starting_seed)
    require_positions(model, config.seq_len)
    parameters = parameter_count(model)
    cpu_servers = sum(not gpus for gpus in placement.server_gpus)
    names = config.orchestrator.local_teachers if "trainer" in roles else []
    teachers = {name: local_teacher(name, config.model) for name in names}
    trains_on_cpu = "trainer" in local and not placement.train_gpus
    require_memory(
        trained=parameters if trains_on_cpu else 0,
        frozen_bytes=frozen_bytes(config, model, teachers.values(), placement.on_cpu) if trains_on_cpu else 0,
        lora_dtype=resolve_dtype(config.model, on_cpu=placement.on_cpu) if config.trainer.model.lora else None,
        moments=config.trainer.optim.moments,
        served=parameters * cpu_servers,
        kv_cache_bytes=(config.inference.kv_cache_bytes or CPU_KV_CACHE_BYTES) * cpu_servers,
    )

    together = placement.on_cpu and cpu_servers > 0 and "trainer" in local and not nodes.infer
    deployment, cores = config.deployment, cores_each(config, core_count(), together=together)
    processes = [
        server_process(index, address, folder, deployment, placement.server_gpus[index % num_servers], cores)
        for index, address in enumerate(addresses)
    ]
    grace_s = trainer_grace_s(config.stop_timeout_s, parameters)
    if "orchestrator" in local:
        processes.append(part_process("orchestrator", folder))
    if "trainer" in local:
        trainer = trainer_process("trainer", folder, deployment, placement.train_gpus, cores, nodes.train, grace_s)
        if "orchestrator" in local and core_count() <= len(processes):
            # The server takes longest to start, so it keeps a core to itself: the trainer follows the orchestrator.
            trainer = replace(trainer, after=[folder.status("orchestrator"), folder.batch(start_step + 1)])
        processes.append(trainer)
    # Only the trainer reads the stop request, so there is no point in waiting for another.
    processes += [
        remote_process(role, folder, grace_s if role == "trainer" else 0) for role in roles if role not in local
    ]
    # Others may read `launch.json`, so the user's own addresses and arguments stay in the config.
    vllm = {
        key: value for key, value in vllm_options(config, placement).items() if config.inference.vllm.get(key) is None
    }
    return Plan(model, placement.on_cpu, [address.url for address in addresses], vllm, processes, teachers)


def frozen_bytes(config: RLConfig, model: Path, teachers: Iterable[Path], on_cpu: bool) -> int:
    """Of the teachers and the reference. A model with several of these roles is held once, as is a LoRA run's base."""
    folders = list({folder.resolve() for folder in teachers})
    if config.trainer.model.lora:
        folders = [folder for folder in folders if config.warm_start or folder != model.resolve()]
    elif config.trainer.loss.needs_reference and (config.warm_start or model.resolve() not in folders):
        folders.append(model)
    return DTYPE_BYTES[resolve_dtype(config.model, on_cpu=on_cpu)] * sum(map(parameter_count, folders))


def cores_each(config: RLConfig, cores: int, *, together: bool) -> int:
    """For the servers, and for the trainer. `together`: both compute on this machine's CPU.

    Threads meet after every operation, so one that has lost its core holds up the rest. Two sides that work at the
    same time are twice as fast on half the cores each as on all of them.
    """
    return cores // 2 if together and config.orchestrator.overlaps_training else cores


def vllm_options(config: RLConfig, placement: Placement) -> dict[str, Any]:
    """What the rest of the config implies for vLLM. `inference.vllm` has the last word."""
    options: dict[str, Any] = {"max_model_len": config.seq_len, "seed": config.seed}
    if not config.orchestrator.train.replays:
        options["return_sampling_mask"] = False
    if placement.shared:
        options["kv_cache_memory_bytes"] = config.inference.kv_cache_bytes or SHARED_GPU_KV_CACHE_BYTES
    if config.weight_broadcast.type == "nccl":
        options["weight_transfer_config"] = {"backend": "nccl"}
    tensor_parallel, asked = config.deployment.tensor_parallel, config.inference.vllm.get("tensor_parallel_size")
    if isinstance(asked, int) and asked > 0 and all(len(gpus) % asked == 0 for gpus in placement.server_gpus):
        tensor_parallel = asked  # or the data parallel size would not fit the GPUs
    return options | placement.vllm_options(tensor_parallel) | config.inference.vllm


def _settle_token(config: RLConfig) -> None:
    """The processes inherit the token, so that it is never written down."""
    if not os.environ.get(TOKEN_VARIABLE):
        if config.orchestrator.client.base_url or "orchestrator" in config.deployment.remote:
            raise UserError(f"Set {TOKEN_VARIABLE} to the same secret here and wherever the other processes start.")
        os.environ[TOKEN_VARIABLE] = secrets.token_urlsafe(32)


def _addresses(config: RLConfig, num_servers: int, nodes: Nodes) -> list[ServerAddress]:
    host, first = config.inference.host, config.inference.port
    if nodes.infer:
        first = first or DEFAULT_PORT
        return [ServerAddress("0.0.0.0", first + index, node) for node in nodes.infer for index in range(num_servers)]
    name = socket.gethostname() if "orchestrator" in config.deployment.remote else LOOPBACK
    if first:
        return [ServerAddress(host, usable_port(host, first + index), own_name=name) for index in range(num_servers)]
    holders = [hold_port(host) for _ in range(num_servers)]
    return [ServerAddress(host, holder.getsockname()[1], own_name=name, holder=holder) for holder in holders]
