import pytest
import torch
from torch import nn

from mlip_muon import SOAP, Muon, param_groups
from tests.optim.reference import (
    Count,
    assert_same,
    run,
    set_gradients,
    through_a_file,
    weights,
    zoo,
)


def test_every_group_follows_the_rates_worked_by_hand():
    """With lr 1/2 and anneal 4 they are 1/2, then 1/2 / (1 + 1), then 1/2 / (1 + 1 + 1/4)."""
    model, other = zoo(torch.float64), zoo(torch.float64)
    run(model, SOAP(model, lr=0.5, anneal=4, weight_decay=0.1), range(3))
    by_hand = SOAP(other, anneal=0, weight_decay=0.1)
    for seed, rate in enumerate([1 / 2, 1 / 4, 2 / 9]):
        for group in by_hand.param_groups:
            group["lr"] = rate
        run(other, by_hand, [seed])
    torch.testing.assert_close(weights(model), weights(other))


@pytest.mark.parametrize("lr", [0.1, 0.9])
def test_steps_shrink_as_the_cube_root_of_the_rate_over_time(lr):
    """dS/dt = (lr / (1 + S))² gives (1 + S)³ = 1 + 3 lr² t."""
    layer = nn.Linear(2, 2, bias=False).double()
    optimizer = SOAP(layer, lr=lr)
    run(layer, optimizer, range(200))
    before = layer.weight.detach().clone()
    run(layer, optimizer, [200])
    size = (layer.weight - before).square().mean().sqrt().item()
    assert size == pytest.approx(0.2 * lr / (1 + 3 * lr**2 * 200) ** (1 / 3), rel=0.01)
    assert optimizer.param_groups[0]["lr"] == lr  # schedulers that build on it must find it


@pytest.mark.parametrize("in_groups", [False, True])
@pytest.mark.parametrize("adam", [{"lr": 0.06}, {"anneal": 0}])
def test_the_rest_can_keep_a_rate_of_its_own(adam, in_groups):
    model, other = zoo(torch.float64), zoo(torch.float64)
    optimizer = (
        SOAP(param_groups(model, adam=adam), 0.4) if in_groups else SOAP(model, 0.4, adam=adam)
    )
    run(model, optimizer, range(5))
    plain = torch.optim.AdamW(other.parameters(), 0.06, (0.9, 0.99), weight_decay=0)
    run(other, plain, range(5))
    torch.testing.assert_close(model.embedding.weight, other.embedding.weight)


def test_a_rate_in_a_tensor_is_not_read_back_and_resumes():
    model, other, floats = zoo(), zoo(), zoo()
    optimizer, resumed = (SOAP(x, lr=torch.tensor(0.5)) for x in (model, other))
    run(model, optimizer, range(3))
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    set_gradients(model, 3)
    with Count() as count:
        optimizer.step()
    assert not any("local_scalar" in name for name in count.names)
    run(other, resumed, [3])
    assert_same(weights(other), weights(model))
    run(floats, SOAP(floats, lr=0.5), range(4))
    torch.testing.assert_close(weights(floats), weights(model))


def test_a_bad_value_is_refused_at_any_time_and_muon_has_no_such_option():
    model = zoo()
    with pytest.raises(ValueError, match="anneal of the optimizer"):
        SOAP(model, anneal=-1)
    with pytest.raises(ValueError, match="'anneal' is not an option"):
        Muon(model, adam={"anneal": 1})
    optimizer, before = SOAP(model), weights(model)
    optimizer.param_groups[-1]["anneal"] = float("nan")
    with pytest.raises(ValueError, match="anneal of group 2"):
        run(model, optimizer, [0])
    assert_same(weights(model), before)


def test_a_skipped_step_does_not_anneal_and_the_rate_in_use_can_be_read():
    model, other = zoo(), zoo()
    optimizer = SOAP(model, lr=0.5, anneal=4)
    assert optimizer.rates_in_use == pytest.approx([0.5, 0.075, 0.075])
    for seed, rate in enumerate([1 / 2, 1 / 4, 2 / 9]):
        run(model, optimizer, [seed])
        optimizer.step(skip=True)
        assert optimizer.rates_in_use == pytest.approx([rate, 0.15 * rate, 0.15 * rate])
    run(other, SOAP(other, lr=0.5, anneal=4), range(3))
    assert_same(weights(model), weights(other))
