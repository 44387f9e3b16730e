"""Decide whether a saved state belongs to an optimizer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from mlip_muon.optim.groups.split import UNNAMED, Group, entries_of
from mlip_muon.optim.stepping.batches import TILES
from mlip_muon.optim.stepping.consolidation import ONLY_A_SHARE
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.structure.routing import LAZY

Saved = dict[str, Any]


def refusal(why: str) -> ValueError:
    return ValueError(
        f"The saved optimizer state does not fit: {why}. Nothing was loaded. Build the "
        "optimizer as it was when the state was saved, or load the weights alone."
    )


def ends_alike(a: str, b: str) -> bool:
    """A container such as `ModuleDict` only adds a prefix."""
    return f".{a}".endswith(f".{b}") or f".{b}".endswith(f".{a}")


def difference(old: Entry, new: Entry) -> str | None:
    is_unnamed = old.name.startswith(UNNAMED) or new.name.startswith(UNNAMED)
    if not is_unnamed and not ends_alike(old.name, new.name):
        return f"it has {old.name} where the optimizer has {new.name}"
    if old.shape == LAZY:
        return None
    if old.shape != new.shape:
        return f"{new.name} had shape {list(old.shape)} and has {list(new.shape)}"
    if old.rule != new.rule:
        return f"{new.name} was under {old.rule} and is under {new.rule}"
    if old.blocks != new.blocks:
        before, now = old.describe_blocks(), new.describe_blocks()
        now = now if now != before else "the same sizes in other places"
        return f"{new.name} had the blocks {before} and has {now}"
    return None


def first_difference(stored: list[Group], groups: list[Group]) -> str | None:
    olds = [Entry.from_plain(fields) for group in stored for fields in group["plan"]]
    news = list(entries_of(*groups).values())
    if found := next(filter(None, map(difference, olds, news)), None):
        # A changed rule also changes the order, and says more.
        by_name = {new.name: new for new in news}
        pairs = ((old, by_name.get(old.name, old)) for old in olds)
        return next((difference(old, new) for old, new in pairs if old.rule != new.rule), found)
    if len(olds) > len(news):
        return f"it has {len(olds)} parameters, not {len(news)}; only it has {olds[-1].name}"
    if len(olds) < len(news):
        return f"it has {len(olds)} parameters, not {len(news)}, and lacks {news[len(olds)].name}"
    return other_sizes(stored, groups)


def other_sizes(stored: list[Group], groups: list[Group]) -> str | None:
    theirs, ours = ([len(group["params"]) for group in x] for x in (stored, groups))
    return f"its groups hold {theirs} parameters, not {ours}" if theirs != ours else None


def check_tensors(name: str, found: Mapping[str, Any], expected: Mapping[str, Tensor]) -> None:
    for key, tensor in expected.items():
        if not isinstance(found.get(key), Tensor) or found[key].shape != tensor.shape:
            hint = f". {ONLY_A_SHARE}" * (TILES in found and key not in found)
            raise refusal(f"{name} needs {key} of shape {list(tensor.shape)}{hint}")
