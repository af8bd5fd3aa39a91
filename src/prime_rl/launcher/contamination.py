"""Whether the evals of a run's checkpoints would score prompts that the run has trained on."""

from collections.abc import Iterator

from prime_rl.configs.commands import EvalsConfig, RLConfig
from prime_rl.configs.data import TableConfig
from prime_rl.configs.orchestrator import OrchestratorConfig
from prime_rl.configs.reverse_text import REVERSE_TEXT_IDS
from prime_rl.data.tables import load_table, marks_of
from prime_rl.errors import UserError

Tables = dict[str, TableConfig]  # by the name of their source


def contamination_warnings(config: EvalsConfig, trained: RLConfig) -> list[str]:
    return [*_of_tables(config, trained), *_of_tasksets(config, trained)]


def _of_tables(config: EvalsConfig, trained: RLConfig) -> Iterator[str]:
    """Another eval file, or a larger `eval_fraction`, may bring rows that the run did not hold out."""
    own_train, own_evals = _tables(trained.orchestrator)
    own = [*own_train.values(), *own_evals.values()]
    train, evals = _tables(config.orchestrator)
    new = {name: data for name, data in (evals if config.evals.source else train).items() if data not in own}
    if not (new and own_train):
        return
    try:
        tables = list(map(load_table, own))
    except UserError as error:
        yield f"Can't tell whether the run has trained on the prompts of {', '.join(new)}. {error}"
        return
    unseen = marks_of(example for table in tables for example in table.held_out)
    seen = marks_of(each for table in tables[: len(own_train)] for each in table.train if not each.is_among(unseen))
    for name, data in new.items():
        scored = load_table(data).held_out[: config.evals.max_examples(name)]
        if known := [example for example in scored if example.is_among(seen)]:
            yield (
                f"{len(known)} of the {len(scored)} prompts of {name} are among those that the run trained on, "
                f"so its scores may be too high. The first: {known[0].row.place}."
            )


def _tables(config: OrchestratorConfig) -> tuple[Tables, Tables]:
    """Those to train on, and those that `[orchestrator.eval]` names."""
    train, evals = config.sources()
    return {each.name: each.data for each in train if each.data}, {each.name: each.data for each in evals if each.data}


def _of_tasksets(config: EvalsConfig, trained: RLConfig) -> Iterator[str]:
    """One with no held-out part of its own has only those tasks held out that the run's own evals took."""
    own, wanted = trained.orchestrator.eval, config.evals
    held_out = own.max_examples() if own and not own.source else 0
    if wanted.source or held_out is None or (wanted.max_examples() or held_out + 1) <= held_out:
        return
    sources = config.orchestrator.train.source
    if names := [each.name for each in sources if each.env and each.env["taskset"]["id"] not in REVERSE_TEXT_IDS]:
        yield (
            f"The run's own evals held out {held_out} tasks of {', '.join(names)}. "
            "Unless the taskset has a `load_eval()`, the run may have trained on the others that are scored here."
        )
