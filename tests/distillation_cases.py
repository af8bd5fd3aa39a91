"""Teachers, batches with their scores, and the KL terms and centering in plain float64 over all the logits."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GraniteConfig, Lfm2Config, MistralConfig, PhiConfig

from prime_rl.configs.algorithm import AlgoConfig
from prime_rl.configs.shared import ModelConfig
from prime_rl.models.tokenizer import load_tokenizer
from tests.trainer_cases import make_episodes, plain_episode_loss, plain_model

SHAPE = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
TEACHERS = {
    "biased": PhiConfig(vocab_size=128, **SHAPE, **HEADS),
    "scaled and padded": GraniteConfig(vocab_size=160, logits_scaling=2.0, **SHAPE, **HEADS),
    "windowed": MistralConfig(vocab_size=128, sliding_window=4, **SHAPE, **HEADS),
    "unpackable": Lfm2Config(vocab_size=128, layer_types=["conv", "full_attention"], **SHAPE, **HEADS),
}
END, OTHER_END = 2, 6  # special tokens of the tiny model
SERVER = "http://127.0.0.1:1"  # never called: the scores are in the batch
SELF_TAUGHT = {"a": AlgoConfig(type="opsd"), "b": AlgoConfig()}


def save_teacher(config, student, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    if model.lm_head.bias is not None:
        model.lm_head.bias.data.normal_()
    shutil.copytree(student, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(folder)
    return folder


def save_with_other_end(model, folder):
    """A copy that writes `OTHER_END` wherever the model writes `END`."""
    copy, tokenizer = AutoModelForCausalLM.from_pretrained(model), load_tokenizer(ModelConfig(name=str(model)))
    rows = copy.lm_head.weight.detach().clone()
    rows[[END, OTHER_END]] = rows[[OTHER_END, END]]
    copy.lm_head.weight, copy.config.tie_word_embeddings = torch.nn.Parameter(rows), False
    copy.config.eos_token_id = copy.generation_config.eos_token_id = tokenizer.eos_token_id = OTHER_END
    copy.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def opd(teacher, top_k=0, base_url=None, **keys):
    return AlgoConfig(type="opd", teacher={"name": str(teacher), "top_k": top_k, "base_url": base_url}, **keys)


def use_frozen(trainer, start, algos, ends=()):
    """Give a trainer other teachers, and the model `start` as its reference. Each is loaded only once."""
    frozen = trainer.frozen
    frozen.start, frozen.algos = trainer.source.model_copy(update={"name": str(start)}), algos
    local = {source: algo.teacher for source, algo in algos.items() if algo.teacher and not algo.teacher.served}
    frozen.teachers = {source: frozen.load(teacher.name) for source, teacher in local.items()}
    frozen.end_tokens = dict.fromkeys(local, ends)
    return trainer


def all_logits(model, rollout):
    """At temperature 1, a row for each sampled token."""
    logits = model(torch.tensor(rollout.token_ids)[None].long(), use_cache=False).logits
    return logits[0, :-1][rollout.sampled[1:]].double()


@torch.no_grad()
def scored_batch(model, teacher, replay=True, ends=()):
    """Episodes of the sources "a" and "b". A mask has a coarse sampler's logprobs, and "a" has a served teacher's."""
    batch, rollouts = make_episodes(model, replay=replay, temperature=0.8 if replay else 1.0), []
    torch.manual_seed(0)
    for rollout, source in zip(batch.rollouts, "ababaabab", strict=True):
        tokens, served = rollout.token_ids[rollout.sampled].tolist(), all_logits(teacher, rollout).log_softmax(1)
        fields = {"teacher_token_logprobs": served[range(len(tokens)), tokens]}
        if replay:
            masks, logits = rollout.masks.to_lists(), all_logits(model, rollout) / rollout.temperature
            sampler = [
                (row[mask] + 0.5 * torch.randn(len(mask))).log_softmax(0)
                for row, mask in zip(logits, masks, strict=True)
            ]
            logprobs = [row[mask.index(token)] for row, mask, token in zip(sampler, masks, tokens, strict=True)]
            rollout, top = replace(rollout, logprobs=np.float32(logprobs)), served.topk(5)
            fields = {"teacher_top_ids": top.indices.int(), "teacher_top_logprobs": top.values}
            fields["teacher_logprobs"] = torch.cat([row[mask] for row, mask in zip(served, masks, strict=True)])
        if ends:
            fields["teacher_end_ids"], fields["teacher_end_logprobs"] = (
                torch.tensor([ends] * len(tokens)).int(),
                served[:, ends],
            )
        fields = {name: (rows.float() if rows.is_floating_point() else rows).numpy() for name, rows in fields.items()}
        fields = (fields if source == "a" else {}) | (
            {"mask_logprobs": torch.cat(sampler).half().numpy()} if replay else {}
        )
        rollouts.append(replace(rollout, source=source, fields=fields))
    return replace(batch, rollouts=rollouts)


@torch.no_grad()
def with_draws(batch, model, teacher):
    """Three tail draws for each token, from a sampler with other weights. Each rollout's first token has none."""
    rollouts = []
    torch.manual_seed(0)
    for rollout in batch.rollouts:
        logits = all_logits(model, rollout) / rollout.temperature
        served = all_logits(teacher, rollout).log_softmax(1)
        logits += 0.3 * torch.randn_like(logits)
        logits.scatter_add_(1, served.argmax(1, keepdim=True), torch.full_like(logits, 4))  # some are the teacher's top
        for row, mask in zip(logits, rollout.masks.to_lists(), strict=True):
            row[mask] = -torch.inf
        ids = logits.softmax(1).multinomial(3, replacement=True)
        logprobs = logits.log_softmax(1).gather(1, ids)
        ids[0], logprobs[0] = int(rollout.masks.row(0)[0]), -torch.inf
        fields = {"tail_ids": ids.int(), "tail_logprobs": logprobs.float()}
        if "teacher_logprobs" in rollout.fields:
            tokens = torch.tensor(rollout.token_ids[rollout.sampled]).long()[:, None]
            fields["teacher_token_logprobs"] = served.gather(1, tokens)[:, 0].float()
            fields["teacher_tail_logprobs"] = served.gather(1, ids).float()
        rollouts.append(replace(rollout, fields=rollout.fields | {name: rows.numpy() for name, rows in fields.items()}))
    return replace(batch, rollouts=rollouts)


