"""What a server should have sampled, by transformers and a sort."""

import torch
from transformers import AutoModelForCausalLM


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def logits_of(model, prompt, tokens):
    """The logits that each of `tokens` was drawn from."""
    return model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]


def served_logprobs(choice):
    return torch.tensor([step["logprob"] for step in choice["logprobs"]["content"]])


def truncate(logits, top_k, top_p, min_p):
    values, ids = logits.sort(descending=True, stable=True)
    values[:, top_k or values.shape[1] :] = -torch.inf
    values[(values - values[:, :1]).exp() < min_p] = -torch.inf
    if top_p < 1:
        values[values.softmax(-1).cumsum(-1) - values.softmax(-1) >= top_p] = -torch.inf
    return values.gather(1, ids.argsort(-1))


def assert_sampled_from(model, prompt, choice, *, temperature=1, top_k=0, top_p=1, min_p=0, shift=lambda logits: None):
    tokens = choice["token_ids"]
    logits = logits_of(model, prompt, tokens)
    shift(logits)
    logits = truncate(logits / temperature, top_k, top_p, min_p)
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens]
    torch.testing.assert_close(served_logprobs(choice), expected, atol=1e-4, rtol=0)
    masks = [row.isfinite().nonzero()[:, 0].tolist() for row in logits]
    assert choice["sampling_mask"] == (masks if top_k or top_p < 1 or min_p else None)
