import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mlip_muon import Muon, orthogonalize, param_groups
from mlip_muon.nn import IrrepsLinear
from mlip_muon.optim.rules import newton_schulz
from mlip_muon.optim.stepping import clustering
from tests.optim import reference
from tests.optim.reference import assert_same, run, set_gradients, weights, zoo, zoo_blocks


def polar(matrix):
    u, _, vt = torch.linalg.svd(matrix, full_matrices=False)
    return u @ vt


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 99))
def test_enough_steps_give_the_polar_factor(rows, cols, seed):
    torch.manual_seed(seed)
    x = torch.randn(2, 3, rows, cols, dtype=torch.float64)
    torch.testing.assert_close(orthogonalize(x, steps=16), polar(x), atol=1e-9, rtol=0)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(32, 32), (32, 400), (200, 24)])
@pytest.mark.parametrize("smallest", [0.5, 1e-2, 3e-3])
def test_singular_values_are_nearer_1_than_nequips(shape, smallest, precision):
    muon = pytest.importorskip("nequip.train.muon")
    u, _, vt = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    x = u * torch.logspace(0, torch.tensor(smallest).log10(), min(shape)) @ vt
    ours = torch.linalg.svdvals(orthogonalize(x, precision=precision)) - 1
    theirs = torch.linalg.svdvals(muon.zeropower_via_newtonschulz5(x, 5).float()) - 1
    assert ours.abs().max() < min(0.2, theirs.abs().max())
    assert ours.norm() < theirs.norm()


@pytest.mark.parametrize("shape", [(16, 16), (16, 200)])
def test_low_rank_and_zero_stay_so(shape):
    x = torch.randn(shape[0], 2) @ torch.randn(2, shape[1])
    values = torch.linalg.svdvals(orthogonalize(x, precision="float32"))
    assert values[1] > 0.8 and values[0] < 1.15 and values[2] < 1e-3
    assert_same(orthogonalize(torch.zeros(shape)), torch.zeros(shape))


@pytest.mark.parametrize("scale", [1e-30, 1e-15, 1e15, 1e30])
def test_the_size_of_the_gradient_does_not_matter(scale):
    models = zoo(), zoo()
    for model, size in zip(models, [1.0, scale], strict=True):
        optimizer = Muon(model, precision="float32")
        for seed in range(2):
            set_gradients(model, seed, size)
            optimizer.step()
    torch.testing.assert_close(*(zoo_blocks(weights(m)) for m in models), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bad", [{"steps": 0}, {"coefficients": "x"}, {"precision": "half"}])
def test_orthogonalize_checks_its_input(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        orthogonalize(torch.eye(2), **bad)
    with pytest.raises(ValueError, match="matrices"):
        orthogonalize(torch.ones(3))


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize(("average", "dampening"), [(True, 0.0), (False, 0.0), (False, 0.3)])
@pytest.mark.parametrize(
    "costs", [clustering.CPU_COSTS, clustering.GPU_COSTS, clustering.CostModel(0, 9)]
)
def test_it_equals_per_block_muon_and_torch_adamw(monkeypatch, costs, nesterov, average, dampening):
    monkeypatch.setattr(clustering, "CPU_COSTS", costs)
    options = {"lr": 0.05, "momentum": 0.8, "weight_decay": 0.1, "nesterov": nesterov}
    options |= {"average": average, "dampening": dampening}
    model, other = zoo(torch.float64), zoo(torch.float64)
    optimizer = Muon(model, adam={"lr_ratio": 0.5, "betas": (0.8, 0.9)}, **options)
    decayed = [other.embedding.weight, other.skip.weight, other.readout.weight]
    spared = [other.linear.bias, other.dense.bias, *other.norm.parameters(), other.readout.bias]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": spared, "weight_decay": 0}]
    adamw = torch.optim.AdamW(groups, lr=0.025, betas=(0.8, 0.9))
    start, history = zoo_blocks(weights(model)), []
    for seed in range(4):
        run(model, optimizer, [seed])
        run(other, adamw, [seed])
        history.append(zoo_blocks({name: p.grad for name, p in model.named_parameters()}))
    expected = [
        reference.muon(w, grads, **options) for w, *grads in zip(start, *history, strict=True)
    ]
    torch.testing.assert_close(zoo_blocks(weights(model)), expected, atol=1e-10, rtol=0)
    ours = [p for group in optimizer.param_groups[1:] for p in group["params"]]
    torch.testing.assert_close(ours, decayed + spared, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 0.0, "dampening": 0.5},
        {"momentum": 0.9, "nesterov": True},
        {"momentum": 0.9, "dampening": 0.3},
    ],
)
def test_sgd_equals_torchs(options):
    model, other = zoo(torch.float64), zoo(torch.float64)
    options = options | {"lr": 0.02, "weight_decay": 0.1}
    optimizer = Muon(model, adam={"rule": "sgd", **options})
    set_gradients(model, 9, torch.nan)  # the first step that counts is the first that is taken
    optimizer.step()
    run(model, optimizer, range(4))
    run(other, torch.optim.SGD([other.embedding.weight], **options), range(4))
    torch.testing.assert_close(model.embedding.weight, other.embedding.weight, atol=1e-12, rtol=0)


