"""Say what an optimizer cannot see when it is given parameters in place of the model."""

import traceback
import warnings
from collections.abc import Sequence

from torch import Tensor
from torch.nn.parameter import is_lazy

from mlip_muon.optim.structure.routing import LARGE

HIDDEN = 0.1  # the share of the weights from which flat ones draw a warning
NEQUIP_LINES = """Add these lines under `optimizer:`, beside its `_target_`:
    param_groups:
      _target_: mlip_muon.param_groups"""


def warn_of_hidden_blocks(named: Sequence[tuple[str, Tensor]]) -> None:
    """NequIP's models always hide blocks, however small they are."""
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    in_nequip = "nequip.train.lightning" in callers
    known = [(name, p) for name, p in named if not is_lazy(p)]
    # A vector as long as a matrix has outputs is a bias or a gain, and hides nothing.
    biases = {p.shape[:1] for _, p in known if p.ndim == 2}
    others = [(name, p) for name, p in known if p.ndim != 2 and p.shape not in biases]
    flat = [(name, p.numel()) for name, p in others if p.requires_grad]
    share = sum(size for _, size in flat) / max(sum(p.numel() for _, p in known), 1)
    is_small = share < HIDDEN and all(size < LARGE for _, size in flat)
    if is_small and len(known) == len(named) and not in_nequip:
        return
    largest = f"; the largest is {max(flat, key=lambda pair: pair[1])[0]}" if flat else ""
    remedy = "Pass the model in place of its parameters, or mlip_muon.param_groups(model)."
    warnings.warn(
        "The optimizer was given bare parameters, so it cannot find their blocks. "
        f"{share:.0%} of the weights are not 2-D, and miss the matrix rule{largest}. "
        + (NEQUIP_LINES if in_nequip else remedy),
        stacklevel=5,
    )
