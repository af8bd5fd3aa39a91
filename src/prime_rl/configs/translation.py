"""The keys of Prime Intellect's prime-rl that our own settings lack: each is translated, has no effect, or is refused.

The table in docs/migrating.md lists the same keys, and a test holds the two together.
"""

import copy
import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from prime_rl.configs.commands import EvalsConfig, SFTConfig
from prime_rl.configs.layers import Layer, located
from prime_rl.configs.tree import Key, dotted, expand, find, is_table, leaves, type_at, value_at
from prime_rl.errors import UserError

Table = dict[str, Any]
GPUS_PER_NODE = 8
UNBOUNDED = "None"


@dataclass(frozen=True)
class Rule:
    """`keys` has `{a,b}` for alternatives, and `N` for any item of a list.

    In a rule for both commands, `sft` has the keys without their `trainer.` or `orchestrator.`.
    """

    keys: str
    _: KW_ONLY
    command: Literal["rl", "sft", "both"] = "rl"
    when: Callable[[Any], bool] = lambda value: True

    def name_in(self, model: type[BaseModel], key: str) -> str:
        return key.removeprefix("trainer.").removeprefix("orchestrator.") if issubclass(model, SFTConfig) else key

    def keys_in(self, model: type[BaseModel]) -> list[str]:
        applies = self.command in ("both", "sft" if issubclass(model, SFTConfig) else "rl")
        return list(dict.fromkeys(self.name_in(model, key) for key in expand(self.keys) if applies))

    def found(self, model: type[BaseModel], data: Table) -> list[tuple[Key, Any]]:
        return [found for key in self.keys_in(model) for found in find(data, key) if self.when(found[1])]


@dataclass(frozen=True)
class Works(Rule):
    to: str | None = None  # our key, with `*` for the last part of theirs; or else it stays where it is
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Switches(Works):
    """Their table is our boolean. The keys in it have rules of their own."""

    convert: Callable[[Any], Any] = lambda table: isinstance(table, dict) or (False if table is None else table)


@dataclass(frozen=True)
class NodeCount(Rule):
    """`_place_on_nodes` reads these together."""


@dataclass(frozen=True)
class NoEffect(Rule):
    pass


@dataclass(frozen=True)
class Refused(Rule):
    feature: str
    nearest: str


@dataclass(frozen=True)
class Default(Rule):
    """Of one key. `when` is asked about the table that would hold it."""

    theirs: Any  # None: no value of ours means the same
    within: str | None = None  # a table that must be there, and whose sources may each set the key instead


def _is_off(value: Any) -> bool:
    return value is None or value is False


def _is(*values: Any) -> Callable[[Any], bool]:
    return lambda value: value in values


def _type_is(*kinds: str) -> Callable[[Any], bool]:
    return lambda table: table is not None and table.get("type") in kinds


def _is_their_data(data: Any) -> bool:
    return data is not None and ("name" in data or "type" in data)


def _is_ipo_without_cap(loss: Any) -> bool:
    return loss is None or (loss.get("type", "ipo") == "ipo" and "max_importance_ratio" not in loss)


TRAIN, EVAL = "orchestrator.train", "orchestrator.eval"
ALGO = "orchestrator.{algo,train.source.N.algo}"
VLLM_KEYS = "gpu_memory_utilization,enable_prefix_caching,enable_expert_parallel,enable_eplb"
ZERO_ADVANTAGE = [{"type": "zero_advantage", "enforce": True}]

