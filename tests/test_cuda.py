"""What `scripts/check_gpu` runs. The last two tests need no GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from mlip_muon import SOAP, Muon
from mlip_muon.optim import buckets, newton_schulz
from tests.optim.reference import (
    Count,
    assert_same,
    run,
    through_a_file,
    weights,
    zoo,
)
from tests.structures import emt_frames

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
rules = pytest.mark.parametrize("cls", [Muon, SOAP])


def assert_similar_change(found, expected, share):
    for name, start in weights(zoo()).items():
        change = expected[name].cpu() - start
        assert (found[name].cpu() - start - change).norm() <= share * change.norm(), name


@gpu
@rules
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.1), (torch.float64, 1e-3)])
def test_it_agrees_with_the_cpu(cls, dtype, share):
    models = zoo(dtype).cuda(), zoo(dtype)
    for model in models:
        run(model, cls(model), range(3))
    assert_similar_change(*map(weights, models), share)


@gpu
@pytest.mark.parametrize("compile", [False, True])
def test_muon_never_waits_for_the_gpu(compile):
    model = zoo().cuda()
    optimizer = Muon(model, weight_decay=0.1, compile=compile)
    run(model, optimizer, range(2))
    model.dense.weight.grad.fill_(torch.nan)
    optimizer.param_groups[0]["lr"] = 0.01
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert optimizer.skipped_steps == 1


@gpu
def test_a_captured_step_follows_the_rate_and_a_loaded_state():
    models = zoo().cuda(), zoo().cuda()
    captured, eager = (Muon(model, lr=torch.tensor(0.1, device="cuda")) for model in models)
    for model, optimizer in zip(models, (captured, eager), strict=True):
        run(model, optimizer, range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.step()
    captured.load_state_dict(through_a_file(eager.state_dict()))
    for rate in 0.05, 0.01:
        for group in captured.param_groups + eager.param_groups:
            group["lr"].fill_(rate)
        graph.replay()
        eager.step()
    torch.testing.assert_close(*map(weights, models))


@gpu
@rules
def test_mixed_precision(cls):
    model, x = zoo().cuda().dense, torch.randn(32, 5, device="cuda")
    optimizer, scaler, losses = cls(model, lr=0.05), torch.amp.GradScaler(), []
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.float16):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < 0.2 * losses[0]


@gpu
@rules
def test_resuming_by_way_of_the_cpu(cls):
    model, other = zoo().cuda(), zoo()
    optimizer, resumed = cls(model), cls(other)
    run(model, optimizer, range(3))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    other.cuda()
    run(model, optimizer, range(3, 6))
    run(other, resumed, range(3, 6))
    assert_same(weights(other), weights(model))


@gpu
def test_training_and_the_calculator(tmp_path):
    from mlip_muon.calculator import PotentialCalculator
    from mlip_muon.training import TrainConfig, train

    frames = emt_frames(12)
    model = train(frames, tmp_path, TrainConfig(epochs=2, device="cuda"))
    forces = [
        PotentialCalculator(model, device).get_forces(frames[0]) for device in ("cuda", "cpu")
    ]
    torch.testing.assert_close(*forces, atol=1e-4, rtol=1e-3)


def test_the_gpus_choices_on_the_cpu(monkeypatch):
    exact, model = zoo(torch.float64), zoo()
    run(exact, Muon(exact), range(3))
    monkeypatch.setattr(buckets, "CPU_COSTS", buckets.GPU_COSTS)
    monkeypatch.setattr(newton_schulz, "has_native_bfloat16", lambda device: True)
    run(model, Muon(model), range(3))
    assert_similar_change(weights(model), weights(exact), 0.1)


class WithoutDeviceGuard(torch.overrides.TorchFunctionMode):
    """These methods ask for CUDA's runtime, which a CPU build lacks. Their operators do not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in ("copy_", "contiguous", "__invert__"):
            return getattr(torch.ops.aten, name.replace("__invert__", "bitwise_not"))(*args)
        if name in ("__getitem__", "__setitem__") and args[0].is_cuda:
            view, index = args[:2]
            for axis, at in enumerate(index if isinstance(index, tuple) else [index]):
                view = (
                    view.unsqueeze(axis)
                    if at is None
                    else torch.ops.aten.slice(view, axis, at.start, at.stop)
                )
            return torch.ops.aten.copy_(view, args[2]) if args[2:] else view
        return func(*args, **(kwargs or {}))


@rules
def test_a_fake_gpu_is_never_read_and_gets_no_more_kernels_for_more_blocks(cls, monkeypatch):
    """A fake tensor has no values: reading one back raises."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    counts = []
    for copies in 2, 20:
        groups = cls(torch.nn.ModuleList(zoo() for _ in range(copies))).param_groups
        with FakeTensorMode(), WithoutDeviceGuard():
            for group in groups:
                group["params"] = [torch.empty(p.shape, device="cuda") for p in group["params"]]
                for p in group["params"]:
                    p.grad = torch.empty_like(p)
            optimizer = cls(groups)
            optimizer.step()
            with Count() as count:
                optimizer.step()
        counts.append([name for name in count.names if name != "device.default"])
    assert counts[0] == counts[1] and "bmm.default" in counts[0]
    assert not any("local_scalar" in name for name in counts[0])