def test_amsgrad_and_a_transposed_gradient_equal_torchs():
    model, other = zoo(torch.float64), zoo(torch.float64)
    options = {"lr": 0.02, "amsgrad": True, "betas": (0.5, 0.5), "weight_decay": 0.0}
    optimizers = Muon(model, adam=options), torch.optim.AdamW([other.embedding.weight], **options)
    for scale in 1.0, 0.1, 0.01:
        grad = scale * torch.randn(6, 3, dtype=torch.float64).T
        for each, optimizer in zip((model, other), optimizers, strict=True):
            each.embedding.weight.grad = grad
            optimizer.step()
    torch.testing.assert_close(model.embedding.weight, other.embedding.weight)


def test_it_equals_torchs_muon():
    ours, theirs = (zoo().dense for _ in range(2))
    options = {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.1}
    run(ours, Muon(ours, coefficients="jordan", scale="original", **options), range(3))
    run(theirs, torch.optim.Muon([theirs.weight], **options), range(3))
    torch.testing.assert_close(ours.weight, theirs.weight, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("scale", "factor"),
    [("adam", 0.2 * 12**0.5), ("original", 2), ("spectral", 2), ("nequip", 1), ("none", 1)],
)
def test_the_scale_does_not_depend_on_storage(scale, factor):
    grad = torch.randn(3, 12, dtype=torch.float64)
    for module in nn.Linear(3, 12, bias=False), IrrepsLinear("3x0e", "12x0e"):
        weight, stored = module.double().weight, isinstance(module, nn.Linear)
        nn.init.zeros_(weight)
        weight.grad = grad.T.clone() if stored else grad.flatten()
        Muon(module, lr=1.0, ns_steps=12, scale=scale).step()
        torch.testing.assert_close(
            weight.T if stored else weight.view(3, 12), -factor * polar(grad)
        )


def test_precision_follows_the_device(monkeypatch):
    cpu, choose = torch.device("cpu"), newton_schulz.working_dtype
    for native, dtype in (True, torch.bfloat16), (False, torch.float32):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda n=native: {"avx512_bf16": n})
        assert choose("auto", torch.float32, cpu) == dtype
        assert choose("auto", torch.float64, cpu) == torch.float64


def test_autocast_does_not_reach_the_step():
    models = zoo(), zoo()
    for model, enabled in zip(models, [False, True], strict=True):
        with torch.autocast("cpu", enabled=enabled):
            run(model, Muon(model, precision="float32"), [0])
    assert_same(*map(weights, models))


def test_one_cycle_moves_the_momentum_of_both_rules():
    model, other = zoo(torch.float64), zoo(torch.float64)
    ours = Muon(model, adam={"lr": 0.1, "betas": (0.9, 0.99)})
    theirs = torch.optim.AdamW([other.embedding.weight], betas=(0.9, 0.99), weight_decay=0)
    for each, optimizer in (model, ours), (other, theirs):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for seed in range(4):
            run(each, optimizer, [seed])
            scheduler.step()
    assert ours.param_groups[0]["momentum"] == theirs.param_groups[0]["betas"][0] != 0.9
    torch.testing.assert_close(model.embedding.weight, other.embedding.weight)


def test_the_state_is_no_larger_than_adamws():
    model, sizes = zoo(), []
    for optimizer in Muon(model), torch.optim.AdamW(model.parameters()):
        run(model, optimizer, [0])
        stores = [x.untyped_storage() for s in optimizer.state.values() for x in s.values()]
        sizes.append(sum({s.data_ptr(): s.nbytes() for s in stores}.values()))
    assert sizes[0] < sizes[1]


def test_a_changed_option_takes_effect():
    model, other = zoo(), zoo()
    optimizer = Muon(model)
    optimizer.step()
    optimizer.param_groups[0]["ns_steps"] = 2
    run(model, optimizer, [0])
    run(other, Muon(param_groups(other, muon={"ns_steps": 2})), [0])
    assert_same(weights(model), weights(other))
