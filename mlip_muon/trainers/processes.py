"""Work that a trainer's processes do once, or divide. Each of them must make the same calls."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from mlip_muon.errors import InputError

T = TypeVar("T")


def is_first_process() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def once(work: Callable[[], T]) -> T:
    """The first process's result, in all. So is its refusal, or the others would wait for ever."""
    if not dist.is_initialized():
        return work()
    box: list[Any] = [None, None]
    if is_first_process():
        try:
            box[0] = work()
        except InputError as error:
            box[1] = str(error)
    dist.broadcast_object_list(box, src=0)
    if box[1] is not None:
        raise InputError(box[1])
    return box[0]


def divided(work: Callable[[Sequence[int]], list[T]], indices: Sequence[int]) -> list[T]:
    """Each process works on its part of `indices`, and gets the results of all."""
    if not dist.is_initialized():
        return work(indices)
    parts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(parts, work(indices[dist.get_rank() :: len(parts)]))
    return [x for part in parts for x in part]
