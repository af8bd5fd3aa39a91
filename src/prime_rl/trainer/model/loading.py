"""A transformers model from its folder: whole, or each rank its own rows until FSDP takes it over."""

import ctypes
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GradientCheckpointingLayer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.guards import Guard
from prime_rl.models.adapter_info import is_adapter
from prime_rl.trainer.ranks import Ranks, is_sharded
from prime_rl.transport.weights import ADAPTER_CONFIG_FILE

logger = logging.getLogger(__name__)

Prepare = Callable[[PreTrainedModel], None]  # gets the model once it is built, before any of its weights is read


def load_model(
    source: ModelConfig, dtype: torch.dtype = torch.float32, prepare: Prepare | None = None
) -> PreTrainedModel:
    with without_progress_bar(), _without_adapter(source.name) as name, _preparing(prepare) as options:
        try:
            config = _config(name, source)
            model, found = _auto_class(config).from_pretrained(
                name,
                config=config,
                dtype=dtype,
                trust_remote_code=source.trust_remote_code,
                output_loading_info=True,
                **options,
            )
        except Exception as error:  # each file format and architecture raises its own kind
            cause = str(error).replace(name, source.name)
            raise UserError(f"Can't load {source.name} as a causal language model: {cause}") from error
    model.name_or_path = model.config.name_or_path = source.name
    towers = _drop_towers(model)
    if missing := sorted(name for name in found["missing_keys"] if not name.startswith(towers)):
        raise UserError(f"{source.name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    return model


def meta_model(source: ModelConfig) -> PreTrainedModel:
    """Build the model's modules with no weights."""
    try:
        config = _config(source.name, source)
        with torch.device("meta"):
            model = _auto_class(config).from_config(config, trust_remote_code=source.trust_remote_code)
    except Exception as error:  # each architecture raises its own kind
        raise UserError(f"Can't build {source.name} as a causal language model: {error}") from error
    _drop_towers(model)
    return model


def _config(name: str, source: ModelConfig) -> PreTrainedConfig:
    config = AutoConfig.from_pretrained(name, trust_remote_code=source.trust_remote_code)
    return config.text_config if config.model_type == "gemma3n" else config  # whose tower can't be built without timm


def _auto_class(config: PreTrainedConfig) -> Any:
    if config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    ):
        return AutoModelForCausalLM
    if config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return AutoModelForImageTextToText
    raise ValueError(f"transformers has none of the type {config.model_type!r}.")


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """What turns text into the hidden states that the head reads."""
    if has_towers(model):
        inner = model.get_decoder()
        return getattr(inner, "model", inner)  # Llama 4's has a head of its own
    return getattr(model, "model", model) if model.base_model is model else model.base_model


def has_towers(model: PreTrainedModel) -> bool:
    return "text_config" in model.config.sub_configs


def _drop_towers(model: PreTrainedModel) -> tuple[str, ...]:
    """Leave of a multimodal model only its decoder and head. Returns how the names of the rest began."""
    dropped, kept = [], {decoder_of(model), model.get_output_embeddings()}

    def prune(owner: nn.Module, prefix: str) -> None:
        for name, child in list(owner.named_children()):
            if kept.isdisjoint(child.modules()):
                setattr(owner, name, None)
                dropped.append(f"{prefix}{name}.")
            elif child not in kept:
                prune(child, f"{prefix}{name}.")

    if has_towers(model):
        prune(model, "")
    return tuple(dropped)


@contextmanager
def without_progress_bar() -> Iterator[None]:
    was_shown = is_progress_bar_enabled()
    disable_progress_bar()
    try:
        yield
    finally:
        if was_shown:
            enable_progress_bar()


@contextmanager
def _without_adapter(name: str) -> Iterator[str]:
    """transformers applies an adapter that lies beside the weights, and can't be told not to. The server never does."""
    if not is_adapter(folder := Path(name).resolve()):
        yield name
        return
    logger.warning("The LoRA adapter in %s is ignored: only the model's own weights are loaded.", name)
    with TemporaryDirectory() as scratch:
        (view := Path(scratch, folder.name)).mkdir()
        for entry in folder.iterdir():
            if entry.name != ADAPTER_CONFIG_FILE:
                (view / entry.name).symlink_to(entry)
        yield str(view)


@contextmanager
def _preparing(prepare: Prepare | None) -> Iterator[dict[str, Any]]:
    """Arguments with which `from_pretrained` calls `prepare` where it would shard the model in its own way."""
    if prepare is None:
        yield {}
        return
    from transformers.distributed import DistributedConfig

    def in_its_place(model: PreTrainedModel, *_: object) -> PreTrainedModel:
        del model.config.distributed_config
        prepare(model)
        return model

    with patch.object(PreTrainedModel, "maybe_distribute_model", staticmethod(in_its_place)):
        yield {"distributed_config": DistributedConfig()}


def load_frozen(source: ModelConfig, prepare: Prepare | None = None) -> PreTrainedModel:
    """In `source.dtype` from the start, so that it never takes the memory of float32."""
    dtype = getattr(torch, source.dtype)
    model = load_model(source, dtype, prepare).eval()
    replace_parameters(model, lambda each: nn.Parameter(each.detach().to(dtype), False))  # a few may be in float32
    return model


def replace_parameters(model: nn.Module, replacement: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Tied ones stay tied."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    for tied in names.values():
        parameter = replacement(model.get_parameter(tied[0]))
        for owner, _, name in (each.rpartition(".") for each in tied):
            setattr(model.get_submodule(owner), name, parameter)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def saved_buffers(model: PreTrainedModel) -> dict[str, Tensor]:
    saved = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in saved}


