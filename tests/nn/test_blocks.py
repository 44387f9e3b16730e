import copy
import io
import pickle

import pytest
import torch
from e3nn import nn as e3nn_nn
from e3nn import o3
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mlip_muon.nn import EdgeMLP, IrrepsLinear
from mlip_muon.nn.linear import ElementLinear

irreps = st.lists(
    st.tuples(st.integers(1, 4), st.sampled_from(["0e", "0o", "1o", "2e"])), min_size=1, max_size=4
).map(o3.Irreps)
BLOCKS = [
    lambda: IrrepsLinear("3x0e+2x1o", "4x0e+1x1o+1x2e", biases=True),
    lambda: EdgeMLP([9, 5, 4]),
]


@given(irreps, irreps, st.booleans())
def test_linear_stands_in_for_e3nns(irreps_in, irreps_out, biases):
    biases &= "0e" in irreps_in  # e3nn fails on a bias that is added to nothing
    theirs = o3.Linear(irreps_in, irreps_out, biases=biases)
    ours = IrrepsLinear(irreps_in, irreps_out, biases=biases)
    torch.testing.assert_close(ours.output_mask, theirs.output_mask)
    for p in theirs.parameters():
        nn.init.normal_(p)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    for batch in (), (5,), (2, 3):
        x = torch.randn(*batch, irreps_in.dim)
        torch.testing.assert_close(ours(x), theirs(x))
    assert ours.weight_index_slices == [
        e for e in theirs.weight_index_slices if len(e.shape_2D) == 2
    ]


def test_linear_with_zero_multiplicity_and_no_rows():
    ours, theirs = (cls("0x0e+2x1o", "3x1o+0x0e") for cls in (IrrepsLinear, o3.Linear))
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(4, 6)
    torch.testing.assert_close(ours(x), theirs(x))
    assert ours(x[:0]).shape == (0, 9)


def test_edge_mlp_equals_e3nns_network():
    ours, theirs = EdgeMLP([4, 8, 3]), e3nn_nn.FullyConnectedNet([4, 8, 3], nn.functional.silu)
    for entry, layer in zip(ours.weight_index_slices, theirs, strict=True):
        layer.weight.data = ours.weight.data[entry.slice_1D].view(entry.shape_2D)
    x = torch.randn(6, 4)
    torch.testing.assert_close(ours(x), theirs(x), rtol=5e-3, atol=1e-5)  # e3nn samples its gain


@pytest.mark.parametrize("elements", [2, 89])
def test_element_linear_equals_e3nns_tensor_product(elements):
    ours = ElementLinear([4, 3], elements, [5, 2])
    theirs = o3.FullyConnectedTensorProduct("4x0e+3x1o", f"{elements}x0e", "5x0e+2x1o")
    theirs.weight.data = ours.weight.data * elements**0.5  # e3nn's fan-in counts the elements
    x, one_hot = [torch.randn(6, 1, 4), torch.randn(6, 3, 3)], torch.eye(elements)[[0, -1, 1] * 2]

    def flat(parts):
        return torch.cat([part.mT.flatten(1) for part in parts], 1)

    torch.testing.assert_close(flat(ours(x, one_hot)), theirs(flat(x), one_hot))


@pytest.mark.parametrize("build", BLOCKS)
def test_slices_cover_the_weight_and_survive_copies(build):
    block = build()
    slices, file = block.weight_index_slices, io.BytesIO()
    positions = torch.arange(len(block.weight))
    assert torch.equal(
        torch.cat([positions[e.slice_1D].view(e.shape_2D).flatten() for e in slices]), positions
    )
    torch.save(slices, file)
    file.seek(0)
    for found in (
        torch.load(file, weights_only=True),
        copy.deepcopy(slices),
        pickle.loads(pickle.dumps(block)).weight_index_slices,
    ):
        assert [(e.slice_1D, e.shape_2D) for e in found] == slices


@pytest.mark.parametrize("build", BLOCKS)
def test_scripted_compiled_and_differentiated_twice(build):
    block, x = build(), torch.randn(7, 9)
    for other in torch.jit.script(block), torch.compile(block, fullgraph=True):
        torch.testing.assert_close(other(x), block(x))
    block.double()
    inputs = x[:2].double().requires_grad_(), block.weight.detach().requires_grad_()
    assert torch.autograd.gradgradcheck(
        lambda x, w: torch.func.functional_call(block, {"weight": w}, x), inputs
    )


@pytest.mark.parametrize("build", BLOCKS)
def test_nequip_reads_the_slices(build):
    groups = pytest.importorskip("nequip.model").MuonParamGroups
    block = build()
    model = nn.ModuleDict({"layer": nn.ModuleDict({"conv": nn.ModuleDict({"linear": block})})})
    found = groups(model, {}, {})[0]["e3nn_reshaping"][0]
    assert [(slice(*where), shape) for where, shape in found] == block.weight_index_slices


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="biases"):
        IrrepsLinear("1o", "1o", biases=[True])
    with pytest.raises(ValueError, match="widths"):
        EdgeMLP([4])
