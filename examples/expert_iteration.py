"""Expert iteration: sample a group, and fine-tune on its best completion. It teaches a model to answer in digits."""

from statistics import fmean

from prime_rl import Sampler, Trainer

MODEL, STEPS, LR = "HuggingFaceTB/SmolLM2-135M-Instruct", 10, 2e-5
PROMPTS = ["Pick a number.", "Name a year.", "How many stars are there?", "What time is it?"]


def reward(rollout):
    return sum(map(str.isdigit, rollout.text)) / max(1, len(rollout.text))


trainer = Trainer(MODEL, dtype="float32")
with Sampler(MODEL, dtype="float32") as sampler:
    for step in range(1, STEPS + 1):
        groups = sampler.sample(PROMPTS, n=8, top_p=0.95, max_completion_tokens=12)
        trainer.forward_backward([max(group, key=reward) for group in groups], loss="cross_entropy")
        trainer.optim_step(lr=LR)
        sampler.update_weights(trainer)
        print(f"step {step}: reward {fmean(reward(rollout) for group in groups for rollout in group):.3f}")