# `load_model` puts `_split` in the place of `maybe_distribute_model`, and relies on the rest to read a DTensor's rows.
# Delete when `from_pretrained` can shard a model's parameters without also applying FSDP to it.
GUARD = Guard(
    "Loading in shards",
    [
        "transformers:PreTrainedModel.from_pretrained",
        "transformers:PreTrainedModel.prepare_distribute_model",
        "transformers:PreTrainedModel.maybe_distribute_model",
        "transformers.core_model_loading:set_param_for_module",
        "transformers.distributed.sharding_utils:DtensorShardOperation",
    ],
)

# glibc keeps what is freed, and makes poor use of the holes that gathered layers leave.
_return_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _keep: 0)


class ShardedModel:
    """`model` can be probed and adapted as a whole one on the CPU can, if all ranks run it together.

    The parameters of its decoder layers take no memory, and get their values from all ranks only while their layer
    runs. The others are whole. On one rank it is just the model.
    """

    def __init__(self, source: ModelConfig, ranks: Ranks, *, frozen: bool) -> None:
        self.ranks = ranks
        split = _splitter(ranks) if ranks.world_size > 1 else None
        self.model = load_frozen(source, split) if frozen else load_model(source, prepare=split).eval()
        self._rows: dict[nn.Parameter, Any] = {}
        self._hooks: dict[nn.Module, list[Any]] = {}
        replace_parameters(self.model, self._stand_in)
        if not self._rows:
            return
        layers = decoder_layers(self.model)
        for layer in layers:
            self._hooks[layer] = [
                layer.register_forward_pre_hook(lambda layer, _: self._fill(layer.parameters(), "cpu")),
                layer.register_forward_hook(lambda layer, *_: self._empty(layer.parameters()), always_call=True),
            ]
        inside = {parameter for layer in layers for parameter in layer.parameters()}
        self._fill_for_good([parameter for parameter in self._rows if parameter not in inside], "cpu")

    def weights(self) -> dict[str, Tensor]:
        return {name: self._rows.get(parameter, parameter) for name, parameter in self.model.named_parameters()}

    def hand_over(self, layer: nn.Module) -> None:
        """Make the layer whole, for `fully_shard` to cut up at once."""
        for hook in self._hooks.pop(layer, ()):
            hook.remove()
        self._fill_for_good(list(layer.parameters()), self.ranks.device)

    def _stand_in(self, parameter: Any) -> nn.Parameter:
        if not is_sharded(parameter):
            return parameter
        from torch.distributed.tensor import Shard

        stand_in = nn.Parameter(_nothing_like(parameter), parameter.requires_grad)
        self._rows[stand_in] = parameter.detach().redistribute(placements=[Shard(0)])
        return stand_in

    def _fill(self, parameters: Iterable[nn.Parameter], device: torch.device | str) -> None:
        if self._rows:
            _return_freed_memory(0)
        with torch._C.DisableTorchFunction():  # or a probe would widen the parameter, and a copy would be filled
            for parameter in filter(self._rows.__contains__, parameters):
                parameter.data = self._rows[parameter].full_tensor().to(device)

    def _fill_for_good(self, parameters: list[nn.Parameter], device: torch.device | str) -> None:
        self._fill(parameters, device)
        for parameter in parameters:
            self._rows.pop(parameter, None)

    def _empty(self, parameters: Iterable[nn.Parameter]) -> None:
        with torch._C.DisableTorchFunction():
            for parameter in filter(self._rows.__contains__, parameters):
                parameter.data = _nothing_like(parameter)


def _nothing_like(parameter: Tensor) -> Tensor:
    return torch.full((), torch.nan, dtype=parameter.dtype).expand(parameter.shape)


def _splitter(ranks: Ranks) -> Prepare | None:
    """Another transformers is not refused, since loading the whole model needs none of its internals."""
    try:
        GUARD.check()
    except UserError as error:
        logger.warning("Each rank loads the whole model before it is sharded. %s", error)
        return None
    return partial(_split, ranks)


def _split(ranks: Ranks, model: PreTrainedModel) -> None:
    """Make the empty parameters DTensors. transformers then reads only this rank's part of each."""
    from torch.distributed.tensor import Shard, distribute_tensor

    if reason := _obstacle(model):
        logger.warning("Each rank loads the whole of %s before it is sharded: %s.", type(model).__name__, reason)
        return
    mesh = ranks.mesh()

    def split(parameter: nn.Parameter) -> nn.Parameter:
        # transformers can't stack no experts, so if some rank would get none, each takes a slice of all for now.
        scarce = parameter.ndim == 3 and len(parameter.chunk(ranks.world_size)) < ranks.world_size
        own = distribute_tensor(parameter.detach(), mesh, [Shard(2 if scarce else 0)], src_data_rank=None)
        return nn.Parameter(own, parameter.requires_grad)

    replace_parameters(model, split)


def _obstacle(model: PreTrainedModel) -> str | None:
    """transformers converts the parts as it would the whole tensors, which is right only for joining experts."""
    if getattr(model.config, "quantization_config", None):
        return "its files are quantised"
    for conversion in get_model_conversion_mapping(model):
        steps = [(type(step), getattr(step, "dim", None)) for step in getattr(conversion, "operations", ())]
        if steps not in ([], [(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)]):
            return f"transformers may rearrange its `{conversion.source_patterns[0]}` as it loads it"
    return None
