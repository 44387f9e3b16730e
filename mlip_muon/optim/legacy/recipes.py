"""Bring a state of Auto's recipes 1 to 4, in format 5, to today's rule."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlip_muon.optim.groups.loading import refusal
from mlip_muon.optim.rules.auto import step_size
from mlip_muon.optim.rules.auto.recipe import TILE
from mlip_muon.optim.stepping.batches import TILES
from mlip_muon.optim.stepping.consolidation import ONLY_A_SHARE
from mlip_muon.optim.structure.blocks import Matrix, matrices
from mlip_muon.optim.structure.plan import Entry
from mlip_muon.optim.structure.tiles import Span, windows

Stored = dict[str, Tensor]
Window = tuple[Span, Span]
SIDES = "left", "right"


class Tile(NamedTuple):
    """Its state, as inputs by outputs, and in units of the gradient."""

    numbers: Stored
    momentum: Tensor  # [elements, inputs, outputs], in no basis
    second: Tensor  # [inputs, outputs], in the bases
    bases: list[Tensor]
    covariances: list[Tensor]  # in no basis


def under_todays_recipe(state: Stored, entry: Entry, group: Mapping[str, Any]) -> Stored:
    """Each matrix goes on with steps as long as its last."""
    state = dict(state)
    for key, x in state.items():
        if key.startswith("travel_") and group["pretrained"]:
            state[key] = step_size.squared_steps_at(0.002 / (1 + 35 * x)).clamp(min=0)
        elif key.startswith(("momentum_size_", "streak_")):  # now the stretch and the vote
            state[key] = torch.full_like(x, key.startswith("momentum_size_"))
    wholes = matrices(entry.blocks)
    old = [windows(x, _longest(x, group)) for x in wholes]
    new = [windows(x, (TILE, TILE)) for x in wholes]
    if old == new:
        return state
    if any(f"momentum_{k}" not in state for k in range(sum(map(len, old)))):
        raise refusal(f"{entry.name} lacks a tile. {ONLY_A_SHARE}")
    count, found = 0, []
    for before, after in zip(old, new, strict=True):
        tiles = {window: _read(state, count + k, window) for k, window in enumerate(before)}
        found += [_cut(tiles, window) for window in after]
        count += len(before)
    state = {f"{key}_{k}": x for k, tile in enumerate(found) for key, x in tile.items()}
    return state | {TILES: torch.tensor(len(found))}


def _longest(matrix: Matrix, group: Mapping[str, Any]) -> tuple[int, int]:
    """`torch.distributed.checkpoint` drops `recipe`, but loads only tiles that are as today's."""
    count, inputs, outputs = matrix.shape
    if "recipe" not in group or (group["recipe"] > 2 and group["pretrained"]):
        return TILE, TILE
    if group["recipe"] == 1:
        return inputs, outputs
    is_long = [group["pretrained"] or count * other >= 128 for other in (outputs, inputs)]
    return 128 * (1 + is_long[0]), 128 * (1 + is_long[1])


def _is_transposed(window: Window) -> bool:
    """A state has its short side first."""
    (top, bottom), (left, right) = window
    return bottom - top > right - left


def _read(state: Stored, k: int, window: Window) -> Tile:
    numbers = {key: state[f"{key}_{k}"] for key in step_size.STORED_AS}
    norms, second = numbers["grad_size"][0].double(), state[f"second_{k}"][0].double()
    bases, covariances, unit = [], [], norms.square().mean()
    for axis, side in enumerate(SIDES):
        basis = state.get(f"{side}_basis_{k}", torch.eye(second.shape[axis])[None])[0].to(second)
        seen = state.get(f"{side}_covariance_{k}", second.sum(1 - axis).diag()[None])[0].to(second)
        bases.append(basis)
        covariances.append(basis @ seen @ basis.T * unit)
    momentum = bases[0] @ (state[f"momentum_{k}"][0] * norms) @ bases[1].T
    if _is_transposed(window):
        return Tile(numbers, momentum.mT, second.T * unit, bases[::-1], covariances[::-1])
    return Tile(numbers, momentum, second * unit, bases, covariances)


def _overlap(new: Span, old: Span, like: Tensor) -> Tensor:
    """[new, old]: 1 where both mean the same row."""
    return (torch.arange(*new)[:, None] == torch.arange(*old)).to(like)


def _cut(tiles: Mapping[Window, Tile], window: Window) -> Stored:
    """A new tile's state, from the old ones that it overlaps. Its counts are the nearest's."""
    parts = [
        (x, [_overlap(*spans, x.second) for spans in zip(window, old, strict=True)])
        for old, x in tiles.items()
    ]
    nearest = max(parts, key=lambda part: float(part[1][0].sum() * part[1][1].sum()))[0]
    parts = [(x, picks) for x, picks in parts if picks[0].any() and picks[1].any()]
    covariances = [
        torch.stack([picks[k] @ x.covariances[k] @ picks[k].T for x, picks in parts]).sum(0)
        for k in (0, 1)
    ]
    values, bases = zip(*map(_eigenvectors, covariances), strict=True)
    momentum = second = nearest.second.new_zeros(())
    for x, picks in parts:
        rows, cols = (basis.T @ pick for basis, pick in zip(bases, picks, strict=True))
        momentum = momentum + rows @ x.momentum @ cols.T
        # Variances along the old directions add up, as if they were independent.
        second = second + (rows @ x.bases[0]).square() @ x.second @ (cols @ x.bases[1]).square().T
    if _is_transposed(window):
        momentum, second, values, bases = momentum.mT, second.T, values[::-1], bases[::-1]

    share = (second.sum() / nearest.second.sum()).nan_to_num().sqrt()
    norms = nearest.numbers["grad_size"] * share
    unit = norms.double().square().mean().clamp(min=1e-300)
    found = {"momentum": (momentum / norms[0]).nan_to_num(0, 0, 0), "second": second / unit}
    for side, x, basis in zip(SIDES, values, bases, strict=True):
        if len(basis) > 1:
            found |= {f"{side}_covariance": x.diag() / unit, f"{side}_basis": basis}
    return nearest.numbers | {"grad_size": norms} | {k: x[None].to(norms) for k, x in found.items()}


def _eigenvectors(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The largest first."""
    values, vectors = torch.linalg.eigh(covariance)
    return values.flip(0).clamp(min=0), vectors.flip(1)
