"""What `scripts/check_gpu` runs. Without a GPU, those tests run that can also fail on a CPU."""

import contextlib
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel

from mlip_muon import SOAP, Auto, Muon
from mlip_muon.optim.rules import eigenbasis, newton_schulz
from mlip_muon.optim.stepping import clustering, stepper
from mlip_muon.optim.stepping.consolidation import whole_state
from tests.conftest import ROOT
from tests.optim.reference import (
    Count,
    assert_same,
    assert_similar_change,
    run,
    through_a_file,
    weights,
    zoo,
)
from tests.structures import emt_frames, molecule_frames

REHEARSAL = bool(os.environ.get("REHEARSAL"))
ON_CPU = REHEARSAL or not torch.cuda.is_available()
DEVICE = "cpu" if ON_CPU else "cuda"
needs_gpu = pytest.mark.skipif(
    ON_CPU and not REHEARSAL, reason="without a GPU it would compare the CPU with itself"
)
rules = pytest.mark.parametrize("cls", [Auto, Muon, SOAP])


@needs_gpu
@rules
@pytest.mark.parametrize("compile", [False] if ON_CPU else [False, True])
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.1), (torch.float64, 1e-3)])
def test_it_agrees_with_the_cpu(cls, dtype, share, compile):
    models = zoo(dtype).to(DEVICE), zoo(dtype)
    for model, is_compiled in zip(models, (compile, False), strict=True):
        run(model, cls(model, compile=is_compiled), range(3))
    assert_similar_change(*map(weights, models), share)


@contextlib.contextmanager
def without_waiting():
    if ON_CPU:
        with Count() as count:
            yield
        assert not any("local_scalar" in name for name in count.names)
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@rules
@pytest.mark.parametrize("compile", [False] if ON_CPU else [False, True])
def test_no_step_waits_for_the_gpu_not_even_a_refresh(cls, compile):
    model = zoo().to(DEVICE)
    optimizer = cls(model, weight_decay=0.1, compile=compile)
    run(model, optimizer, range(2))
    with without_waiting():
        for step in range(12):
            optimizer.param_groups[0]["lr"] = 0.01 * step
            optimizer.step()
        model.dense.weight.grad.fill_(torch.nan)
        optimizer.step()
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("cls", [Auto, SOAP])
def test_a_refresh_launches_no_more_kernels_for_more_blocks(cls, monkeypatch):
    monkeypatch.setattr(eigenbasis, "HOUSEHOLDER", ())
    kind = torch.autograd.DeviceType.CPU if ON_CPU else torch.autograd.DeviceType.CUDA
    counts = []
    for count in 16, 160:
        model = torch.nn.ModuleList(torch.nn.Linear(32, 32, bias=False) for _ in range(count))
        run(model.to(DEVICE), optimizer := cls(model, 0.05, compile=False), [0])
        ((_, driver),) = optimizer._stepper().drivers
        with torch.profiler.profile() as profile:
            driver.refresh(0)
            driver.vector.cpu()
        counts.append(sum(event.device_type == kind for event in profile.events()))
    assert 20 < counts[1] < 1.5 * counts[0]


@needs_gpu
@rules
def test_tf32_does_not_reach_the_step(cls):
    models, before = [], torch.get_float32_matmul_precision()
    try:
        for precision in "highest", "high":
            torch.set_float32_matmul_precision(precision)
            torch.manual_seed(0)
            models.append(torch.nn.Linear(128, 128).to(DEVICE))
            run(models[-1], cls(models[-1]), range(12))
            assert torch.get_float32_matmul_precision() == precision
    finally:
        torch.set_float32_matmul_precision(before)
    assert_same(*map(weights, models))


@rules
def test_mixed_precision(cls):
    model, x = zoo().to(DEVICE).dense, torch.randn(32, 5, device=DEVICE)
    optimizer, scaler, losses = (
        cls(model, lr=1.0 if cls is Auto else 0.05),
        torch.amp.GradScaler(DEVICE),
        [],
    )
    for _ in range(40):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = model(x).square().mean()
        scaler.scale(loss).backward()
        with without_waiting() if losses else contextlib.nullcontext():
            scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < 0.2 * losses[0]


