"""Auto's work on matrices: torch's operators against a plain version, and the C++ kernel."""

from functools import cache, partial
from pathlib import Path

import pytest
import torch
from e3nn import o3
from torch import nn
from torch._dynamo.utils import counters

from benchmarks.fingerprint import trajectory
from mlip_muon import Auto, compiler
from mlip_muon.nn.linear import ElementLinear
from mlip_muon.optim.rules.auto import kernel
from mlip_muon.optim.rules.auto.matrices import Coefficients
from tests.optim.reference import Count, set_gradients, weights, zoo


def network(dtype):
    """With padding, tiles, sides of odd length, many elements, and a block of pieces with a gap."""
    model = zoo()
    model.elements = range(50, 70)
    model["pieces"] = o3.Linear("9x0e+8x0e", "10x0e+3x0e", instructions=[(0, 0), (1, 0), (1, 1)])
    layers = nn.Linear(37, 150), nn.Linear(32, 48), nn.Linear(30, 45), ElementLinear([16], 20, [24])
    return model.update(dict(zip("abcd", layers, strict=True))) or model.to(dtype)


def changes(dtype, steps, **options):
    model = network(dtype)
    optimizer, start = Auto(model, **options), weights(model)
    for step in range(steps):
        set_gradients(model, step, 1e3 if step == 8 else 1e-4)
        model.d.weight.grad.view(16, 20, 24)[:, step % 3 :: 3] = 0
        model.b.weight.grad = None if step == 3 else model.b.weight.grad
        optimizer.step(skip=step == 6)
    found = {name: (x - start[name]).double() for name, x in weights(model).items()}
    return found, optimizer


def error(found, expected):
    return max((found[name] - x).norm() / x.norm() for name, x in expected.items())


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.parametrize("threads", [1, 2])
def test_it_takes_the_same_steps(pretrained, threads):
    expected, _ = changes(torch.float64, 14, pretrained=pretrained, compile=False)
    torch.set_num_threads(threads)
    try:
        found, _ = changes(torch.float64, 14, pretrained=pretrained)
    finally:
        torch.set_num_threads(1)
    assert error(found, expected) < 1e-7


@pytest.mark.parametrize("is_trained", [False, True])
def test_it_takes_the_same_steps_through_spikes_and_a_new_task(is_trained):
    expected, found = (trajectory(partial(Auto, compile=x), is_trained) for x in (False, None))
    assert (found - expected).norm() < 1e-8 * expected.norm()


@pytest.mark.parametrize("compile", [False, None])
def test_the_work_on_matrices_equals_a_version_in_no_basis(compile):
    """Three elements of 5 × 6, with coefficients that are drawn, since no rule is tested here."""
    layer = ElementLinear([6], 3, [5]).double()
    (optimizer := Auto(layer, compile=compile)).update_sizes()
    ((_, driver),) = optimizer._binding.stepper.drivers
    work, view = driver.rule.matrices, driver.views[0].view(6, 3, 5).permute(1, 2, 0)
    bases = [torch.eye(n).double() for n in (5, 6)]
    covariances, second, first = [0 * x for x in bases], 0 * view[0], 0 * view
    for step in range(12):
        active = (torch.arange(3) != step % 4).double()
        gain, share, factors = torch.rand(3, 3).double() * active
        memory, damping = 0.1 + 0.5 * torch.rand(2, 3).double()
        grad = view.copy_(torch.randn(3, 5, 6) * active.view(3, 1, 1)).clone()
        held, norms = work.read(driver.vector)
        held, found = work.direction(held, Coefficients(active, gain, share, memory, damping))
        work.write(held, factors, [None], driver.vector)
        work.refresh(torch.ones(()).double())

        torch.testing.assert_close(norms, grad.norm(dim=(1, 2)))
        (left, right), grad, share = bases, grad * gain.view(3, 1, 1), share.view(3, 1, 1)
        batch = grad[active > 0]
        second += memory.min() * ((left.T @ batch @ right).square().mean(0) - second)
        for axis, x in enumerate([batch @ right, batch.mT @ left]):
            variance = second.sum(axis)
            x = x / (variance / variance.max() + 1e-6).sqrt()
            covariances[axis] += memory.min() * ((x @ x.mT).mean(0) - covariances[axis])
        divisor = (second.sqrt() + damping.mean() * second.max().sqrt()) ** 1.4
        last = left @ (left.T @ first @ right / divisor) @ right.T
        first = first + share * (grad - first)
        ahead = left.T @ (first + share * (grad - first)) @ right / divisor * active.view(3, 1, 1)
        expected = ahead.norm(dim=(1, 2)), ahead.abs().amax((1, 2)), (grad * last).sum((1, 2))
        torch.testing.assert_close(tuple(found), expected)
        torch.testing.assert_close(view, factors.view(3, 1, 1) * (left @ ahead @ right.T))
        for axis in 0, 1:
            values = (bases[axis].T @ covariances[axis] @ bases[axis]).diag()
            order = values.argsort(descending=True)
            shifted = covariances[axis] @ bases[axis] + 1e-5 * values.max() * bases[axis]
            bases[axis] = torch.linalg.qr(shifted[:, order]).Q
            second = second.index_select(axis, order)