RULES: tuple[Rule, ...] = (
    Works("{trainer,orchestrator,inference}.model.name", "model.name"),
    Works("inference.model.name", "model.name", command="sft"),
    Works("orchestrator.seq_len", "seq_len"),
    Works("trainer.model.seq_len", "trainer.micro_batch_tokens"),
    Works("model.seq_len", "seq_len", command="sft"),
    Switches(
        "trainer.model.{optim_cpu_offload,fsdp_cpu_offload,full_offload}",
        "trainer.offload_optimizer",
        command="both",
        when=bool,
    ),
    NoEffect("trainer.model.{optim_cpu_offload,fsdp_cpu_offload,full_offload}", when=_is(False, None), command="both"),
    Switches("trainer.model.ac", "trainer.activation_checkpointing", command="both"),
    Works("trainer.ckpt", "ckpt", when=_is_off),
    Works("trainer.ckpt.{interval,keep_last,keep_interval}", "ckpt.*"),
    Works("trainer.ckpt.skip_{optimizer,scheduler,dataloader}", "ckpt.*"),
    Works("ckpt.weights.interval", "ckpt.interval", command="both"),
    Works("ckpt.resume_step", "resume", lambda step: step and ({} if step == -1 else {"step": step}), command="both"),
    Works("orchestrator.train.env", "orchestrator.train.source"),
    Works("orchestrator.eval.env", "orchestrator.eval.source", command="both"),
    Works("orchestrator.eval.num_tasks", "orchestrator.eval.num_examples", command="both"),
    Works("orchestrator.train.group_size", "orchestrator.group_size"),
    Works("orchestrator.constant_trainer_batch_size", "orchestrator.refill"),
    Works("orchestrator.pre_batch_filters", "orchestrator.refill", bool, when=_is(ZERO_ADVANTAGE)),
    Works("orchestrator.max_inflight_{episodes,rollouts}", "orchestrator.concurrency.max_inflight"),
    Works("orchestrator.model.client.base_url", "orchestrator.client.base_url"),
    Works(f"{ALGO}.teacher.base_url", None, min, when=lambda urls: isinstance(urls, list) and len(urls) == 1),
    Works("inference", "deployment.num_servers", lambda _: 0, when=_is_off),
    Works(f"inference.{{{VLLM_KEYS}}}", "inference.vllm.*", command="both"),
    Works("inference.model.{max_model_len,tool_call_parser,reasoning_parser}", "inference.vllm.*", command="both"),
    Works("inference.parallel.tp", "inference.vllm.tensor_parallel_size", command="both"),
    Works("inference.parallel.dp", "inference.vllm.data_parallel_size", command="both"),
    Works("inference.enable_return_routed_experts", "inference.routed_experts"),
    Works("wandb", "monitors.wandb", command="both"),
    Works("monitors.wandb", None, lambda _: {"mode": "disabled"}, when=_is_off, command="both"),
    Works("monitors.wandb.offline", "monitors.wandb.mode", lambda on: "offline" if on else "auto", command="both"),
    Works("deployment.num_gpus", "deployment.num_train_gpus", command="sft"),
    Works("deployment.num_nodes", "deployment.num_train_nodes", command="sft"),
    NodeCount("deployment.{type,num_train_nodes,num_infer_nodes,num_infer_replicas,gpus_per_node}", command="both"),
    #
    NoEffect("trainer.model.{impl,attn,fused_lm_head_token_chunk_size,cp_style,reshard_after_forward}", command="both"),
    NoEffect("trainer.model.{optimization_dtype,reduce_dtype}", command="both"),
    NoEffect("trainer.model.ac_offloading.{pin_memory,max_inflight_activations}", command="both"),
    NoEffect("trainer.model.{ac.mode,ac.freq,ac.targets,compile.fullgraph,compile.mode}", command="both"),
    NoEffect("trainer.model.{cp,ep}", when=_is(1, "auto"), command="both"),
    NoEffect("loss_impl", command="sft"),
    NoEffect("{data,val.data}.pack_function", when=lambda kind: kind != "stack", command="sft"),
    NoEffect("trainer.dist_timeout_seconds", command="both"),
    NoEffect("trainer.ckpt.{skip_gather_master_weights,weights.save_adapter_separately}", command="both"),
    NoEffect("orchestrator.{concurrency.initial_inflight,concurrency.min_inflight,oversampling_factor}"),
    NoEffect("{orchestrator.model.lora.name,inference.enable_lora,inference.use_deep_gemm}"),
    NoEffect("{orchestrator,trainer}.rollout_transport"),
    NoEffect("{monitors.prime,monitors.wandb.tags,orchestrator.prime_monitor,log.json_logging}", command="both"),
    #
    Refused(
        "trainer.model.cp",
        "context parallelism",
        "Each GPU takes whole sequences here: leave the key out, and set `activation_checkpointing` to save memory",
        command="both",
    ),
    Refused(
        "trainer.model.ep",
        "expert parallelism",
        "FSDP shards the experts like any other weights here: leave the key out",
        command="both",
    ),
    Refused("{model,trainer.model}.vlm", "vision-language models", "Only text models train here", command="both"),
    Refused(
        "inference.deployment",
        "a layout of the servers, such as disaggregated serving",
        "Each server both prefills and decodes here; `deployment.num_infer_nodes` says how many nodes serve",
        command="both",
    ),
    Refused(
        "weight_broadcast.quantize_in_weight_transfer",
        "sending quantised weights",
        "Weights travel in `model.dtype` here; `inference.weight_bits` rounds them in the server",
    ),
    Refused(
        "{tokenizer,trainer.tokenizer,orchestrator.tokenizer}",
        "a tokenizer apart from the model's",
        "Put its files in the model's folder",
        command="both",
    ),
    Refused(
        "resume.dir",
        "resuming from another run's checkpoint",
        "`export-model` writes that checkpoint as a model, which `model.name` takes",
        command="both",
    ),
    Refused(
        "{ckpt,trainer.ckpt}.skip_progress",
        "counting the steps anew after a resume",
        "Raise `max_steps` and set `ckpt.skip_scheduler`, or start a new run from the model that `export-model` writes",
        command="both",
    ),
    Refused(
        "{data,val.data}.pack_function",
        "packing by `stack`",
        "Conversations fill the rows in order here, as with `cat`: leave the key out",
        when=_is("stack"),
        command="sft",
    ),
    Refused("orchestrator.token_batch_size", "batches of a number of tokens", "Use `orchestrator.batch_size`"),
    Refused(
        "orchestrator.{filters,pre_batch_filters,post_batch_filters}",
        "filters of rollouts",
        "Use `orchestrator.refill`, or a source's `curriculum.gates`",
    ),
    Refused("orchestrator.buffer", "a buffer of tasks", "Use a source's `curriculum.sampler`"),
    Refused("orchestrator.advantage", "a separate table of advantages", "Use `orchestrator.algo`"),
    Refused(
        "{orchestrator.teacher,orchestrator.teacher_model,teacher_inference,deployment.num_teacher_gpus}",
        "a teacher outside the algorithm's table",
        'Use `orchestrator.algo.teacher` with `type = "opd"`, and start any server for it with `inference`',
    ),
    *(
        Refused(f"{ALGO}.type", f"the algorithm `{name}`", f"The nearest is {nearest}", when=_is(name))
        for name, nearest in {
            "rae": "`custom`, with an advantage function of your own",
            "hierarchical_grpo": "`grpo`, or `custom` with an advantage function of your own",
            "echo": "`grpo`, which trains on the sampled tokens alone",
            "sft": "`opd`, or the `sft` command on a teacher's saved answers",
        }.items()
    ),
)

