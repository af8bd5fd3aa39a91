"""From a checkpoint back to a model: as a folder for a user, or as a broadcast for the servers."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedModel

from prime_rl.adapters import Adapter, read_adapter_config
from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.errors import UserError
from prime_rl.files.atomic import exists_now, remove
from prime_rl.models.adapter_info import BASE_FILE, AdapterInfo, BaseFiles, is_adapter
from prime_rl.models.chat import Chat
from prime_rl.models.folder import model_folder
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.run.checkpoints import INFO_FILE
from prime_rl.run.folder import RunFolder
from prime_rl.run.run import Run, wait_until
from prime_rl.trainer.model.assembly import Assembly
from prime_rl.trainer.model.loading import load_frozen, load_model
from prime_rl.trainer.state.broadcast import broadcast_adapter, broadcast_files
from prime_rl.trainer.state.checkpoint import load_weights, read_weights
from prime_rl.trainer.state.export import peft_names, use_end_tokens, write_adapter, write_model
from prime_rl.transport.weights import ADAPTER_FILE, name_matcher


def export_checkpoint(
    checkpoint: Path, base: ModelConfig, destination: Path, renderer: RendererConfig | None = None
) -> None:
    """Write the model into the folder `destination`, in `base.dtype`. All but the weights is that of `base`.

    An adapter, from a checkpoint or in PEFT's files, is merged into `base`. It may bring a tokenizer of its own.
    """
    dtype = getattr(torch, base.dtype)
    model = load_model(base)
    weights = _merged(model, checkpoint, dtype) if is_adapter(checkpoint) else _restored(model, checkpoint)
    has_tokenizer = (checkpoint / "tokenizer_config.json").exists()
    tokenizer = load_tokenizer(base.model_copy(update={"name": str(checkpoint)}) if has_tokenizer else base)
    if renderer and renderer.name != "default":  # every export names the end tokens of the model's own template
        use_end_tokens(model, Chat(tokenizer, renderer).stop_token_ids)
    write_model(Assembly(model, weights, dtype), tokenizer, destination, destination)


def export_adapter(source: Path, dtype: str, destination: Path) -> None:
    """Write PEFT's files into the folder `destination`."""
    write_adapter(AdapterInfo.read(source), _read_adapter(source, getattr(torch, dtype)), destination)


def broadcast_checkpoints(saved: RunFolder, steps: Sequence[int], run: Run) -> None:
    """Stand in for the trainer of `run`. The next weights are made ready during an eval, so two are on the disk."""
    first = saved.checkpoint(steps[0])
    publish = _adapter_publisher(run.model, first) if is_adapter(first) else _model_publisher(run.model)
    for index, step in enumerate(steps):
        if index >= 2:
            _discard_once_scored(run, steps[index - 2])
        publish(saved.checkpoint(step), run.folder.broadcast(step))


def _model_publisher(base: ModelConfig) -> Callable[[Path, Path], None]:
    model, dtype = load_model(base), getattr(torch, base.dtype)

    def publish(checkpoint: Path, destination: Path) -> None:
        broadcast_files(Assembly(model, _restored(model, checkpoint), dtype), destination)

    return publish


def _adapter_publisher(base: ModelConfig, first: Path) -> Callable[[Path, Path], None]:
    _require_base(AdapterInfo.read(first), base.name)
    model, dtype = load_frozen(base), getattr(torch, base.dtype)
    checksums = Assembly(model, dict(model.named_parameters()), dtype).checksums()

    def publish(checkpoint: Path, destination: Path) -> None:
        broadcast_adapter(AdapterInfo.read(checkpoint), _read_adapter(checkpoint, dtype), checksums, destination)

    return publish


def _discard_once_scored(run: Run, step: int) -> None:
    report = run.folder.report(step, "eval")
    wait_until(lambda: exists_now(report), run.folder, "checkpoints", f"the eval of step {step}", run.wait_timeout_s)
    remove(run.folder.broadcast(step))


def _restored(model: PreTrainedModel, checkpoint: Path) -> dict[str, Tensor]:
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    load_weights(weights, checkpoint)
    return weights


def _merged(model: PreTrainedModel, source: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    if (source / BASE_FILE).exists() or (source / INFO_FILE).exists():  # PEFT's own files don't identify their base
        _require_base(AdapterInfo.read(source), model.name_or_path)
    adapter = Adapter(read_adapter_config(source), _read_adapter(source, torch.float32))
    _untie_if_changed(model, adapter)
    match = name_matcher(parameters := dict(model.named_parameters()))
    changed = {match(name): name for name in adapter.shapes}
    if odd := sorted(changed.keys() - parameters.keys()):
        raise UserError(
            f"The adapter {source} changes {odd[0]}, which is not in the language model of {model.name_or_path}."
        )
    for name, parameter in parameters.items():  # in place, so that there is one model at a time
        parameter.data = adapter.merge(changed.get(name, name), parameter.data, dtype)
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def _untie_if_changed(model: PreTrainedModel, adapter: Adapter) -> None:
    """PEFT adapts a tied embedding and head apart, so merging into the one tensor would change both."""
    head, tied = model.get_output_embeddings(), model.get_input_embeddings().weight
    names = {name for name, each in model.named_parameters(remove_duplicate=False) if each is tied}
    if head.weight is tied and names & adapter.shapes.keys():
        head.weight = torch.nn.Parameter(tied.detach().clone())
        model.config.tie_word_embeddings, model.all_tied_weights_keys = False, {}


def _read_adapter(source: Path, dtype: torch.dtype) -> dict[str, Tensor]:
    if (source / "adapter_model.bin").exists() and not (source / ADAPTER_FILE).exists():
        raise UserError(f"The adapter {source} is a pickle. Save it again with PEFT, which now writes safetensors.")
    try:
        tensors = (
            peft_names(read_weights(source)) if (source / INFO_FILE).exists() else load_file(source / ADAPTER_FILE)
        )
    except (OSError, SafetensorError) as error:
        raise UserError(f"The adapter {source} is damaged: {error}") from error
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}


def _require_base(info: AdapterInfo, name: str) -> None:
    info.require_base(BaseFiles.of(model_folder(name)), name)
