"""Capture a step: in a CUDA graph, or on a CPU in a stand-in that also replays no Python."""

from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mlip_muon.optim import _torch
from mlip_muon.optim.stepping import binding, stepper


class Tape(TorchDispatchMode):
    """Each operator runs again on the same memory, and with the same numbers from the host."""

    def __init__(self):
        super().__init__()
        self.calls, self.condition = [], None

    def begin_capture_to_if_node(self, flag):
        assert flag.dtype == torch.bool and flag.shape == ()
        self.condition = flag

    def end_capture_to_conditional_node(self):
        self.condition = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert "local_scalar" not in func.__name__, "a captured step read a value"
        found = func(*args, **(kwargs or {}))
        self.calls.append((self.condition, func, args, kwargs or {}, found))
        return self.calls[-1][-1]

    @torch.no_grad()
    def replay(self):
        for condition, func, args, kwargs, recorded in self.calls:
            if func.namespace == "aten" and not func.is_view and (condition is None or condition):
                found = func(*args, **kwargs)
                for old, new in zip(tree_leaves(recorded), tree_leaves(found), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


def captured_step(optimizer, has_conditions=True):
    """Take one step, and return a function that replays it."""
    if optimizer.param_groups[0]["params"][0].is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            optimizer.step()
        graph.replay()
        return graph.replay
    with (
        patch.object(stepper, "is_capturing", lambda: True),
        patch.object(binding, "is_capturing", lambda: True),
        patch.object(_torch, "_capturing_graph", lambda flag: tape if has_conditions else None),
        Tape() as tape,
    ):
        optimizer.step()
    return tape.replay


def write_gradients(model, seed):
    """Into the tensors that a captured step reads."""
    generator = torch.Generator().manual_seed(seed)
    for p in model.parameters():
        p.grad.copy_(torch.randn(p.shape, generator=generator, dtype=torch.float64))
