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

from mlip_muon import Auto
from mlip_muon.optim.rules.auto.recipe import AutoOptions

LATE = 1001  # steps; `Auto` then refreshes as it does for the rest of a run
PERIOD = AutoOptions().period(LATE)
PRODUCTS = (torch.ops.aten.bmm.default, torch.ops.aten.baddbmm.default)


def settle(optimizer: torch.optim.Optimizer) -> int:
    """Step past the first refreshes, which are more frequent, and return their later period."""
    period = optimizer.param_groups[0].get("refresh", 1)
    for _ in range(period + 1):
        optimizer.step()
    if not isinstance(optimizer, Auto):
        return period
    for group in optimizer.param_groups:
        group["calls"] = LATE
    return PERIOD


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


class Floor:
    """A step's matrix products alone, and one pass over its weights, gradients and state.

    It takes an optimizer that has not yet stepped. A call does `period` steps, with one refresh.

    Attributes:
        flops: Of one step's products.
        bytes: That one step's pass reads and writes.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.period = settle(optimizer)
        with _Products() as seen:
            for _ in range(self.period):
                optimizer.step()
        self._products = seen.calls
        params = [p for group in optimizer.param_groups for p in group["params"]]
        state = sum(x.nbytes for p in params for x in optimizer.state[p].values())
        self._weights, self._grads = torch.randn(2, sum(p.numel() for p in params)).to(params[0])
        self._state = torch.randn(state // params[0].itemsize).to(params[0])
        self.flops = sum(2 * a.numel() * b.shape[2] for a, b, _ in seen.calls) / self.period
        self.bytes = 3 * self._weights.nbytes + 2 * self._state.nbytes
        self.run = self._run
        if params[0].is_cuda:  # launches are no part of it
            self._run()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
                self._run()
            self.run = graph.replay

    def _run(self) -> None:
        for a, b, out in self._products:
            torch.bmm(a, b, out=out)
        for _ in range(self.period):
            self._weights.add_(self._grads, alpha=1e-9)
            self._state.neg_()


class _Products(TorchDispatchMode):
    """Operands of one shape are shared, so that they are in the cache as the step's own are."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, Tensor, Tensor]] = []
        self._operands: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in PRODUCTS:
            a, b = args[-2:]
            key = a.shape, b.shape, b.stride(), a.dtype
            self.calls.append(self._operands.setdefault(key, (a, b, torch.empty_like(result))))
        return result