def test_its_bases_stay_orthogonal_on_ill_conditioned_statistics():
    torch.manual_seed(0)
    layer = nn.Linear(40, 24, bias=False)
    optimizer, mixing = Auto(layer), torch.randn(40, 40)
    for _ in range(3000):
        layer.weight.grad = (torch.randn(24, 40) * torch.logspace(0, -5, 40)) @ mixing
        optimizer.step()
    for side in "left", "right":
        basis = optimizer.state[layer.weight][f"{side}_basis_0"][0].double()
        assert torch.linalg.matrix_norm(basis.T @ basis - torch.eye(len(basis)), 2) < 1e-5


def test_in_float32_it_rounds_no_worse():
    """The first step has no basis yet. Later, rounding picks those that no gradient has reached."""
    for steps, least in (1, 1e-4), (14, 0):
        exact, _ = changes(torch.float64, steps)
        plain, fused = (changes(torch.float32, steps, compile=x)[0] for x in (False, None))
        assert error(fused, exact) < max(least, 2 * error(plain, exact))


@pytest.mark.parametrize("compile", [None, True])
def test_it_is_the_default_and_needs_no_graph_and_no_product_of_torchs(compile):
    counters.clear()
    _, optimizer = changes(torch.float32, 2, compile=compile)
    with Count() as count:
        optimizer.step()
    assert not counters["stats"] and not any("bmm" in x or "_qr" in x for x in count.names)
    assert "Step: a C++ kernel" in str(optimizer.plan)
    assert "Step: torch's operators" in str(Auto(zoo(), compile=False).plan)


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CXX", "no-such-compiler", "was not found"),
        ("CXX", "false", "false failed"),
        ("TORCHINDUCTOR_CACHE_DIR", f"{__file__}/cache", "TORCHINDUCTOR_CACHE_DIR"),
    ],
)
def test_without_it_torchs_operators_run_and_one_line_says_so(
    variable, value, words, monkeypatch, caplog
):
    expected, _ = changes(torch.float32, 2, compile=False)
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(kernel, "_library", cache(kernel._library.__wrapped__))
    found, optimizer = changes(torch.float32, 2)
    assert error(found, expected) == 0 and "Step: torch's operators" in str(optimizer.plan)
    (line,) = caplog.text.splitlines()
    assert words in line


def test_a_library_that_a_killed_build_left_empty_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    source = 'extern "C" int answer() { return 42; }'
    with monkeypatch.context() as patch:  # a process never loads one path twice
        patch.setattr(compiler.ctypes, "CDLL", lambda path: Path(path).stat())
        compiler.load_library(source)
    (library,) = tmp_path.iterdir()
    library.write_bytes(b"")
    assert compiler.load_library(source).answer() == 42
