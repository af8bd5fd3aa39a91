"""Find out, by running a model, whether the trainer's two shortcuts give what the model itself would."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from prime_rl.errors import UserError
from prime_rl.trainer.model.attention import TreeAttention, packed_attention, window_as_mask
from prime_rl.trainer.model.loading import decoder_of, has_towers
from prime_rl.trainer.model.recurrence import has_delta_rule, switch_to_tree_recurrence
from prime_rl.trainer.packing import MicroBatch, pack_sequences

TREE_ATTENTION = "prime_rl_tree"
SEQUENCES = [np.array([11, 12, 13, 14]), np.array([11, 12, 15, 16, 17]), np.array([18, 19, 13])]
LARGE_LOGIT = 100.0  # past any soft cap
TOLERANCE = 1e-3  # of the largest value, in float32


class _Widening(TorchFunctionMode):
    """A model that is held in bfloat16 computes in float32: each weight is widened just for the call that reads it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, nn.Parameter) else value

        return func(*map(widened, args), **{name: widened(value) for name, value in (kwargs or {}).items()})


@contextmanager
def _in_float32() -> Iterator[None]:
    """The rounding of bfloat16 would hide what a probe looks for."""
    with torch.no_grad(), _Widening():
        yield


def hidden_states(model: PreTrainedModel, micro_batch: MicroBatch, device: torch.device) -> Tensor:
    """What the head reads, [nodes, width]. Without tree attention the micro-batch must be a single sequence."""
    return _run(model, TreeAttention(micro_batch), device)


def _run(model: PreTrainedModel, attention: TreeAttention, device: torch.device) -> Tensor:
    micro_batch = attention.micro_batch
    inputs: dict[str, object] = {"input_ids": torch.from_numpy(micro_batch.token_ids).to(device)[None]}
    if decoder_of(model).config._attn_implementation == TREE_ATTENTION:
        inputs["position_ids"] = torch.from_numpy(micro_batch.positions).to(device)[None]
        inputs["tree_attention"] = attention
    if micro_batch.routes is not None:
        inputs["routes"] = micro_batch.routes
    return decoder_of(model)(**inputs, use_cache=False)[0].squeeze(0)


@dataclass(frozen=True)
class HeadShape:
    """The logits are `scale * z`, or with a soft cap `scale * cap * tanh(z / cap)`, for the head's output `z`."""

    scale: float = 1.0
    cap: float | None = None


@_in_float32()
def head_shape(model: PreTrainedModel) -> HeadShape:
    """A head that does anything else is refused."""
    head, decoder, name = model.get_output_embeddings(), decoder_of(model), type(model).__name__
    if decoder is model or not isinstance(head, nn.Linear):
        raise UserError(f"{name} can't be trained: its head is not one linear layer over the last hidden state.")
    ids, seen = torch.from_numpy(SEQUENCES[0])[None], []
    # Given ids, a multimodal model may look some of them up in the towers that it no longer has.
    inputs = {"inputs_embeds": model.get_input_embeddings()(ids)} if has_towers(model) else {"input_ids": ids}
    with (
        decoder.register_forward_hook(lambda _module, _inputs, output: seen.append(output[0][0])),
        head.register_forward_hook(lambda _module, _inputs, output: output * LARGE_LOGIT / output.abs().max()),
    ):
        logits = model(**inputs, use_cache=False).logits[0].double()
    hidden = seen[0] if seen else _apart(model, SEQUENCES[:1])  # some heads go past it, to a decoder within
    if head.in_features != hidden.shape[1]:
        raise UserError(f"{name} can't be trained: its head is not one linear layer over the last hidden state.")
    if not (product := head(hidden).double()).isfinite().all():
        raise UserError(f"{name} can't be trained: its starting weights give logits that are not finite.")
    product *= LARGE_LOGIT / product.abs().max()
    settings = model.config.get_text_config().to_dict()
    caps = [value for key, value in settings.items() if value and "logit" in key and "cap" in key and "attn" not in key]
    for cap in [None, *caps] if logits.shape == product.shape else ():
        uncapped = cap * (logits / cap).atanh() if cap else logits
        clear = logits.abs() < 0.9 * (cap or math.inf)
        scale = float(f"{(uncapped * product)[clear].sum() / product[clear].square().sum():.6g}")
        if scale > 0 and _close(logits, cap * (scale * product / cap).tanh() if cap else scale * product):
            return HeadShape(scale, cap and cap / scale)
    raise UserError(f"{name} can't be trained: its head does more than a product, a bias, a scale and a soft cap.")


@_in_float32()
def switch_to_tree_attention(model: PreTrainedModel, seq_len: int) -> str | None:
    """Switch if that changes no result. If it would, leave the model as it is and give the reason."""
    decoder = decoder_of(model)
    if getattr(decoder.config, "attn_logit_softcapping", None):
        decoder.set_attn_implementation("eager")  # the fused one would ignore the cap
    if reason := _obstacle_in_config(decoder):
        return reason
    switch_to_tree_recurrence(model)
    expected = _apart(model, SEQUENCES)
    (micro_batch,) = pack_sequences(SEQUENCES, sum(map(len, SEQUENCES)))
    own_attention = decoder.config._attn_implementation
    AttentionInterface.register(TREE_ATTENTION, packed_attention)
    AttentionMaskInterface.register(TREE_ATTENTION, window_as_mask)
    decoder.set_attn_implementation(TREE_ATTENTION)
    try:
        packed = _run(model, attention := TreeAttention(micro_batch), torch.device("cpu"))
        if not _close(packed[np.concatenate(micro_batch.paths)], expected):
            reason = "packing changes its outputs"
        elif (window := _window_in_config(model)) and window < seq_len and window not in attention.plans:
            reason = f"its layers are not told of its sliding window of {window} tokens"
        else:
            return None
    except NotImplementedError as error:
        reason = str(error)
    except (AttributeError, TypeError):  # it took a `Window` for a tensor
        reason = "its attention takes a mask of its own"
    decoder.set_attn_implementation(own_attention)
    return reason


def _obstacle_in_config(model: PreTrainedModel) -> str | None:
    """What a few short sequences would not show."""
    config = model.config.get_text_config()
    layer_types = set(getattr(config, "layer_types", None) or ())
    if not model.is_backend_compatible() and not has_delta_rule(model):
        return "its layers do not take an attention function from outside"
    if others := layer_types - {
        "full_attention",
        "sliding_attention",
        "linear_attention",
    }:
        return f"it has {' and '.join(sorted(others))} layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its rotary embedding depends on the longest sequence"
    return None


def _window_in_config(model: PreTrainedModel) -> int | None:
    config = model.config.get_text_config()
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return getattr(config, "sliding_window", None) if slides else None


def _apart(model: PreTrainedModel, sequences: list[np.ndarray]) -> Tensor:
    """Their hidden states, end to end. They are the rows of one pass, since each pass gathers a sharded model."""
    longest = max(map(len, sequences))
    ids = np.stack([np.pad(each, (0, longest - len(each)), "edge") for each in sequences])
    rows = decoder_of(model)(input_ids=torch.from_numpy(ids), use_cache=False)[0]
    return torch.cat([row[: len(each)] for row, each in zip(rows, sequences, strict=True)])


def _close(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).abs().max() <= TOLERANCE * expected.abs().max())