# Those that differ from ours and change the result.
DEFAULTS = (
    Default("max_steps", None, command="both"),
    Default(f"{EVAL}.sampling.max_completion_tokens", UNBOUNDED, EVAL),
    Default(f"{EVAL}.num_examples", -1, EVAL, command="both"),
    Default(f"{EVAL}.interval", 100, EVAL, command="both"),
    Default("orchestrator.group_size", 1, TRAIN),
    Default("orchestrator.renderer.name", "auto", command="both"),
    Default("trainer.loss.max_ratio", 10_000, when=_is_ipo_without_cap),
    Default("trainer.loss.kept_mass_coef", 0, when=lambda loss: not _type_is("custom")(loss)),
    Default("trainer.scheduler.warmup_steps", 10, when=_type_is("linear", "cosine"), command="both"),
    Default("trainer.scheduler.decay_steps", 10, when=_type_is("linear"), command="both"),
    Default("data.batch_size", 128, when=_is_their_data, command="sft"),
    Default("data.seq_len", 128, when=_is_their_data, command="sft"),
    Default("monitors.wandb.mode", "disabled", when=_is(None), command="both"),
)
# Their files have these, and ours need not.
MARKS = (
    Rule("{inference,trainer}", when=_is({}), command="both"),
    Rule(f"{TRAIN}.source.N.env.agent.runtime.type"),
    Rule("data.{name,type}", command="sft"),
)
MISSING_FEATURES = {key: rule.feature for rule in RULES if isinstance(rule, Refused) for key in expand(rule.keys)}


