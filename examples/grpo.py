"""GRPO with sampling replay, as `rl` does it. It teaches a model to answer in digits."""

from statistics import fmean

from prime_rl import Sampler, Trainer

MODEL, STEPS, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 2e-5
PROMPTS = ["Pick a number.", "Name a year.", "How many stars are there?", "What time is it?"]

trainer = Trainer(MODEL, dtype="float32")
with Sampler(MODEL, dtype="float32") as sampler:
    for step in range(1, STEPS + 1):
        groups = sampler.sample(PROMPTS, n=8, top_p=0.95, max_completion_tokens=12)
        rewards = [[sum(map(str.isdigit, r.text)) / max(1, len(r.text)) for r in group] for group in groups]
        # A group with equal rewards teaches nothing, and is left out.
        varied = [(group, earned) for group, earned in zip(groups, rewards, strict=True) if min(earned) < max(earned)]
        for group, earned in varied:
            trainer.forward_backward(group, [reward - fmean(earned) for reward in earned])
        if varied:
            trainer.optim_step(lr=LR)
            sampler.update_weights(trainer)
        print(f"step {step}: reward {fmean(map(fmean, rewards)):.3f}")
