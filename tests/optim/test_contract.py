"""What every rule guarantees."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.optim import lr_scheduler

from mlip_muon import param_groups
from mlip_muon.nn import IrrepsLinear
from mlip_muon.optim import _torch
from mlip_muon.optim.rules.auto import kernel
from tests.optim.reference import (
    Count,
    assert_same,
    assert_similar_change,
    run,
    set_gradients,
    snapshot,
    through_a_file,
    weights,
    zoo,
)


def test_it_fits_a_function(make):
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 3))
    x = torch.randn(64, 4)
    y = torch.tanh(x @ torch.randn(4, 3))
    optimizer = make(model, lr=1.0 if make.is_auto else 0.05, weight_decay=0.0)

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - y).square().mean()
        loss.backward()
        return loss

    losses = [optimizer.step(closure).item() for _ in range(100)]
    assert losses[-1] < 0.05 * losses[0]


@pytest.mark.parametrize("name", ["linear.weight", "linear.bias", "embedding.weight"])
def test_a_parameter_without_gradient_is_left_alone(make, name):
    model = zoo()
    optimizer, idle = make(model), model.get_parameter(name)
    run(model, optimizer, range(2))
    before = idle.clone(), copy.deepcopy(optimizer.state[idle])
    for seed in range(4):
        set_gradients(model, seed)
        idle.grad = None
        optimizer.step()
    assert idle.grad is None
    assert_same((idle, optimizer.state[idle]), before)


def test_state_appears_with_the_first_gradient(make):
    model = zoo()
    optimizer, before = make(model), weights(model)
    optimizer.step()
    assert not optimizer.state
    assert_same(weights(model), before)


def test_an_absent_element_does_not_drift(make):
    model = zoo()
    optimizer = make(param_groups(model, include=["skip"]), weight_decay=0.0)
    run(model, optimizer, range(3))
    by_element = model.skip.weight.detach().view(6, 3, 5)
    before = by_element.clone()
    for seed in range(3):
        set_gradients(model, seed)
        model.skip.weight.grad.view(6, 3, 5)[:, 1] = 0
        optimizer.step()
    assert_same(by_element[:, 1], before[:, 1])
    assert (by_element[:, 0] != before[:, 0]).all()


def test_dtypes_share_a_group(make):
    mixed, single, double = zoo(), zoo(), zoo().double()
    mixed.radial.double()
    mixed.norm.double()
    for model in mixed, single, double:
        run(model, make(model), range(1))
    for name, p in mixed.named_parameters():
        alone = (double if p.dtype == torch.float64 else single).get_parameter(name)
        torch.testing.assert_close(
            p, alone, atol=1e-10 if p.dtype == torch.float64 else 5e-3, rtol=0
        )


def test_gradients_are_not_written(make):
    model = zoo()
    set_gradients(model, 0)
    model.dense.weight.grad[0, 0] = torch.nan
    optimizer = make(model)
    for _ in range(2):
        before = [(p.grad.clone(), p.grad._version) for p in model.parameters()]
        optimizer.step()
        after = [(p.grad, p.grad._version) for p in model.parameters()]
        torch.testing.assert_close(after, before, rtol=0, atol=0, equal_nan=True)
        set_gradients(model, 1)


def test_a_zero_gradient_only_decays_and_spares_biases_and_gains(make):
    model = zoo()
    optimizer, before = make(model, lr=10.0 if make.is_auto else 0.1), weights(model)
    set_gradients(model, 0, scale=0.0)
    optimizer.step()
    torch.testing.assert_close(model.dense.weight, before["dense.weight"] * 0.99)
    assert (model.embedding.weight.abs() < before["embedding.weight"].abs()).all()
    for name in "dense.bias", "norm.weight":
        assert_same(model.get_parameter(name), before[name])
    run(model, optimizer, range(4))
    assert all(p.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["radial.weight", "norm.bias"])
@pytest.mark.parametrize("steps", [2, 3])
def test_a_bad_gradient_skips_the_whole_step(make, name, bad, steps):
    model = zoo()
    optimizer = make(model)
    run(model, optimizer, range(steps))
    before = snapshot(model, optimizer)
    model.get_parameter(name).grad[3] = bad
    optimizer.step()
    assert_same(snapshot(model, optimizer), before)
    assert optimizer.skipped_steps == 1


def test_a_bad_entry_in_a_long_gradient_is_seen(make):
    model = nn.Sequential(nn.Embedding(512, 512), nn.Linear(4, 4))
    optimizer, before = make(model), weights(model)
    set_gradients(model, 0)
    model[0].weight.grad[-1, -1] = -torch.inf
    optimizer.step()
    assert_same(weights(model), before)


@pytest.mark.parametrize("skip", [True, torch.tensor(True), torch.tensor([1.0])])
def test_the_caller_can_skip(make, skip):
    model = zoo()
    optimizer = make(model)
    run(model, optimizer, range(2))
    before = snapshot(model, optimizer)
    optimizer.step(skip=skip)
    assert_same(snapshot(model, optimizer), before)
    optimizer.step(skip=torch.tensor(False))
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("compile", [False, True])
def test_resuming_equals_not_stopping(make, compile):
    model = zoo(torch.float64)  # as in the next test, which then finds its kernels in the cache
    optimizer = make(model, compile=compile)
    run(model, optimizer, range(4))
    saved = through_a_file({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    run(model, optimizer, range(4, 9))

    other = zoo(torch.float64)
    resumed = make(other, lr=0.5, compile=compile)
    run(other, resumed, [99])  # its buffers exist, and must be overwritten where they are
    places = [x.data_ptr() for p in other.parameters() for x in resumed.state[p].values()]
    other.load_state_dict(saved["model"])
    resumed.load_state_dict(saved["optimizer"])
    assert places == [x.data_ptr() for p in other.parameters() for x in resumed.state[p].values()]
    run(other, resumed, range(4, 9))
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))


def test_one_graph_serves_every_rate_and_equals_eager(make, monkeypatch):
    monkeypatch.setattr(kernel, "DEVICES", ())  # as on a GPU
    models = zoo(torch.float64), zoo(torch.float64)
    counters.clear()
    for model, compile in zip(models, [False, True], strict=True):
        optimizer = make(model, compile=compile)
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=8)
        for seed in range(7):
            set_gradients(model, seed)
            if seed == 3:
                model.radial.weight.grad = None
            optimizer.step(skip=seed == 5)
            scheduler.step()
    assert counters["stats"]["unique_graphs"] == 1
    assert_similar_change(*map(weights, models), 1e-6)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_continues_alone(make, clone):
    model = zoo()
    optimizer = make(model)
    run(model, optimizer, range(4))
    twin = clone((model, optimizer))
    for pair in (model, optimizer), twin:
        run(*pair, range(4, 8))
    assert_same(snapshot(*twin), snapshot(model, optimizer))


def test_clearing_the_state_starts_afresh(make):
    model, fresh = zoo(), zoo()
    optimizer = make(model)
    run(model, optimizer, range(3))
    optimizer.state.clear()
    model.load_state_dict(fresh.state_dict())
    run(model, optimizer, range(5, 10))
    run(fresh, make(fresh), range(5, 10))
    assert_same(weights(model), weights(fresh))


def test_state_follows_a_model_to_another_dtype(make):
    model = zoo()
    optimizer = make(model)
    run(model, optimizer, range(2))
    before = optimizer.state[model.radial.weight][make.momentum].clone()
    model.double()
    optimizer.step(skip=True)
    assert_same(optimizer.state[model.radial.weight][make.momentum], before.double())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: m.update({"linear": IrrepsLinear("9x0e+3x1o", "6x0e+4x1o")}), "linear"),
        (lambda m: m.update({"dense": nn.Linear(7, 5)}), r"dense.weight had shape \[7, 5\]"),
        (lambda m: m.update({"radial": IrrepsLinear("12x0e", "16x0e")}), "4x8, 8x20 and has 12x16"),
        (lambda m: m.update({"other": m.pop("dense")}), "dense.weight where .* other.weight"),
        (lambda m: m.update({"dense": nn.Embedding(7, 5)}), "dense.weight was under"),
        (lambda m: m.update({"last": nn.LayerNorm(2)}), "last.weight"),
    ],
)
def test_a_state_of_another_plan_is_refused(make, change, words):
    model, other = zoo(), zoo()
    change(other)
    if make.is_auto and "was under" in words:  # an embedding is under the same rule
        words = "dense.weight where the optimizer has embedding.weight"
    source, target = make(model), make(other, lr=0.7)
    run(model, source, [0])
    run(other, target, [1])
    before = snapshot(other, target)
    with pytest.raises(ValueError, match=words):
        target.load_state_dict(source.state_dict())
    assert_same(snapshot(other, target), before)
    assert target.param_groups[0]["lr"] == 0.7


def test_foreign_newer_and_damaged_states_are_refused(make):
    model = zoo()
    optimizer = make(model)
    run(model, optimizer, [0])
    with pytest.raises(ValueError, match="another kind of optimizer"):
        optimizer.load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())
    state = through_a_file(optimizer.state_dict())
    state["state"][0][make.momentum] = torch.zeros(1)
    with pytest.raises(ValueError, match=rf"linear\.weight needs {make.momentum}"):
        optimizer.load_state_dict(state)
    state["param_groups"][0]["format"] += 1
    with pytest.raises(ValueError, match="Upgrade"):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("value", [-1.0, float("nan"), float("inf"), "0.1"])
@pytest.mark.parametrize("key", ["lr", "weight_decay", "momentum"])
def test_bad_options_are_refused_at_any_time(make, key, value):
    model = zoo()
    with pytest.raises(ValueError, match=key):
        make(model, **{key: value})
    optimizer, before = make(model), weights(model)
    optimizer.param_groups[-1][key] = value
    with pytest.raises(ValueError, match=f"{key} of group 2"):
        run(model, optimizer, [0])
    assert_same(weights(model), before)


def test_unknown_options_are_refused(make):
    with pytest.raises(ValueError, match="Did you mean 'weight_decay'"):
        make(param_groups(zoo(), muon={"weight_dekay": 0.1}))
    with pytest.raises(ValueError, match="'ns_steps' is not an option"):
        make(param_groups(zoo(), adam={"ns_steps": 3}))


def test_unsupported_parameters_are_refused_by_name(make):
    for dtype, word in (torch.complex64, "complex"), (torch.bfloat16, "bfloat16"):
        with pytest.raises(ValueError, match=f"0.weight is .*{word}"):
            make(nn.Sequential(nn.Linear(3, 3, dtype=dtype)))
    with pytest.raises(ValueError, match="table is sparse"):
        make([("table", nn.Parameter(torch.eye(3).to_sparse()))])
    model = nn.Sequential(nn.Embedding(4, 3, sparse=True), nn.Linear(3, 3))
    optimizer, before = make(model), weights(model)
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match=r"0\.weight has a sparse gradient"):
        optimizer.step()
    assert_same(weights(model), before)


SCHEDULERS = [
    lambda o: lr_scheduler.LambdaLR(o, lambda k: 0.9**k),
    lambda o: lr_scheduler.MultiplicativeLR(o, lambda k: 0.9),
    lambda o: lr_scheduler.StepLR(o, 2),
    lambda o: lr_scheduler.MultiStepLR(o, [2]),
    lambda o: lr_scheduler.ConstantLR(o, total_iters=2),
    lr_scheduler.LinearLR,
    lr_scheduler.PolynomialLR,
    lambda o: lr_scheduler.ExponentialLR(o, 0.9),
    lambda o: lr_scheduler.CosineAnnealingLR(o, 4),
    lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=10),
    lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0),
    lambda o: lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 2)]),
    lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.StepLR(o, 1)], [2]
    ),
    lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
]


@pytest.mark.parametrize("schedule", SCHEDULERS)
def test_stock_schedulers_act_as_the_same_values_set_by_hand(make, schedule):
    model, other = zoo(), zoo()
    optimizer, by_hand = make(model), make(other)
    scheduler, rates = schedule(optimizer), set()
    for seed in range(4):
        for source, target in zip(optimizer.param_groups, by_hand.param_groups, strict=True):
            target.update({k: source[k] for k in ("lr", "momentum") if k in source})
        rates.add(optimizer.param_groups[0]["lr"])
        run(model, optimizer, [seed])
        run(other, by_hand, [seed])
        scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))
    assert len(rates) > 1
    assert_same(weights(model), weights(other))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))


@pytest.mark.parametrize("rate", [lambda x: x, torch.tensor])
def test_the_rate_of_each_step_is_the_groups(make, rate):
    model = zoo()
    optimizer = make(model, lr=rate(0.1))
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda k: k == 0)
    run(model, optimizer, [0])
    scheduler.step()
    before = weights(model)
    run(model, optimizer, [1])
    assert_same(weights(model), before)


def test_scaler_clipping_and_accumulation(make):
    x, models = torch.randn(8, 5), (zoo(), zoo())
    for model, scaled in zip(models, [False, True], strict=True):
        optimizer, scaler = make(model), torch.amp.GradScaler("cpu", enabled=scaled)
        for step in range(3):
            optimizer.zero_grad()
            for half in x.chunk(2):
                scaler.scale(model.norm(model.dense(half)).pow(3).sum()).backward()
            if step == 2:
                model.dense.weight.grad[0, 0] = torch.inf
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert optimizer.skipped_steps == 1
    assert_same(*map(weights, models))
    assert not torch.equal(models[0].dense.weight, zoo().dense.weight)


def test_the_scaler_is_obeyed_on_the_device(make):
    x, model, other = torch.randn(8, 5), zoo(), zoo()
    optimizer, unscaled, scaler = make(model), make(other), torch.amp.GradScaler("cpu")
    for factor in 1, torch.inf, 1:
        model.zero_grad()
        other.zero_grad()
        scaler.scale(factor * model.dense(x).pow(3).sum()).backward()
        (factor * other.dense(x).pow(3).sum()).backward()
        may_read = make.is_auto and not optimizer.state  # its first step measures the weights
        with Count() as count:
            scaler.step(optimizer)
        assert may_read or not any("local_scalar" in name for name in count.names)
        scaler.update()
        unscaled.step()
    assert_same(snapshot(model, optimizer), snapshot(other, unscaled))
    assert optimizer.skipped_steps == 1


def test_reduced_precision_of_products_does_not_reach_the_step(make):
    class Watch(Count):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "bmm" in func.__name__:
                assert torch.backends.mkldnn.matmul.fp32_precision == "ieee"
            return func(*args, **(kwargs or {}))

    model, other = zoo(), zoo()
    run(other, make(other), range(3))
    before = torch.backends.mkldnn.matmul.fp32_precision
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    try:
        with Watch():
            run(model, make(model), range(3))
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.backends.mkldnn.matmul.fp32_precision = before
    assert_same(weights(model), weights(other))


@pytest.mark.parametrize("is_inherited", [True, False])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_precision_stays_at_the_level_where_it_was_set(is_inherited, device):
    """NequIP's `TF32Scheduler` turns TF32 on and off at the top."""
    products = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    where, before = torch.backends if is_inherited else products, products.fp32_precision
    try:
        products.fp32_precision, where.fp32_precision = "none", "tf32"
        with _torch.full_precision(torch.device(device)):
            assert products.fp32_precision == "ieee"
        assert products.fp32_precision == "tf32"
        torch.backends.fp32_precision = "ieee"
        assert products.fp32_precision == ("tf32" if where is products else "ieee")
    finally:
        torch.backends.fp32_precision, products.fp32_precision = "none", before


