"""A LoRA adapter as PEFT stores it, and the one way to merge it, which the server and `export-model` share."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
import torch
from torch import Tensor

from prime_rl.checksums import weight_checksums
from prime_rl.errors import UserError
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE, AdapterChecksums, TensorChecksum

_VALUES_PER_PASS = 2**20  # bounds the float32 temporaries
_PEFT_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<embedding>[AB]))")
# PEFT's settings under which a layer is more than `weight + scale * B @ A`, with one scale for all.
_UNMERGEABLE = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)


class AdapterConfig(msgspec.Struct, frozen=True):
    """What merging needs of PEFT's `LoraConfig`, in its names."""

    r: int
    lora_alpha: float
    use_rslora: bool = False
    fan_in_fan_out: bool = False  # the layers store their weights transposed, as GPT-2's Conv1D does

    @property
    def scale(self) -> float:
        return self.lora_alpha / (math.sqrt(self.r) if self.use_rslora else self.r)


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG_FILE
    try:
        settings = msgspec.json.decode(path.read_bytes(), type=dict)
        if (kind := settings.get("peft_type")) != "LORA":
            raise UserError(f"{path} has peft_type {kind!r}, and only a LoRA adapter can be merged.")
        config = msgspec.convert(settings, AdapterConfig)
    except (OSError, msgspec.DecodeError) as error:
        raise UserError(f"{path} is missing or damaged: {error}") from error
    if config.r < 1:
        raise UserError(f"{path} has a rank of {config.r}.")
    if used := [name for name in _UNMERGEABLE if settings.get(name)]:
        raise UserError(f"{path} sets {used[0]}, and only plain LoRA can be merged.")
    return config


@dataclass
class _Change:
    """What an adapter holds for one tensor of the base."""

    whole: Tensor | None = None  # takes its place, as with PEFT's `modules_to_save`
    a: Tensor | None = None
    b: Tensor | None = None
    transposed: bool = False


class Adapter:
    """`tensors` have the names that they have in PEFT's file. All other names here are those of the base."""

    def __init__(self, config: AdapterConfig, tensors: Mapping[str, Tensor]) -> None:
        self.config, self.tensors = config, tensors
        self._changes: dict[str, _Change] = {}
        for stored, tensor in tensors.items():
            name = stored.removeprefix(_PEFT_PREFIX)
            if factor := _FACTOR.fullmatch(name):
                change = self._changes.setdefault(f"{factor['module']}.weight", _Change())
                change.transposed = config.fan_in_fan_out or bool(factor["embedding"])
                setattr(change, (factor["linear"] or factor["embedding"]).lower(), tensor)
            else:
                self._changes.setdefault(name.replace(".base_layer.", "."), _Change()).whole = tensor
        self.shapes = {name: self._shape(name, change) for name, change in self._changes.items()}
        """Of the base's tensors that it changes."""

    def _shape(self, name: str, change: _Change) -> tuple[int, ...]:
        a, b, whole = change.a, change.b, change.whole
        if a is None and b is None and whole is not None:
            return tuple(whole.shape)
        if a is None or b is None:
            raise UserError(f"The adapter has only one of lora_A and lora_B for {name}.")
        if (a.ndim, b.ndim) != (2, 2) or not a.shape[0] == b.shape[1] == self.config.r:
            raise UserError(
                f"The adapter's rank is {self.config.r}, but its lora_A and lora_B for {name} "
                f"are {tuple(a.shape)} and {tuple(b.shape)}."
            )
        shape = (a.shape[1], b.shape[0]) if change.transposed else (b.shape[0], a.shape[1])
        if whole is not None and whole.shape != shape:
            raise UserError(f"The adapter holds {name} as {tuple(whole.shape)}, and LoRA for it as {shape}.")
        return shape

    @torch.no_grad()
    def merge(self, name: str, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`weight + scale * B @ A`, summed in float32 and rounded once to `dtype`, by default that of `weight`.

        `weight` is untouched. A tensor that the adapter doesn't change is only cast.
        """
        dtype = dtype or weight.dtype
        if (change := self._changes.get(name)) is None:
            return weight.to(dtype)
        if weight.shape != self.shapes[name]:
            raise UserError(f"{name} is {self.shapes[name]} in the adapter and {tuple(weight.shape)} in the base.")
        if change.whole is not None:
            weight = change.whole.to(weight.device)
        if change.a is None or change.b is None:
            return weight.to(dtype)
        a, b = (factor.to(weight.device, torch.float32) for factor in (change.a, change.b))
        left, right = (a.T, b.T) if change.transposed else (b, a)
        merged, rows = weight.new_empty(weight.shape, dtype=dtype), max(1, _VALUES_PER_PASS // weight.shape[1])
        for part, factor, into in zip(weight.split(rows), left.split(rows), merged.split(rows), strict=True):
            exact = part.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            exact.addmm_(factor, right, alpha=self.config.scale)
            into[:] = _round_stochastically(exact) if dtype == torch.bfloat16 else exact
        return merged

    def checksums(self, base: Mapping[str, TensorChecksum]) -> AdapterChecksums:
        """What its broadcast carries. `base` is what a full broadcast of the untrained model would carry."""
        return AdapterChecksums(
            tensors=weight_checksums(self.tensors.items()).tensors,
            base=dict(base),
            scale=self.config.scale,
            transposed=self.config.fan_in_fan_out,
        )


def _round_stochastically(values: Tensor) -> Tensor:
    """In place, to one of the two nearest bfloat16 values, so that the mean is exact.

    An adapter moves most weights by less than half their spacing. Rounding to nearest would undo all those moves, and
    the server would sample from something between the base and the policy.
    """
    bits = values.view(torch.int32).view(-1)
    bits.add_(_noise(max(len(bits), _VALUES_PER_PASS), values.device)[: len(bits)]).bitwise_and_(-(2**16))
    return values


@cache
def _noise(count: int, device: torch.device) -> Tensor:
    """The same in every process and at every update: workers must agree, and an update change only what it must."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2**16, (count,), generator=generator, dtype=torch.int32, device="cpu").to(device)
