"""Keep a float32 state in 16 bits between steps. All arithmetic stays in float32."""

import torch

from mlip_muon.optim.rules.eigenbasis import State


def narrowed(state: State) -> State:
    """The statistics span many decades, and need bfloat16's range. The bases lie within ±1, and
    need float16's digits, or steep directions would leak into flat ones above the damping.
    """
    if state.exp_avg_sq.dtype != torch.float32:
        return state
    return State._make(
        None if x is None else x.to(torch.float16 if name.endswith("basis") else torch.bfloat16)
        for name, x in zip(state._fields, state, strict=True)
    )


def widened(state: State, dtype: torch.dtype) -> State:
    return State._make(None if x is None else x.to(dtype) for x in state)


def store(wide: State, state: State) -> None:
    """What an update writes, which is all but the bases."""
    for name, new, old in zip(state._fields, wide, state, strict=True):
        if new is not old and new is not None and old is not None and not name.endswith("basis"):
            old.copy_(new)
