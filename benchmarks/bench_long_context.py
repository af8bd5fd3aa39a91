"""The trainer on long prompts and conversations, in bfloat16, or in float32 on a CPU that lacks it.

group      a prompt of 6,000 tokens with 12 answers of 700, against one such sequence, at default settings
sft        a conversation of 80 turns, against one sequence with the same tokens and answers
attention  one layer's attention in Qwen3-0.6B's shapes, for a prompt of 8,000 tokens with 16 answers of 512, against
           plain causal attention over as many pairs
window     a model with a sliding window, packed, against one sequence a pass with its own attention

The models have SmolLM2's shapes, random weights and few layers. Each arm is a forward and a backward pass. Memory is
the peak of the tensors that it allocates, beyond weights and gradients.
"""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import benchlib
import numpy as np
import torch
from bench_trainer import computed_tokens, peak_mib
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from prime_rl.configs.renderer import RendererConfig
from prime_rl.configs.sft import LossMaskConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.masks import SamplingMasks
from prime_rl.models.tokenizer import load_tokenizer
from prime_rl.rollouts.batch import Rollout
from prime_rl.trainer.demonstrations import Demonstration, Turns
from prime_rl.trainer.model import attention
from prime_rl.trainer.model.attention import TreeAttention, Visibility
from prime_rl.trainer.packing import pack_sequences
from prime_rl.trainer.trainer import Trainer

SEQ_LEN, VOCAB_SIZE, MASK_SIZE = 16_384, 49_152, 16
SHAPES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def make_trainer(options: Namespace, layers: int, window: int | None = None) -> Trainer:
    settings = {"vocab_size": VOCAB_SIZE, "tie_word_embeddings": True, "sliding_window": window, **SHAPES}
    config = AutoConfig.for_model("mistral", num_hidden_layers=options.layers or layers, **settings)
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        return Trainer(
            folder,
            dtype=benchlib.fastest_dtype(options.device),
            device=options.device,
            seq_len=SEQ_LEN,
            loss={"kept_mass_coef": 0},
        )


def make_group(prompt_length: int, answers: int, answer_length: int) -> list[Rollout]:
    """Random tokens, each with a mask of itself and random others."""
    rng, rollouts = np.random.default_rng(0), []
    prompt = rng.integers(VOCAB_SIZE, size=prompt_length)
    sampled = np.arange(prompt_length + answer_length) >= prompt_length
    logprobs = np.full(answer_length, -np.log(MASK_SIZE), np.float32)
    for advantage in rng.normal(size=answers).tolist():
        rows = np.array([rng.choice(VOCAB_SIZE, MASK_SIZE, replace=False) for _ in range(answer_length)])
        masks = SamplingMasks.from_lists(np.sort(rows).tolist(), VOCAB_SIZE)
        token_ids = np.append(prompt, rows[:, 0]).astype(np.int32)
        rollouts.append(Rollout(token_ids, sampled, logprobs, masks, 1.0, advantage, 0, 0, 0, ""))
    return rollouts


def compare(title: str, arms: dict[str, Callable[[], object]], options: Namespace) -> float:
    """The first arm's time over the second's."""
    timings = benchlib.interleave(arms, options.rounds, options.device)
    benchlib.report(title, timings, options.device)
    first, second = (timing.median for timing in timings.values())
    return first / second


def bench_group(options: Namespace) -> None:
    trainer, group = make_trainer(options, layers=2), make_group(6000, 12, 700)
    batches = {"12 answers": group, "one sequence": group[:1]}
    arms = {name: partial(trainer.forward_backward, each) for name, each in batches.items()}
    ratio = compare("A prompt of 6,000 tokens with answers of 700", arms, options)
    memory = [peak_mib(arm, options.device) for arm in arms.values()]
    for (name, rollouts), mib in zip(batches.items(), memory, strict=True):
        print(f"{name}: {computed_tokens(trainer, rollouts)} tokens computed, {mib:.0f} MiB")
    benchlib.verdict("Time against one sequence", ratio, at_most=4)
    benchlib.verdict("Memory against one sequence", memory[0] / memory[1], at_most=2.5)