@dataclass(frozen=True)
class Translation:
    data: Table  # in our keys
    no_effect: list[str] = field(default_factory=list)
    left_out: Table = field(default_factory=dict)  # their default for each such key

    def notices(self, config: BaseModel) -> list[str]:
        """`config` is `data`, validated."""
        notices = []
        if self.no_effect:
            notices.append(f"These keys of prime-rl have no effect here: {', '.join(self.no_effect)}.")
        if self.left_out:
            lines = ["These keys are left out, and prime-rl has another default for them:"]
            for key, theirs in self.left_out.items():
                ours: Any = reduce(getattr, key.split("."), config)
                there = "unbounded" if theirs in (None, UNBOUNDED) else theirs
                lines.append(f"  {key} is {'unset' if ours is None else ours} here, and {there} there")
            notices.append("\n".join([*lines, 'Set them, or choose with `defaults = "prime-rl"` or `"own"`.']))
        return notices


def in_our_keys(model: type[BaseModel], layer: Layer) -> Layer:
    """Each layer is renamed alone, so that a later one wins whichever name it uses."""
    data = copy.deepcopy(layer.data)
    for key, value in leaves(data):
        if value == "None" and (kind := type_at(model, key)) not in (str, Path, Any):
            value_at(data, key[:-1])[key[-1]] = False if kind is bool else None
    for rule in RULES:
        if not isinstance(rule, Works):
            continue
        for key, value in rule.found(model, data):
            if not (isinstance(rule, Switches) and isinstance(value, dict) and value):
                _remove(model, data, key)
            to = rule.name_in(model, rule.to).replace("*", str(key[-1])).split(".") if rule.to else key
            if clash := _put(data, to, _switched(rule.convert(value), type_at(model, to), layer)):
                problem = f"here this is `{dotted(clash)}`, which already has another value. A run has only one"
                raise UserError(located([layer], key, problem))
    return replace(layer, data=data)


def translate(model: type[BaseModel], data: Table, layers: Sequence[Layer]) -> Translation:
    """`data` is the merger of `layers`, each `in_our_keys`. Only the last word on a key can be refused."""
    data, no_effect, problems = copy.deepcopy(data), [], []
    for rule in RULES:
        for key, value in rule.found(model, data) if isinstance(rule, NoEffect | Refused) else ():
            _remove(model, data, key)
            if isinstance(rule, Refused) and not _is_off(value):
                problem = f"this is a prime-rl key for {rule.feature}, which this project does not have. {rule.nearest}"
                problems.append(located(layers, key, problem))
            else:
                no_effect.append(dotted(key))
    for key, table in _their_tables(model, data):  # any key that is still in one is a typo
        for name in table if isinstance(table, dict) else ():
            nearest = difflib.get_close_matches(name, their_keys_in(model, key), n=1, cutoff=0)[0]
            problems.append(located(layers, [*key, name], f"unknown key. The nearest valid one is `{nearest}`"))
        if type_at(model, key) is None and (table is None or isinstance(table, dict | bool)):
            _remove(model, data, key)
            no_effect.append(dotted(key))
    if problems:
        raise UserError("\n".join(problems))
    no_effect += _place_on_nodes(model, data, layers)
    if value_at(data, ["trainer", "model", "compile"]) == {} and data["trainer"].get("enable_router_replay") is True:
        _remove(model, data, ["trainer", "model", "compile"])
        no_effect.append("trainer.model.compile (routing replay runs uncompiled)")
    left_out = _left_out(model, data, layers)
    if data.get("defaults") == "prime-rl":
        for name, theirs in left_out.items():
            if theirs is None:
                raise UserError(f"{name} is unbounded in prime-rl, and needs a value here.")
            _put(data, name.split("."), theirs)
    _bound_replies(model, data)
    return Translation(data, no_effect, {} if data.get("defaults") else left_out)


