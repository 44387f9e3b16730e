"""The kernels and the memory of an optimizer's step, and the least time that it could take."""

import gc
from collections.abc import Callable, Iterable
from itertools import accumulate
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.utils._python_dispatch import TorchDispatchMode

PRODUCTS = (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default)


def _does_work(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removeprefix("aten::"))
    return "empty" not in name and not any(getattr(packet, o).is_view for o in packet.overloads())


def kernels_and_peak(step: Callable[[], object], on_gpu: bool) -> tuple[int, int]:
    """Kernels in one step, and the most bytes that it holds beyond those it starts with.

    On the CPU a kernel is a call from Python that computes; a compiler's own loops are not seen.
    """
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    kind = DeviceType.CUDA if on_gpu else DeviceType.CPU
    raw = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [e.nbytes() for e in raw if e.name() == "[memory]" and e.device_type() == kind]
    count = sum(
        event.device_type == kind
        if on_gpu
        else event.name.startswith("aten::")
        and not (event.cpu_parent and event.cpu_parent.name.startswith("aten::"))
        and _does_work(event.name)
        for event in profile.events()
    )
    return count, max(accumulate(changes, initial=0))


def held_bytes(owner: object, params: Iterable[Tensor]) -> int:
    """All tensors that `owner` keeps between steps, but for the weights."""
    seen, sizes, waiting = {id(p) for p in params}, {}, [owner]
    while waiting:
        item = waiting.pop()
        if id(item) in seen or isinstance(item, type | ModuleType | FunctionType):
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            sizes[item.untyped_storage().data_ptr()] = item.untyped_storage().nbytes()
        else:
            waiting += gc.get_referents(item)
    return sum(sizes.values())


def floor(optimizer: torch.optim.Optimizer, steps: int = 1) -> Callable[[], None]:
    """The matrix products of so many steps alone, and for each one pass over the memory."""
    products: list[Any] = []
    operands: dict[Any, tuple[Tensor, Tensor]] = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if func in PRODUCTS:
                a, b = args[-2:]
                products.append(key := (a.shape, b.shape, b.stride(), a.dtype))
                operands.setdefault(key, (a, b))
            return func(*args, **(kwargs or {}))

    with Recorder():
        for _ in range(steps):
            optimizer.step()
    # Operands of one shape are shared, so that they are in the cache as the step's own are.
    by_key = {key: (a, b, torch.bmm(a, b)) for key, (a, b) in operands.items()}
    calls = [by_key[key] for key in products]
    params = [p for group in optimizer.param_groups for p in group["params"]]
    weights, grads = [p.detach() for p in params], [p.grad for p in params]
    state = [x for p in params for x in optimizer.state[p].values() if x.ndim]

    def step() -> None:
        for a, b, out in calls:
            torch.bmm(a, b, out=out)
        for _ in range(steps):
            torch._foreach_add_(weights, grads, alpha=1e-9)
            torch._foreach_neg_(state)

    return step
