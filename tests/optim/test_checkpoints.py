"""The state as `torch.distributed.checkpoint` passes it on."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from mlip_muon import Muon
from tests.optim.reference import assert_same, run, snapshot, through_a_file, zoo
from tests.optim.test_edits import FROZEN, frozen

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


@pytest.mark.parametrize(("flat", "names"), [(False, []), (True, []), (False, FROZEN[1])])
def test_it_continues_bit_for_bit(make, flat, names, tmp_path):
    model, other = (frozen(names, torch.float32) for _ in range(2))
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    optimizer, resumed = make(model), make(other, lr=0.7)
    run(model, optimizer, range(4))
    optimizer.step(skip=True)
    dcp.save(get_optimizer_state_dict(model, optimizer, options=options), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(other, resumed, options=options)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, resumed, state, options=options)
    other.load_state_dict(model.state_dict())
    run(model, optimizer, range(4, 15))
    run(other, resumed, range(4, 15))
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))
    assert resumed.skipped_steps == 1 and resumed.rates_in_use == optimizer.rates_in_use


def test_groups_in_nequips_form_continue(tmp_path):
    def build():
        layer = zoo().radial
        slices = {0: layer.weight_index_slices}
        return layer, Muon([{"params": [layer.weight], "use_muon": True, "e3nn_reshaping": slices}])

    first, second = build(), build()
    run(*first, range(2))
    dcp.save(get_optimizer_state_dict(*first), checkpoint_id=tmp_path)
    dcp.load(state := get_optimizer_state_dict(*second), checkpoint_id=tmp_path)
    set_optimizer_state_dict(*second, state)
    assert_same(snapshot(*second)[1], snapshot(*first)[1])


def test_stored_groups_hold_plain_values_and_their_versions(make):
    model = zoo()
    optimizer = make(model)
    run(model, optimizer, range(2))
    for key, words in ("format", "newer release"), ("routing", "newer release"):
        saved = through_a_file(optimizer.state_dict())
        assert saved.keys() == {"state", "param_groups"}
        values = [x for group in saved["param_groups"] for x in group.values()]
        assert not any(isinstance(x, torch.Tensor) for x in values)
        saved["param_groups"][0][key] += 1
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(saved)