def test_add_param_group(make):
    model, alone = zoo(), zoo()
    optimizer = make(model.radial)
    run(model, optimizer, [0])
    kept = copy.deepcopy(optimizer.state[model.radial.weight])
    optimizer.add_param_group({"params": model.dense.parameters(), "lr": 0.04})
    optimizer.step(skip=True)
    assert_same(optimizer.state[model.radial.weight], kept)
    run(model, optimizer, [1])
    run(alone, make(alone.dense, lr=0.04), [1])
    torch.testing.assert_close(model.dense.weight, alone.dense.weight)
    with pytest.raises(ValueError, match="already in another group"):
        optimizer.add_param_group({"params": [model.norm.bias, model.dense.weight]})
    assert len(optimizer.param_groups) == 3


def test_operations_do_not_grow_with_blocks_and_read_nothing_back(make):
    counts = []
    for copies in 2, 20:
        model = nn.ModuleList(zoo() for _ in range(copies))
        optimizer = make(model)
        run(model, optimizer, range(4))
        with Count() as count:
            optimizer.step()
        counts.append(count.names)
    assert counts[0] == counts[1]
    assert not any("local_scalar" in name for name in counts[0])


def test_update_sizes(make):
    model = zoo()
    optimizer, before = make(model, weight_decay=0.0), weights(model)
    run(model, optimizer, [0])
    now = model.radial.weight.detach()
    parts = zip((now - before["radial.weight"]).split([32, 160]), now.split([32, 160]), strict=True)
    expected = torch.stack([change.norm() / weight.norm() for change, weight in parts])
    torch.testing.assert_close(optimizer.update_sizes()["radial.weight"], expected)
