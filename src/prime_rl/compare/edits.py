"""Edits to data, code and models between runs, and between the launches of one run."""

from collections.abc import Sequence

from prime_rl.run.provenance import History, Inputs


def edited(histories: Sequence[History]) -> list[str]:
    """List the inputs that have had more than one content among them."""
    names = sorted({name for each in histories for name in each})
    return [name for name in names if len({digest for each in histories for digest in each.get(name, ())}) > 1]


def versions(histories: Sequence[History]) -> list[dict[str, str | None]]:
    """Describe, for each history, which contents of each edited input it had, as in `version 1, then 2`."""
    found: list[dict[str, str | None]] = [{} for _ in histories]
    for name in edited(histories):
        contents = list(dict.fromkeys(digest for each in histories for digest in each.get(name, ())))
        for own, each in zip(found, histories, strict=True):
            numbers = ", then ".join(str(contents.index(digest) + 1) for digest in each.get(name, ()))
            own[f"content of {name}"] = f"version {numbers}" if numbers else None if each else "not recorded"
    return found


def unlike_scoring(one: Inputs, other: Inputs) -> list[str]:
    """List the data and code in which two evals differ, other than by a file's name or a source that one lacks."""
    if changed := [name for name in one.edited_since(other) if name in one.scoring and name in other.scoring]:
        return changed

    def only_in(inputs: Inputs, beside: Inputs) -> list[str]:
        return [name for name in inputs.scoring if inputs.digests.get(name) not in beside.digests.values()]

    own, others = only_in(one, other), only_in(other, one)
    return own + others if own and others else []
