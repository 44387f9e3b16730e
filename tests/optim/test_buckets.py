import itertools
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mlip_muon import SOAP, make_plan
from mlip_muon.nn import EdgeMLP, IrrepsLinear
from mlip_muon.nn.linear import ElementLinear
from mlip_muon.optim.rules import eigenbasis
from mlip_muon.optim.stepping import buckets, clustering
from mlip_muon.optim.stepping.flat import Flat
from mlip_muon.optim.structure.blocks import matrices
from mlip_muon.optim.structure.tiles import tiles
from tests.optim.reference import Count, assert_same, run


@given(
    st.lists(st.integers(2, 12), min_size=4, max_size=12),
    st.sampled_from([1, 4, 16]),
    st.booleans(),
    st.booleans(),
)
def test_gathering_and_scattering_lose_nothing(widths, unit, odd, tiled):
    a, b, c, d, *_ = widths = [unit * width for width in widths]
    modules = [
        EdgeMLP(widths),
        nn.Linear(a, b, bias=False),
        IrrepsLinear(f"{a}x0e+{b}x0e", f"{c}x0e+{d}x0e"),
        ElementLinear([c], 3, [d]),
        nn.Linear(a + odd, b + odd, bias=False),
    ]
    params = [module.weight.detach().flatten() for module in modules]
    plan = list(make_plan(nn.ModuleList(modules), include="3"))
    parts = [[y for x in matrices(e.blocks) for y in tiles(x, (32, 16))] for e in plan]
    parts = parts if tiled else [matrices(entry.blocks) for entry in plan]
    places = Flat(params, parts)
    layout = buckets.Buckets(places, lambda size: None, by_element=False)
    assert odd or places.lanes[-1].run >= (min(unit, 16) if tiled else unit)
    flat = places.load(params)
    batches, back = layout.gather(flat), torch.zeros_like(flat)
    for batch, bucket in zip(batches, layout.buckets, strict=True):
        for member in bucket.members:
            blocks = params[member.parameter][member.matrix.positions()]
            blocks = blocks.mT if blocks.shape[1] > blocks.shape[2] else blocks
            assert_same(batch[member.rows, 0, : member.size[0], : member.size[1]], blocks)
    layout.scatter(batches, torch.ones(sum(map(len, batches))), back)
    assert_same(back, flat)
    assert sum(batch.count_nonzero() for batch in batches) == flat.count_nonzero()
    sparse = flat * (torch.rand(len(flat)) < 0.01)
    expected = [batch.ne(0).any((1, 2, 3)).float() for batch in layout.gather(sparse)]
    assert_same(layout.is_nonzero(sparse), torch.cat(expected))


def test_an_odd_block_shortens_only_its_own_runs_and_nothing_is_added_atomically(monkeypatch):
    monkeypatch.setattr(eigenbasis, "HOUSEHOLDER", ())  # as on a GPU
    model = nn.ModuleList([nn.Linear(33, 65), nn.Linear(128, 128), nn.Linear(32, 64)])
    optimizer = SOAP(model)
    run(model, optimizer, [0])
    entries = [entry for entry in optimizer.plan if entry.blocks]
    lanes = Flat([x.weight for x in model], [matrices(x.blocks) for x in entries]).lanes
    assert [(x.run, x.stop - x.start - x.run) for x in lanes] == [(32, 128**2 + 2048), (1, 33 * 65)]
    with Count() as count:
        optimizer.step()
    assert not any(word in name for name in count.names for word in ("index_add", "scatter", "_qr"))


@pytest.mark.parametrize("costs", [clustering.CPU_COSTS, clustering.GPU_COSTS])
def test_buckets_are_few_and_not_mostly_padding(costs):
    sizes = Counter(itertools.combinations([8, 16, 32, 64, 96, 128, 320, 512], 2))
    assert len(clustering.cluster(sizes, costs, lambda size: None)) <= costs.most
    lopsided = Counter({(8, 8): 5000, (128, 128): 1})
    assert len(clustering.cluster(lopsided, costs, lambda size: None)) == 2
