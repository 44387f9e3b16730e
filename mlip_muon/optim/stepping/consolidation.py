"""Join the processes' shares of the state."""

import copy
import io
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

ONLY_A_SHARE = (
    "This is one process's share of the optimizer's state. Call consolidate_state_dict() on all "
    "processes before state_dict(), or save with torch.distributed.checkpoint"
)


class Share(dict[str, Tensor]):
    """`torch.save` refuses it. `torch.distributed.checkpoint` saves its tensors one by one."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise RuntimeError(f"{ONLY_A_SHARE}.")

    def __deepcopy__(self, memo: dict[int, Any]) -> "Share":
        return Share(copy.deepcopy(dict(self), memo))


def whole_state(
    groups: Sequence[Mapping[str, Any]],
    state: Mapping[Tensor, Mapping[str, Tensor]],
    process_group: Any,
    is_wanted: bool = True,
) -> dict[Tensor, dict[str, Tensor]]:
    """A copy on the CPU, or nothing where it is not wanted. Every process must ask.

    The shares travel one by one, so a GPU needs room for only one more.
    """
    params = [p for group in groups for p in group["params"]]
    whole: dict[Tensor, dict[str, Tensor]] = {}
    # Copies, since a view would be saved with all of its padded batch.
    own = [{k: x.to("cpu", copy=True) for k, x in state.get(p, {}).items()} for p in params]
    for rank in range(process_group.size()):
        sent = _packed(own) if rank == process_group.rank() else None
        packed = _broadcast(sent, rank, params[0].device, process_group)
        if is_wanted:
            for p, tiles in zip(params, _unpacked(packed), strict=True):
                whole.setdefault(p, {}).update(tiles)
    return whole


def _broadcast(packed: Tensor | None, rank: int, device: torch.device, group: Any) -> Tensor:
    """A gather would want shares of one size, and gloo cannot `send` from a GPU."""
    size = torch.tensor([0 if packed is None else len(packed)], device=device)
    dist.broadcast(size, group=group, group_src=rank)
    if packed is None:
        packed = torch.empty(int(size), dtype=torch.uint8, device=device)
    dist.broadcast(packed := packed.to(device), group=group, group_src=rank)
    return packed


def _packed(share: list[dict[str, Tensor]]) -> Tensor:
    """torch's own collectives on objects need NumPy, and unpickle whatever arrives."""
    torch.save(share, file := io.BytesIO())
    return torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)


def _unpacked(packed: Tensor) -> list[dict[str, Tensor]]:
    data = bytearray(len(packed))
    torch.frombuffer(data, dtype=torch.uint8).copy_(packed)
    return torch.load(io.BytesIO(data), weights_only=True)