def with_hints(batch):
    """The rollouts of "a" get hints of several lengths, and every third gets none."""
    rollouts = []
    for at, each in enumerate(batch.rollouts):
        hint = np.int32([*range(30, 30 + at), each.token_ids[0]] if at % 3 else [])
        rollouts.append(replace(each, fields=each.fields | {"hint_ids": hint}) if each.source == "a" else each)
    return replace(batch, rollouts=rollouts)


def plain_draws(rollout, n, beside):
    """The draws of token `n` that are not among the ids `beside`, and what to add to their logits."""
    ids, logprobs = (rollout.fields[name][n] for name in ("tail_ids", "tail_logprobs"))
    counted = ~np.isin(ids, beside)
    return ids[counted].tolist(), -torch.tensor(np.log(len(ids)) + logprobs[counted].astype(float))


def plain_kl_with_draws(own, other, mask, rollout, n, top_k, ends):
    top = set(other[: len(own)].topk(top_k).indices.tolist())
    ids = sorted({*mask, *top, *(ends if top & set(ends) else ())})
    if ends:
        other = other.index_put((torch.tensor(ends),), other[ends].logsumexp(0) + own[ends].log_softmax(0).detach())
    draws, shifts = plain_draws(rollout, n, ids)
    log_p, log_t = (torch.cat([logits[ids], logits[draws] + shifts]).log_softmax(0) for logits in (own, other))
    return (log_p.exp() * (log_p - log_t)).sum()


def plain_kept_mass(own, mask, rollout, n):
    if "tail_ids" not in rollout.fields:
        return own[mask].logsumexp(0) - own.logsumexp(0)
    draws, shifts = plain_draws(rollout, n, mask)
    return own[mask].logsumexp(0) - torch.cat([own[mask], own[draws] + shifts]).logsumexp(0)


def plain_kl(own, other, mask, token, sampler, over, top_k=0, direction="reverse", ends=()):
    """Of one token, from two rows of logits. `other` may have a longer head. `ends` become one id."""
    if over == "vocabulary" or mask is None:
        mask = range(len(own))
    top = set(other[: len(own)].topk(top_k).indices.tolist())
    ids = sorted({*mask, *top, *(ends if top & set(ends) else ())})
    ratio = (own[token] - own[ids].logsumexp(0) - sampler).exp()
    held, ids = [id for id in ids if id in ends], [id for id in ids if id not in ends]
    log_p, log_t = own[ids], other[ids]
    if held:
        log_p, log_t = (
            torch.cat([log_p, own[held].logsumexp(0)[None]]),
            torch.cat([log_t, other[ends].logsumexp(0)[None]]),
        )
    log_p, log_t = log_p.log_softmax(0), log_t.log_softmax(0)
    if over == "token":
        place = -1 if token in ends else ids.index(token)
        log_p, log_t = log_p[place], log_t[place]
        return ratio * (8 / ratio.detach()).clamp(max=1) * (log_p - log_t).detach()
    if direction == "forward":
        return (log_t.exp() * (log_t - log_p)).sum()
    return (log_p.exp() * (log_p - log_t)).sum()