def their_keys_in(model: type[BaseModel], table: Key) -> list[str]:
    """The names that the rules add to a table."""
    keys = (key.split(".") for rule in RULES for key in rule.keys_in(model))
    return sorted({key[len(table)] for key in keys if key[: len(table)] == list(table) and key[len(table) :]})


def _switched(value: Any, kind: Any, layer: Layer) -> Any:
    """A flag was read before its key had a type: `--no-x` gave None even for a boolean, and `--x` True for a table."""
    if value is None and (kind is bool or (kind is Any and layer.origin.startswith("--no-"))):
        return False
    return {} if value is True and is_table(kind) else value


def _remove(model: type[BaseModel], data: Table, key: Key) -> None:
    """A table that only they have goes with its last key."""
    del (table := value_at(data, key[:-1]))[key[-1]]
    if not table and type_at(model, key[:-1]) is None:
        _remove(model, data, key[:-1])


def _put(data: Any, key: Key, value: Any) -> Key | None:
    """Tables merge. Returns a key that is in the way, if there is one."""
    for depth, name in enumerate(key[:-1], 1):
        if isinstance(data, dict) and data.setdefault(name, {}) is True:
            data[name] = {}
        if not isinstance(data := data[name], list if isinstance(key[depth], int) else dict):
            return key[:depth]
    there = data.setdefault(key[-1], value)
    if there is not value and isinstance(there, dict) and isinstance(value, dict):
        return next(([*key, *clash] for name, item in value.items() if (clash := _put(there, [name], item))), None)
    return None if there == value else key


def _their_tables(model: type[BaseModel], data: Table) -> Iterator[tuple[Key, Any]]:
    """Those that are not tables here, each before the one that holds it."""
    keys = [tuple(key.split(".")) for rule in RULES for key in rule.keys_in(model)]
    tables = {key[:depth] for key in keys for depth in range(1, len(key))}
    for table in sorted(tables, key=lambda table: (-len(table), table)):
        if type_at(model, table) in (None, bool):
            yield from list(find(data, dotted(table)))