@needs_gpu
@rules
def test_resuming_by_way_of_the_cpu(cls):
    model, other = zoo().to(DEVICE), zoo()
    optimizer, resumed = cls(model), cls(other)
    run(model, optimizer, range(3))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    other.to(DEVICE)
    run(model, optimizer, range(3, 6))
    run(other, resumed, range(3, 6))
    assert_same(weights(other), weights(model))


@pytest.mark.parametrize(("count", "side"), [(1, 200), (9, 200), (9, 520)])
def test_soap_takes_each_of_cudas_ways_to_solve(count, side):
    model = torch.nn.ModuleList(torch.nn.Linear(side, side, bias=False) for _ in range(count))
    optimizer = SOAP(model.to(DEVICE), 1e-3, max_side=side)
    run(model, optimizer, range(3))
    basis = optimizer.state[model[0].weight]["left_basis_0"][0].cpu()
    assert not basis.equal(torch.eye(side))
    torch.testing.assert_close(basis @ basis.T, torch.eye(side), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_process_group_of_one_changes_nothing(is_sharded, tmp_path):
    from torch.distributed.fsdp import fully_shard

    backend = "gloo" if ON_CPU else "nccl"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        found = []
        for group in None, dist.group.WORLD:
            torch.manual_seed(0)
            layers = torch.nn.Linear(9, 161), torch.nn.Tanh(), torch.nn.Linear(161, 5)
            model = torch.nn.Sequential(*layers).to(DEVICE, torch.float64)
            if group:
                model = fully_shard(model) if is_sharded else DistributedDataParallel(model)
            optimizer = Auto(model, process_group=group)
            for x in torch.randn(12, 32, 9).to(DEVICE, torch.float64):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            found.append(model(x).detach())
        torch.testing.assert_close(*found, atol=1e-6, rtol=0)
        sent = whole_state(optimizer.param_groups, optimizer.state, group)
        for p, state in optimizer.state.items():
            assert_same(sent[p], {key: x.cpu() for key, x in state.items()})
    finally:
        dist.destroy_process_group()


@needs_gpu
@pytest.mark.parametrize("compile", [False] if ON_CPU else [False, True])
def test_training_and_the_calculator(tmp_path, compile):
    from mlip_muon.calculator import PotentialCalculator
    from mlip_muon.potential import ModelConfig
    from mlip_muon.training import TrainConfig, train

    frames, small = emt_frames(12), ModelConfig(4.0, layers=2, l_max=1, width=8)
    config = TrainConfig(model=small, epochs=3, device=DEVICE, compile=compile)
    model = train(frames, tmp_path / "gpu", config)
    again = train(frames, tmp_path / "gpu", config, resume=True)
    on_cpu = train(frames, tmp_path / "cpu", replace(config, device="cpu", compile=False))
    expected = PotentialCalculator(model, "cpu").get_forces(frames[0])
    for other, tolerance in (model, 1e-4), (again, 1e-4), (on_cpu, 0.05):
        found = PotentialCalculator(other, DEVICE).get_forces(frames[0])
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("way", [".pt"] if ON_CPU else [".pt", ".pt2", "compile"])
def test_an_exported_or_compiled_potential(tmp_path, way):
    from mlip_muon.calculator import PotentialCalculator
    from mlip_muon.potential import ModelConfig, Potential
    from mlip_muon.potential.export import export

    model = Potential(ModelConfig(4.0, layers=2, l_max=1, width=8), [29, 79]).to(DEVICE)
    if way == "compile":
        calculator = PotentialCalculator(model, DEVICE, compile=True)
    else:
        export(model, path := tmp_path / f"model{way}")
        calculator = PotentialCalculator(path, DEVICE)
    for atoms in emt_frames(3):
        expected = PotentialCalculator(model, "cpu").get_forces(atoms)
        torch.testing.assert_close(calculator.get_forces(atoms), expected, atol=1e-4, rtol=1e-3)


def test_nequips_trainer(tmp_path):
    import ase.io

    ase.io.write(tmp_path / "frames.xyz", molecule_frames(25))
    command = [sys.executable, "-m", "nequip.scripts.train", "-cp", ROOT / "examples"]
    command += ["-cn", "nequip", "hydra.run.dir=out", f"+trainer.accelerator={DEVICE}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    saved = torch.load(tmp_path / "out/last.ckpt", weights_only=False)["optimizer_states"][0]
    assert {(x["steps"], x["skipped"]) for x in saved["param_groups"]} == {(40, 0)}
    assert {x["momentum_0"].device.type for x in saved["state"].values()} == {DEVICE}


def test_the_gpus_choices_on_the_cpu(monkeypatch):
    exact, model = zoo(torch.float64), zoo()
    run(exact, Muon(exact), range(3))
    monkeypatch.setattr(clustering, "CPU_COSTS", clustering.GPU_COSTS)
    monkeypatch.setattr(newton_schulz, "has_native_bfloat16", lambda device: True)
    run(model, Muon(model), range(3))
    assert_similar_change(weights(model), weights(exact), 0.1)


@pytest.mark.parametrize("cls", [Auto, SOAP])
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 0.1), (torch.float64, 1e-6)])
def test_the_refresh_for_a_gpu_gives_the_cpus_steps(cls, dtype, share, monkeypatch):
    expected, model = zoo(dtype), zoo(dtype)
    run(expected, cls(expected, compile=False), range(12))
    monkeypatch.setattr(eigenbasis, "HOUSEHOLDER", ())
    run(model, cls(model, compile=False), range(12))
    assert_similar_change(weights(model), weights(expected), share)