def bench_sft(options: Namespace) -> None:
    trainer, tokenizer = make_trainer(options, layers=1), load_tokenizer(ModelConfig(name=benchlib.MODEL))
    messages = [{"role": "user", "content": "word" + " word" * 168}, {"role": "assistant", "content": "a" + " b" * 23}]
    started = time.perf_counter()
    turns = Turns(tokenizer, RendererConfig(), LossMaskConfig()).of(messages * 80)
    print(f"Rendering and tokenising the turns took {time.perf_counter() - started:.2f} s")
    length = len(turns[-1].token_ids)
    whole = Demonstration(turns[-1].token_ids, length - sum(len(turn.answer) for turn in turns))
    batches = {"80 turns": turns, "one sequence": [whole]}
    arms = {name: partial(trainer.forward_backward, each, loss="cross_entropy") for name, each in batches.items()}
    ratio = compare(f"Fine-tuning on a conversation of {length} tokens", arms, options)
    computed = computed_tokens(trainer, turns)
    print(f"{computed} tokens computed, of {sum(len(turn.token_ids) for turn in turns)} in its turns")
    benchlib.verdict("Tokens computed against the conversation", computed / length, at_most=2)
    benchlib.verdict("Time against one sequence", ratio, at_most=2)


def bench_attention(options: Namespace) -> None:
    (micro_batch,) = pack_sequences([each.token_ids for each in make_group(8000, 16, 512)], 10**6)
    needed, attend = int((micro_batch.positions + 1).sum()), partial(TreeAttention(micro_batch), scale=128**-0.5)
    causal = partial(functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    dtype = getattr(torch, benchlib.fastest_dtype(options.device))

    def states(nodes: int) -> list[torch.Tensor]:
        made = (torch.randn(1, nodes, heads, 128, dtype=dtype, device=options.device) for heads in (16, 8, 8))
        return [each.transpose(1, 2).requires_grad_() for each in made]

    def run(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor]) -> None:
        output = function(*inputs)
        torch.autograd.grad(output, inputs, output.detach())

    packed, plain = states(len(micro_batch.token_ids)), states(round((2 * needed) ** 0.5))
    arms = {"the pack": partial(run, attend, packed), "causal, as many pairs": partial(run, causal, plain)}
    ratio = compare("Attention for a prompt of 8,000 tokens with 16 answers of 512", arms, options)

    kept: dict[int, torch.UntypedStorage] = {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: kept.setdefault(each.untyped_storage().data_ptr(), each.untyped_storage()), lambda _: None
    ):
        least = sum(each.nbytes for each in (*packed, attend(*packed)))
    saved = sum(storage.nbytes() for storage in kept.values())
    print(f"Saved for the backward pass in 28 layers, in {dtype}: {28 * saved / 2**30:.2f} GiB")
    mask = attention.block_mask(Visibility.of(micro_batch), torch.device(options.device))
    in_blocks = int((mask.kv_num_blocks + mask.full_kv_num_blocks).sum()) * attention.BLOCK_NODES**2
    in_tiles = sum(tile.pairs for tile in attention.cut_into_tiles(Visibility.of(micro_batch)))
    benchlib.verdict("Pairs in the CPU's tiles against those needed", in_tiles / needed, at_most=1.2)
    benchlib.verdict("Pairs in the GPU's blocks against those needed", in_blocks / needed, at_most=1.2)
    benchlib.verdict("Time against causal attention", ratio, at_most=1.2)
    benchlib.verdict("Saved against queries, keys, values and output", saved / least, at_most=1.2)


def bench_window(options: Namespace) -> None:
    group = make_group(2000, 8, 256)
    alone, packed = (make_trainer(options, layers=2, window=512) for _ in range(2))
    alone.policy.micro_batch_tokens = 0
    alone.policy.model.set_attn_implementation("sdpa")
    trainers = {"one sequence a pass": alone, "packed": packed}
    arms = {name: partial(trainer.forward_backward, group) for name, trainer in trainers.items()}
    ratio = compare("A window of 512 tokens, and a prompt of 2,000 with 8 answers of 256", arms, options)
    for name, trainer in trainers.items():
        print(f"{name}: {computed_tokens(trainer, group)} tokens computed")
    benchlib.verdict("Speed of packing", ratio, at_least=1)


def main() -> None:
    benches = {"group": bench_group, "sft": bench_sft, "attention": bench_attention, "window": bench_window}
    parser = benchlib.parser(__doc__, rounds=3)
    parser.add_argument("bench", choices=benches)
    parser.add_argument("--layers", type=int, help="of the model; SmolLM2 has 30, and the default is 1 or 2")
    options = parser.parse_args()
    disable_progress_bar()
    torch.manual_seed(0)
    benches[options.bench](options)


if __name__ == "__main__":
    main()