def _place_on_nodes(model: type[BaseModel], data: Table, layers: Sequence[Layer]) -> list[str]:
    """Their `multi_node` deployment as our SLURM job, in which each node's GPUs all train or all serve.

    Returns the keys that have no effect.
    """

    def mistake(name: str, problem: str) -> UserError:
        return UserError(located(layers, ["deployment", name], problem))

    keys = [key for rule in RULES if isinstance(rule, NodeCount) for key, _ in rule.found(model, data)]
    given = {str(key[-1]): data["deployment"].pop(key[-1]) for key in keys}
    kind, is_sft = given.pop("type", None), issubclass(model, SFTConfig)
    if kind not in (None, "single_node", "multi_node"):
        raise mistake("type", f"this should be 'single_node' or 'multi_node', and is {kind!r:.60}")
    for name, count in given.items():
        least = 0 if is_sft and name == "num_infer_nodes" else 1
        if type(count) is not int or count < least:
            raise mistake(name, f"this should be a whole number of at least {least}, and is {count!r:.60}")
        if kind != "multi_node" and name != "gpus_per_node":
            raise mistake(name, 'this needs deployment.type = "multi_node"')
    if kind != "multi_node" or _is_off(data.get("slurm", {})):
        return [dotted(key) for key in keys if key[-1] != "type" or kind == "multi_node"]
    if "slurm" not in data:
        raise mistake("type", "several nodes need [slurm]")
    gpus = given.get("gpus_per_node", GPUS_PER_NODE)
    serving = given.get("num_infer_nodes", 0 if is_sft else 1) * given.get("num_infer_replicas", 1)
    if isinstance(asked := value_at(data, ["inference", "vllm", "tensor_parallel_size"]), int) and asked > gpus:
        raise mistake("type", f"a server has one node's {gpus} GPUs, too few for a tensor_parallel_size of {asked}")
    for name, count in {"num_train_nodes": given.get("num_train_nodes", 1), "num_infer_nodes": serving}.items():
        if _put(data, ["slurm", name], count):
            raise mistake("type", f"this sets slurm.{name} to {count}; give the nodes in only one of the two tables")
    for name in ("num_train_gpus", "num_infer_gpus") if serving else ("num_train_gpus",):
        data["deployment"].setdefault(name, gpus)
    if serving > 1 and value_at(data, ["weight_broadcast", "type"]) == "nccl":
        _remove(model, data, ["weight_broadcast", "type"])
        return ["weight_broadcast.type (several servers get their weights through files)"]
    return []


def _left_out(model: type[BaseModel], data: Table, layers: Sequence[Layer]) -> Table:
    """Their defaults that apply, if they were asked for or the config may be one of theirs."""
    left_out = {}
    for default in DEFAULTS:
        for key in default.keys_in(model):
            *path, name = key.split(".")
            table = value_at(data, path)
            if (table is not None and (not isinstance(table, dict) or name in table)) or not default.when(table):
                continue
            if default.within:
                within = default.name_in(model, default.within)
                own = key.removeprefix(f"{within}.") if key.startswith(within) else name
                sources = list(find(data, f"{within}.source.N"))
                each_has_it = sources and len(list(find(data, f"{within}.source.N.{own}"))) == len(sources)
                if each_has_it or _is_off(value_at(data, within.split("."))):
                    continue
            if default.within == EVAL or name == "name" or not issubclass(model, EvalsConfig):
                left_out[key] = default.theirs
    files = [layer for layer in layers if layer.text is not None and "wait_timeout_s" not in layer.data]  # not saved
    marked = any(rule.found(model, layer.data) for rule in (*RULES, *MARKS) for layer in files)
    limits = Rule(f"{TRAIN}.{{sampling,source.N.sampling}}.max_completion_tokens", when=lambda value: bool(value))
    if not limits.found(model, data):  # then ours is unbounded too
        left_out.pop(f"{EVAL}.sampling.max_completion_tokens", None)
    return left_out if data.get("defaults") or marked else {}


def _bound_replies(model: type[BaseModel], data: Table) -> None:
    """`None` lets a reply fill the sequence, also where an unset key would take its limit from another table."""
    lengths = (data.get("seq_len", model.model_fields["seq_len"].default), value_at(data, ["data", "seq_len"]), 2)
    most = max(int(float(length)) for length in lengths if re.fullmatch(r"\d+(\.0)?", str(length))) - 1
    shared = Rule(f"{EVAL}.sampling.max_completion_tokens", command="both", when=_is(None, UNBOUNDED))
    own = Rule("orchestrator.{train,eval}.source.N.sampling.max_completion_tokens", command="both", when=_is(UNBOUNDED))
    for key, _ in (*shared.found(model, data), *own.found(model, data)):
        value_at(data, key[:-1])[key[-1]] = most
