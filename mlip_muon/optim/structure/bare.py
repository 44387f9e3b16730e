"""Say what an optimizer cannot see when it is given parameters in place of the model."""

import traceback
import warnings
from collections.abc import Sequence

from torch import Tensor

from mlip_muon.optim.structure.routing import LARGE

NEQUIP_LINES = """Add these lines under `optimizer:`, beside its `_target_`:
    param_groups:
      _target_: mlip_muon.param_groups"""


def warn_of_hidden_blocks(named: Sequence[tuple[str, Tensor]]) -> None:
    """NequIP's models always hide blocks, however small they are."""
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    in_nequip = "nequip.train.lightning" in callers
    flat = [(name, p.numel()) for name, p in named if p.ndim != 2 and p.requires_grad]
    if not in_nequip and not any(size >= LARGE for _, size in flat):
        return
    share = sum(size for _, size in flat) / sum(p.numel() for _, p in named)
    largest = f"; the largest is {max(flat, key=lambda pair: pair[1])[0]}" if flat else ""
    remedy = "Pass the model in place of its parameters, or mlip_muon.param_groups(model)."
    warnings.warn(
        "The optimizer was given bare parameters, so it cannot find their blocks. "
        f"{share:.0%} of the weights are not 2-D, and miss the matrix rule{largest}. "
        + (NEQUIP_LINES if in_nequip else remedy),
        stacklevel=5,
    )
