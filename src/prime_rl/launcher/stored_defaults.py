"""The settings of a run that began under version 1 of the defaults, in today's keys."""

from typing import Any

from prime_rl.configs.tree import expand, find, value_at
from prime_rl.run.folder import RunFolder, stored_settings

# Each had a value by default, which the run has saved, and is now unset.
NOW_UNSET = (
    *expand("{orchestrator.train,orchestrator.eval,eval}.sampling.max_completion_tokens"),
    "trainer.enable_router_replay",
    "monitors.wandb.project",
)
# The columns that reach a prompt today, and did not then.
_OF_ANY_ROWS = ["system_prompt", "functions", "chat_template_kwargs", "input", "context", "history"]
IGNORED_COLUMNS = {
    "{orchestrator.train,orchestrator.eval,eval}.source.N.data": ["system", "tools", *_OF_ANY_ROWS],
    "{data,val.data,warm_start.data}": _OF_ANY_ROWS,
}
ORIGINS = ("path", "dataset", "conversations", "name")


def upgraded_settings(folder: RunFolder) -> dict[str, Any]:
    """Its resolved config, with the keys that keep it as it was. A later run has saved them all itself."""
    settings = stored_settings(folder)
    for pattern, columns in IGNORED_COLUMNS.items():
        for _, table in (found for each in expand(pattern) for found in find(settings, each)):
            if isinstance(table, dict) and table.keys() & ORIGINS:
                table.setdefault("ignore_columns", columns)
    if isinstance(paired := settings.get("paired"), dict):
        paired.setdefault("plain_names", True)  # so that its arms keep their folders
    return settings


def with_stored_defaults(settings: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Where `settings` has today's default for one of those keys, give it the run's own value."""
    stored = upgraded_settings(folder)
    columns = [f"{each}.ignore_columns" for pattern in IGNORED_COLUMNS for each in expand(pattern)]
    for key, value in (found for each in (*NOW_UNSET, *columns, "paired.plain_names") for found in find(stored, each)):
        table = value_at(settings, key[:-1])
        if table is not None and table.get(key[-1]) in (None, [], False if key[-1] == "plain_names" else None):
            table[key[-1]] = value
    return settings
