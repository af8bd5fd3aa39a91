"""A whole RL loop of your own against our server. It teaches a model to answer in digits. See docs/api.md."""

import os

import httpx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prime_rl.masks import SamplingMasks
from prime_rl.trainer.replay import replay_scores

CHAT = [{"role": "user", "content": "Pick a number."}]
SAMPLING = {"n": 8, "temperature": 1.0, "top_p": 0.95, "top_k": 512, "max_tokens": 12}
REPLY = {"logprobs": 0, "extra_args": {"sampling_mask": "packed"}}  # each sampled token's logprob, and its mask


def train(url="http://127.0.0.1:8000", folder="outputs/outside_loop", steps=10, lr=2e-5):
    def post(route, **body):
        token = {"Authorization": f"Bearer {os.environ['PRIME_RL_TOKEN']}"}
        response = httpx.post(url + route, json=body, headers=token, timeout=600)
        assert response.is_success, response.text
        return response.json()

    name = post("/prime/weights", version=0)["model"]  # both sides begin with the server's starting weights
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    optimizer, head = torch.optim.AdamW(model.parameters(), lr=lr), model.get_output_embeddings().weight
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]

    for step in range(1, steps + 1):
        sampling = SAMPLING | REPLY | {"seed": 1000 * step}
        group = post("/inference/v1/generate", token_ids=prompt, sampling_params=sampling)["choices"]
        texts = [tokenizer.decode(choice["token_ids"], skip_special_tokens=True) for choice in group]
        rewards = torch.tensor([sum(map(str.isdigit, text)) / max(1, len(text)) for text in texts])
        total_tokens, error = sum(len(choice["token_ids"]) for choice in group), 0.0

        for choice, advantage in zip(group, rewards - rewards.mean(), strict=True):
            tokens, masks = choice["token_ids"], SamplingMasks.from_base64(choice["sampling_mask"])
            sampler_logprobs = torch.tensor([token["logprob"] for token in choice["logprobs"]["content"]])
            hidden = model.base_model(torch.tensor([prompt + tokens[:-1]])).last_hidden_state[0, len(prompt) - 1 :]
            logprobs, entropy = replay_scores(hidden, head, tokens, masks, SAMPLING["temperature"], entropy_grad=True)
            ratio = (logprobs - sampler_logprobs).exp()
            loss = -(advantage * ratio + 0.001 * entropy).sum() / total_tokens
            loss.backward()
            error = max(error, (ratio - 1).abs().max().item())

        optimizer.step()
        optimizer.zero_grad()
        model.save_pretrained(folder)
        post("/prime/weights", version=step, path=os.path.abspath(folder))
        print(f"step {step}: reward {rewards.mean():.3f}, ratios within {error:.0e} of 1")


if __name__ == "__main__":
    train()
