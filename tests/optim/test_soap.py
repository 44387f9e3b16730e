import pytest
import torch
from torch import nn

from mlip_muon import SOAP
from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.stepping import clustering
from tests.optim import reference
from tests.optim.reference import assert_same, run, set_gradients, weights, zoo, zoo_blocks

OPTIONS = {"lr": 0.05, "momentum": 0.8, "beta2": 0.7, "eps": 1e-4, "refresh": 3}
PAPER = {"power": 0.5, "momentum_warmup": 0, "anneal": 0}


def soap(
    weight,
    grads,
    max_side,
    orthogonalize,
    power,
    momentum_warmup,
    anneal,
    lr,
    momentum,
    beta2,
    eps,
    refresh,
):
    """One block, unpadded, in the orientation in which it is stored."""
    bases = [torch.eye(n, dtype=weight.dtype) for n in weight.shape]
    covariances = [0 * basis for basis in bases]
    first, second, rates = 0 * weight, 0 * weight, []
    for step, grad in enumerate(grads):
        left, right = bases
        beta1 = min(momentum, (step + 1) / (step + 1 + momentum_warmup))
        first = beta1 * first + (1 - beta1) * grad
        second = beta2 * second + (1 - beta2) * (left.T @ grad @ right) ** 2
        ahead = left.T @ (beta1 * first + (1 - beta1) * grad) @ right
        update = (
            left @ (ahead / (second.sqrt() + eps * second.max().sqrt()) ** (2 * power)) @ right.T
        )
        update = reference.newton_schulz(update) if orthogonalize else update
        rates.append(lr / (1 + anneal * sum(rate**2 for rate in rates)))
        weight = weight - rates[-1] * 0.2 * update / update.square().mean().sqrt()
        for axis, g in enumerate([grad, grad.T]):
            covariances[axis] = covariance = beta2 * covariances[axis] + (1 - beta2) * g @ g.T
            if len(g) <= max_side and (step < refresh or step % refresh == 0):
                values = (bases[axis].T @ covariance @ bases[axis]).diag()
                order = values.argsort(descending=True)
                shifted = covariance @ bases[axis] + 1e-5 * values.max() * bases[axis]
                bases[axis] = torch.linalg.qr(shifted[:, order]).Q
                second = second.index_select(axis, order)
    return weight


@pytest.mark.parametrize("orthogonalize", [False, True])
@pytest.mark.parametrize("max_side", [1, 8, 99])
@pytest.mark.parametrize("variant", [PAPER, {"power": 0.7, "momentum_warmup": 1.5, "anneal": 90}])
def test_it_equals_the_per_block_version(max_side, orthogonalize, variant):
    model = zoo(torch.float64)
    optimizer = SOAP(model, max_side=max_side, orthogonalize=orthogonalize, **variant, **OPTIONS)
    start, history = zoo_blocks(weights(model)), []
    for seed in range(8):
        run(model, optimizer, [seed])
        history.append(zoo_blocks({name: p.grad for name, p in model.named_parameters()}))
    expected = [
        soap(w, g, max_side, orthogonalize, **variant, **OPTIONS)
        for w, *g in zip(start, *history, strict=True)
    ]
    torch.testing.assert_close(zoo_blocks(weights(model)), expected, atol=1e-6, rtol=0)


def test_a_constant_gradient_is_followed_along_its_polar_factor():
    """In its own singular basis the gradient is diagonal, and Adam makes each entry ±1."""
    layer = nn.Linear(4, 6, bias=False).double()
    u, _, vt = torch.linalg.svd(torch.randn(6, 4, dtype=torch.float64), full_matrices=False)
    layer.weight.grad = u * torch.tensor([8, 4, 2, 1]) @ vt
    optimizer = SOAP(layer, lr=1.0, beta2=0.5, refresh=1, **PAPER)
    for _ in range(80):
        before = layer.weight.clone()
        optimizer.step()
    torch.testing.assert_close(before - layer.weight, 0.2 * 6**0.5 * u @ vt, atol=1e-3, rtol=0)


