"""What a saved model is, for `mlip-muon inspect`."""

from dataclasses import asdict
from itertools import combinations_with_replacement
from os import PathLike
from typing import Any

from ase.data import chemical_symbols

from mlip_muon.potential.bars import bars_path, load_bars
from mlip_muon.potential.model import Potential
from mlip_muon.potential.storage import load_potential


def describe(path: str | PathLike[str]) -> dict[str, Any]:
    """In eV and Å. What the file does not record is None."""
    model = load_potential(path)
    symbols, bars = [chemical_symbols[z] for z in model.elements], bars_path(path)
    if bars.exists():
        load_bars(bars, model)  # which refuses those of another model
    return {
        "elements": symbols,
        **asdict(model.config),
        "weights": sum(p.numel() for p in model.parameters()),
        "dtype": str(model.dtype).removeprefix("torch."),
        "shifts": dict(zip(symbols, model.shifts.tolist(), strict=True)),
        "isolated_atoms": [chemical_symbols[z] for z in model.card.get("isolated", [])],
        "pairs": {
            f"{symbols[a]}-{symbols[b]}": _distances(model, a, b)
            for a, b in combinations_with_replacement(range(len(symbols)), 2)
        },
        "errors": model.card.get("errors"),
        "origin": model.card.get("origin"),
        "error_bars": str(bars) if bars.exists() else None,
    }


def _distances(model: Potential, a: int, b: int) -> dict[str, float | None]:
    shortest = repulsion = None
    if model.core is not None:
        repulsion = model.core[a, b].item()
        if (limits := model.limits) is not None:
            repulsion = max(repulsion, limits.reach[a, b].item())
            shortest = limits.shortest[a, b].item() if limits.frames[a, b] else None
    return {"shortest": shortest, "repulsion": repulsion}
