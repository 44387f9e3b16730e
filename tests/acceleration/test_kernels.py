"""The kernels and the stand-ins, against e3nn and plain torch."""

import random

import pytest
import torch
from e3nn import o3

from mlip_muon.acceleration.features import flat
from mlip_muon.acceleration.graph import Edges, edges_of, tiles_of
from mlip_muon.acceleration.layer import Unsupported
from mlip_muon.acceleration.nodes import Linear, SelfConnection
from mlip_muon.acceleration.products import Convolution
from mlip_muon.kernels import polynomial
from mlip_muon.kernels.polynomial import Monomial
from tests.acceleration.same import assert_close


@pytest.fixture(autouse=True)
def _threads():
    yield
    torch.set_num_threads(1)


def to_second_order(function, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    output = function(*leaves)
    first = torch.autograd.grad(output.sin().sum(), leaves, create_graph=True)
    return [output, *first, *torch.autograd.grad(sum(x.sin().sum() for x in first), leaves)]


def any_product(rng):
    """Any widths, both parities, repeated irreps, and paths in any order that may share outputs."""
    inputs = [
        (rng.choice([1, 3, 8, 20, 32]), (rng.randrange(3), rng.choice([1, -1]))) for _ in "abc"
    ]
    inputs, harmonics = o3.Irreps(inputs), o3.Irreps.spherical_harmonics(rng.randrange(1, 4))
    allowed = [
        (i, j, (width, ir))
        for i, (width, a) in enumerate(inputs)
        for j, (_, b) in enumerate(harmonics)
        for ir in a * b
    ]
    chosen = rng.sample(allowed, min(5, len(allowed)))
    outputs = list(dict.fromkeys(x[2] for x in chosen))
    rng.shuffle(outputs)
    paths = [(i, j, outputs.index(x), "uvu", True, rng.uniform(0.5, 2)) for i, j, x in chosen]
    return o3.TensorProduct(inputs, harmonics, outputs, paths, shared_weights=False)


@pytest.mark.parametrize("seed", range(6))
def test_any_convolution_equals_e3nns_to_second_order(seed):
    dtype, tolerance = [(torch.float64, 1e-12), (torch.float32, 3e-5)][seed % 2]
    torch.set_default_dtype(dtype)
    theirs = any_product(random.Random(seed))
    ours = Convolution(theirs, dtype)
    for threads, both_ways, count in (1, False, 40), (2, True, 40), (3, False, 70), (2, True, 0):
        torch.set_num_threads(threads)
        atoms = torch.randint(9, (count, 2))
        sizes = (
            (9, theirs.irreps_in1.dim),
            (count, theirs.irreps_in2.dim),
            (count, theirs.weight_numel),
        )
        inputs = [0.3 * torch.randn(size) for size in sizes]

        def fused(x, y, w, atoms=atoms, both_ways=both_ways):
            return flat(ours(x, Edges(atoms, y, None, both_ways), w))

        def plain(x, y, w, atoms=atoms, both_ways=both_ways):
            if both_ways:
                atoms, w = torch.cat([atoms, atoms.flip(1)]), w.repeat(2, 1)
                y = torch.cat([y, y @ theirs.irreps_in2.D_from_matrix(-torch.eye(3)).round()])
            messages = theirs(x[atoms[:, 1]], y, w)
            return x.new_zeros(9, theirs.irreps_out.dim).index_add(0, atoms[:, 0], messages)

        with torch.jit.optimized_execution(False):
            assert_close(*(to_second_order(f, *inputs) for f in (fused, plain)), tolerance)
        assert torch.equal(fused(*inputs), fused(*inputs))


def test_a_kernel_refuses_what_it_would_misread():
    theirs = any_product(random.Random(1))
    ours, x = Convolution(theirs, torch.float32), torch.ones(2, theirs.irreps_in1.dim)
    y, w = torch.ones(1, theirs.irreps_in2.dim), torch.ones(1, theirs.weight_numel)
    with pytest.raises(IndexError, match="outside the 2"):
        ours(x, Edges(torch.tensor([[0, 2]]), y, None, False), w)
    with pytest.raises(ValueError, match="shapes"):
        ours(x, Edges(torch.tensor([[0, 1]]), y, None, False), w[:, 1:])
    with pytest.raises(Unsupported, match="uvu"):
        Convolution(o3.FullyConnectedTensorProduct("0e", "0e", "0e"), torch.float32)


@pytest.mark.parametrize(("width", "degree", "threads"), [(16, 4, 2), (5, 1, 1)])
def test_polynomials_equal_plain_products_to_second_order(width, degree, threads):
    torch.set_num_threads(threads)
    rng, sizes = random.Random(0), [1, 3]
    factors = (tuple(rng.choices(range(4), k=rng.randint(1, degree))) for _ in range(30))
    terms = sorted(Monomial(k := rng.randrange(2), rng.randrange(sizes[k]), x) for x in factors)
    key = polynomial.build(terms, 4, sizes, width, torch.float64)
    kinds = torch.tensor([2, 0, 0, 0, 2, 0, 1, 0, 0])
    tiles = tiles_of(torch.eye(3).double()[kinds], kinds)

    def fused(x, coefficients):
        return torch.cat(polynomial.evaluate(key, tiles.atoms, x, tiles.own(coefficients)), 1)

    def plain(x, coefficients):
        values = (
            torch.stack([x[:, term.factors].prod(1) for term in terms], 1) * coefficients[kinds]
        )
        places = torch.tensor([term.output + term.component for term in terms])
        return torch.zeros_like(x).index_add(1, places, values)

    inputs = 0.5 * torch.randn(9, 4, width).double(), torch.randn(3, 30, width).double()
    assert_close(*(to_second_order(f, *inputs) for f in (fused, plain)), 1e-11)


def test_a_linear_map_joins_repeated_irreps_and_fills_what_nothing_feeds():
    theirs = o3.Linear("2x0e+3x0e+2x1o+1x0e+2x1e", "1x0e+4x0e+3x1o+2x2e+0x1e+2x1o")
    x = torch.randn(4, theirs.irreps_in.dim)
    found = Linear(theirs, torch.float32)(theirs, x)
    torch.testing.assert_close(flat(found), theirs(x))
    torch.testing.assert_close(found.div(2), theirs(x) / 2)  # as any other method of a tensor


@pytest.mark.parametrize("is_one_hot", [True, False])
def test_a_self_connection_holds_even_where_kinds_do_not_decide_the_attributes(is_one_hot):
    theirs = o3.FullyConnectedTensorProduct("4x0e+3x1o+2x1e", "3x0e", "5x0e+2x1o+2x2e")
    x, kinds = torch.randn(30, theirs.irreps_in1.dim), torch.randint(3, (30,))
    attributes = torch.eye(3)[kinds] if is_one_hot else torch.randn(30, 3)
    tiles = tiles_of(attributes, kinds)
    assert (len(tiles.atoms) < 10) == is_one_hot
    found = SelfConnection(theirs, torch.float32)(theirs, x, tiles)
    torch.testing.assert_close(flat(found), theirs(x, attributes))


def test_edges_are_paired_only_where_each_has_its_reverse():
    vectors = torch.tensor([[1.0, 0, 0], [2, 0, 0], [0, 1, 1], [0, -1, 1]]).repeat(2, 1)
    vectors[4:] *= -1
    atoms = torch.tensor([[0, 0], [0, 0], [0, 1], [0, 1], [0, 0], [0, 0], [1, 0], [1, 0]])
    lengths, odd = vectors.norm(dim=1, keepdim=True), torch.ones(3, dtype=torch.bool)

    def count(atoms=atoms, vectors=vectors, radial=lengths):
        return len(edges_of(atoms, vectors / lengths[: len(atoms)], radial, None, odd).atoms)

    assert count() == 4
    assert count(atoms[:7], vectors[:7], lengths[:7]) == 7
    assert count(radial=lengths + atoms[:, :1]) == 8  # the sender's element counts, say
    vectors[7] = torch.tensor([1.0, 0, -1])  # as long, but another image
    assert count() == 8