@pytest.mark.parametrize("make", [Auto, SOAP])
@pytest.mark.parametrize("householder", [(), ("cpu",)])
def test_bases_stay_orthonormal_in_float32(make, householder, monkeypatch):
    monkeypatch.setattr(eigenbasis, "HOUSEHOLDER", householder)
    layer = torch.nn.Linear(24, 48, bias=False).to(DEVICE)
    optimizer = make(layer, lr=0.05, compile=False)
    optimizer.param_groups[0]["refresh"] = 1
    # Gradients of low rank, whose singular values span six decades and whose directions wander.
    left, right = (torch.randn(n, 6) * torch.logspace(0, -3, 6) for n in (48, 24))
    for _ in range(2000):
        left += 0.02 * left.abs() * torch.randn(48, 6)
        layer.weight.grad = (left @ torch.randn(6, 6) @ right.T).to(DEVICE)
        optimizer.step()
    for key in "left_basis_0", "right_basis_0":
        (basis,) = optimizer.state[layer.weight][key].cpu().double()
        assert (basis.T @ basis - torch.eye(len(basis))).abs().max() < 2e-6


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
@pytest.mark.parametrize("is_captured", [False, True])
def test_a_fake_gpu_is_never_read_and_gets_no_more_kernels_for_more_blocks(
    cls, is_captured, monkeypatch
):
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
            optimizer.found_inf, optimizer.grad_scale = torch.empty(2, device="cuda").unbind()
            with Count() as count, monkeypatch.context() as patch:
                patch.setattr(stepper, "is_capturing", lambda: is_captured)
                optimizer.step()
        counts.append([name for name in count.names if name != "device.default"])
    assert counts[0] == counts[1] and "bmm.default" in counts[0]
    assert ("linalg_cholesky_ex.default" in counts[0]) == (cls is not Muon)
    assert not any(x in name for name in counts[0] for x in ("local_scalar", "_qr", "index_add"))


def test_the_errors_of_a_batch_are_summed_without_a_wait():
    from mlip_muon.data import Dataset, statistics
    from mlip_muon.potential import ModelConfig, Potential
    from mlip_muon.training.metrics import error_sums

    dataset = Dataset(emt_frames(3), 4.0)
    graph, labels = dataset.batch([0, 1, 2])
    prediction = Potential(ModelConfig(4.0, width=2), *statistics(dataset)).eval()(graph)
    on_meta = (x._make(y.to("meta") for y in x) for x in (prediction, graph, labels))
    assert error_sums([tuple(on_meta)] * 2).is_meta  # reading a value back would raise