def test_the_state_moves_between_bucketings(monkeypatch):
    model, other = zoo(torch.float64), zoo(torch.float64)
    optimizer = SOAP(model, **OPTIONS)
    run(model, optimizer, range(4))
    monkeypatch.setattr(clustering, "CPU_COSTS", clustering.CostModel(0, 99))
    other.load_state_dict(model.state_dict())
    resumed = SOAP(other)
    resumed.load_state_dict(optimizer.state_dict())
    run(model, optimizer, range(4, 9))
    run(other, resumed, range(4, 9))
    torch.testing.assert_close(weights(other), weights(model))


@pytest.mark.parametrize("scale", [1e-8, 1e8])
@pytest.mark.parametrize("power", [0.65, 1.0])
def test_the_scale_of_the_loss_does_not_matter(scale, power):
    models = zoo(torch.float64), zoo(torch.float64)
    for model, factor in zip(models, [1, scale], strict=True):
        optimizer = SOAP(model, power=power, **OPTIONS)
        for seed in range(6):
            set_gradients(model, seed, factor)
            optimizer.step()
    torch.testing.assert_close(*(zoo_blocks(weights(model)) for model in models))


def test_the_highest_power_of_the_least_eps_stays_finite():
    model = zoo()
    run(model, SOAP(model, power=1.0, eps=1e-40), range(4))
    assert all(p.isfinite().all() for p in model.parameters())


def test_a_long_side_takes_no_square_of_memory():
    layer = nn.Linear(16, 5000, bias=False)
    optimizer = SOAP(layer)
    run(layer, optimizer, [0])
    assert sum(x.numel() for x in optimizer.state[layer.weight].values()) == 2 * 80000 + 2 * 16**2


def test_a_gradient_whose_square_overflows_is_skipped():
    model = zoo()
    optimizer, before = SOAP(model), weights(model)
    set_gradients(model, 0, 1e25)
    optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_same(weights(model), before)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float64, 1e-9)])
@pytest.mark.parametrize("rank", [0, 1, 5, 128])
def test_a_refresh_equals_householders_qr_at_any_rank(dtype, error, rank):
    x = torch.randn(4, 128, rank, dtype=dtype) * torch.logspace(0, -4, rank, dtype=dtype)
    covariance = x @ x.mT
    shifted = covariance / (covariance.diagonal(0, 1, 2).amax(1).view(-1, 1, 1) + 1e-30)
    shifted += eigenbasis.SHIFT * torch.eye(128)
    found, is_sound = eigenbasis.orthonormalize(shifted)
    overlap = found.double().mT @ torch.linalg.qr(shifted.double()).Q
    assert is_sound.all() and (overlap.abs() - torch.eye(128)).abs().max() < 10 * error


def test_a_refresh_that_fails_keeps_the_basis(monkeypatch):
    monkeypatch.setattr(eigenbasis, "HOUSEHOLDER", ())
    basis = torch.eye(2).repeat(2, 1, 1)
    covariance = torch.tensor([[[1, 0], [0, -eigenbasis.SHIFT]], [[2, 1], [1, 2]]])
    found, _ = eigenbasis.iterate(covariance, basis, 1)
    assert_same(found[0], basis[0])
    assert found[1, 1, 0] == pytest.approx(5**-0.5, rel=1e-4)


def test_a_spike_steers_no_later_steps():
    """Unclipped, it would outweigh the next 500 gradients in the momentum."""
    layer = torch.nn.Linear(6, 6, bias=False)
    optimizer, usual, spike = SOAP(layer, 0.01), *torch.randn(2, 6, 6)
    for step in range(130):
        before = layer.weight.detach().clone()
        layer.weight.grad = 1e6 * spike if step == 100 else usual + 0.1 * torch.randn(6, 6)
        optimizer.step()
    momentum = optimizer.state[layer.weight]["momentum_buffer"]
    assert torch.cosine_similarity(momentum.flatten(), usual.flatten(), 0) > 0.9
    assert ((before - layer.weight) * usual).sum() > 0
