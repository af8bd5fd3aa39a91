"""DPO on pairs of conversations. It teaches a model to prefer a bare answer to a wordy one."""

import torch

from prime_rl import Trainer

MODEL, STEPS, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 2e-5
BETA = 0.1


def chat(a, b, answer):
    return [{"role": "user", "content": f"What is {a} + {b}?"}, {"role": "assistant", "content": answer}]


SUMS = [(a, b) for a in range(2, 6) for b in range(2, 6)]
chosen = [chat(a, b, f"{a + b}") for a, b in SUMS]
rejected = [chat(a, b, f"The sum of {a} and {b} is {a + b}.") for a, b in SUMS]
trainer = Trainer(MODEL, dtype="float32")


def log_odds():
    """For each pair, the chosen answer's logprob less the rejected one's."""
    totals = torch.stack([logprobs.sum() for logprobs in trainer.forward(chosen + rejected)])
    return totals[: len(chosen)] - totals[len(chosen) :]


reference = log_odds()
for step in range(1, STEPS + 1):
    margins = BETA * (log_odds() - reference)
    weights = BETA * torch.sigmoid(-margins)  # the loss's gradient by a rejected answer's logprob
    trainer.forward_backward(chosen + rejected, torch.cat([weights, -weights]).tolist(), loss="reinforce")
    trainer.optim_step(lr=LR)
    print(f"step {step}: loss {-torch.nn.functional.logsigmoid(margins).mean():.3f}")