def plain_weights(log_p, log_q, advantage, loss, sizes=None):
    """The `w` of each id, by hand."""
    ratio = (log_p - log_q).exp().detach()
    match loss.type:
        case "reinforce":
            return torch.ones_like(ratio)
        case "ipo":
            near = (log_p.exp() - log_q.exp()).abs() <= loss.max_prob_gap
            return loss.adv_tau * ratio.clamp(max=loss.max_ratio) * near
        case "ppo":
            return ratio * (ratio <= loss.ratio_high if advantage > 0 else ratio >= loss.ratio_low)
        case "gspo":
            counted = len(ratio) if loss.count_single_ids else max(1, int((sizes > 1).sum()))
            ratio = (ratio.log().sum() / counted).exp()
            return (
                len(sizes) / counted * ratio * (ratio <= loss.ratio_high if advantage > 0 else ratio >= loss.ratio_low)
            )
        case "cispo":
            return ratio.clamp(loss.ratio_low, loss.ratio_high)
        case "icepop":
            return ratio * (loss.ratio_low <= ratio) * (ratio <= loss.ratio_high)


@functools.cache
def frozen_model(folder):
    return plain_model(folder).double().requires_grad_(False)


def plain_objective(model, batch, loss, algos, start=None, ends=()):
    """The batch's loss, and the metrics of its KL terms. `start` is the reference model's folder."""
    episodes, metrics = {}, {}
    names = {algo.teacher.name for algo in algos.values() if algo.teacher} | ({start} if start else set())
    frozen = {name: frozen_model(name) for name in names}
    for at, rollout in enumerate(batch.rollouts):
        masks = [None] * len(rollout.logprobs) if rollout.masks is None else rollout.masks.to_lists()
        default, algo, terms = "token" if rollout.masks is None else "mask", algos.get(rollout.source), {}
        if algo and algo.teacher:
            settings = algo.kl_over or default, algo.teacher.top_k, algo.kl, ends
            terms["teacher_kl"] = algo.kl_weight, all_logits(frozen[algo.teacher.name], rollout), settings
        if loss.reference_kl:
            settings = loss.reference_kl_over or default, loss.reference_top_k, "reverse"
            terms["reference_kl"] = loss.reference_kl, all_logits(frozen[start], rollout), settings
        logits, tokens = all_logits(model, rollout) / rollout.temperature, rollout.token_ids[rollout.sampled].tolist()
        if "mask_logprobs" in rollout.fields:
            samplers = torch.tensor(rollout.fields["mask_logprobs"]).double().split(rollout.masks.counts.tolist())
        for n, (own, mask, token, sampler) in enumerate(zip(logits, masks, tokens, rollout.logprobs, strict=True)):
            ids, added = mask or list(range(len(own))), 0 * own[0]
            log_p = own[ids].log_softmax(0)
            for name, (weight, other, settings) in terms.items():
                both = own, other[n] / rollout.temperature, mask, token, float(sampler)
                value = plain_kl(*both, *settings)
                if "tail_ids" in rollout.fields and settings[0] == "mask" and settings[2] == "reverse":
                    value = plain_kl_with_draws(
                        *both[:3], rollout, n, settings[1], ends if name == "teacher_kl" else ()
                    )
                added = added + weight * value
                metrics.setdefault(f"{name}/all/mean", []).append(value.item())
                if name == "reference_kl" or not algo.teacher.served:
                    dense = plain_kl(*both, "vocabulary", 0, *settings[2:])
                    metrics.setdefault(f"{name}/full_vocab/mean", []).append(dense.item())
            if "mask_logprobs" in rollout.fields:
                log_q = samplers[n].log_softmax(0)
                metrics.setdefault("mismatch_kl/mask/mean", []).append((log_q.exp() * (log_q - log_p)).sum().item())
            if loss.score_centering:
                weights = plain_weights(log_p, log_q, rollout.advantage, loss)
                added = added + rollout.advantage * (log_q.exp() * weights * log_p).sum()
            numbers = log_p[ids.index(token)], own.new_tensor(sampler), -(log_p.exp() * log_p).sum(), added
            numbers += (plain_kept_mass(own, ids, rollout, n),)
            key = (at if rollout.episode is None else str(rollout.episode), rollout.advantage)
            episodes.setdefault(key, []).append(torch.stack([*numbers, own.new_tensor(len(ids))]))

    losses, lengths = [], torch.tensor([len(rows) for rows in episodes.values()])
    for (_, advantage), rows in episodes.items():
        logprobs, sampler, entropy, added, kept_mass, sizes = torch.stack(rows).T
        if loss.kept_mass_coef:
            weights = plain_weights(logprobs.detach(), sampler, advantage, loss, sizes)
            weights = (
                weights * kept_mass.detach().exp() ** (loss.kept_mass_power or 0) / sizes ** bool(loss.kept_mass_per_id)
            )
            added = added - loss.kept_mass_coef * weights * max(advantage, 0) * kept_mass
        kept = (
            (loss.sequence_ratio_low or 0) <= (logprobs - sampler).sum().exp() <= (loss.sequence_ratio_high or np.inf)
        )
        losses.append(plain_episode_loss(logprobs, sampler, entropy, advantage, sizes, loss) + added.sum() * kept)
    total = (torch.stack(losses) / lengths).mean() if loss.averages_sequences else sum(losses) / lengths.sum()
    return total, {"loss/mean": total.item()} | {name: np.mean(values) for name, values in metrics.items()}
