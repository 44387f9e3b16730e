import pytest
import torch
from e3nn import o3

from mlip_muon.nn.angular import SphericalHarmonics
from mlip_muon.nn.convolution import Convolution


def test_harmonics_equal_e3nns():
    directions = torch.nn.functional.normalize(torch.randn(20, 3, dtype=torch.float64), dim=1)
    expected = o3.spherical_harmonics(list(range(7)), directions, True, "component")
    torch.testing.assert_close(SphericalHarmonics(6)(directions), expected)


def inputs_of(convolution, pairs=11, atoms=5):
    l_in, l_edge, _ = convolution.degrees
    shapes = [(atoms, 2 * k + 1, convolution.width) for k in range(l_in + 1)]
    shapes += [(pairs, (l_edge + 1) ** 2), (pairs, len(convolution.paths) * convolution.width)]
    tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    tensors[-2][:, 0] = 1
    return torch.randint(atoms, (pairs, 2)), tensors


def test_it_equals_e3nns_tensor_product():
    ours = Convolution(3, (2, 2, 2))
    pairs, (*features, _, weights) = inputs_of(ours)
    vectors = torch.randn(len(pairs), 3, dtype=torch.float64)
    harmonics = o3.spherical_harmonics([0, 1, 2], torch.cat([vectors, -vectors]), True, "component")
    outputs = [(3, (l3, (-1) ** l3)) for *_, l3 in ours.paths]
    paths = [(l1, l2, k, "uvu", True) for k, (l1, l2, _) in enumerate(ours.paths)]
    theirs = o3.TensorProduct(
        "3x0e+3x1o+3x2e", "0e+1o+2e", outputs, paths, shared_weights=False
    ).double()

    def flat(parts):
        return torch.cat([part.mT.flatten(1) for part in parts], 1)

    messages = theirs(flat(features)[pairs.flip(1).T.flatten()], harmonics, weights.repeat(2, 1))
    expected = messages.new_zeros(5, messages.shape[1]).index_add(0, pairs.T.flatten(), messages)
    found = flat(ours(features, harmonics[: len(pairs)], weights, pairs))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("width", "degrees", "threads"), [(8, (2, 2, 2), 2), (3, (1, 1, 0), 1)])
def test_the_kernel_equals_the_portable_path_to_second_order(width, degrees, threads):
    convolution = Convolution(width, degrees)
    pairs, tensors = inputs_of(convolution)
    tensors[-2] = tensors[-2][:, 1:].clone()
    results = []
    torch.set_num_threads(threads)
    for _ in range(2):
        *features, harmonics, weights = leaves = [x.clone().requires_grad_() for x in tensors]
        outputs = convolution(
            features, torch.nn.functional.pad(harmonics, (1, 0), value=1), weights, pairs
        )
        first = torch.autograd.grad(sum(x.sin().sum() for x in outputs), leaves, create_graph=True)
        results.append(
            [outputs, first, torch.autograd.grad(sum(x.sin().sum() for x in first), leaves)]
        )
        convolution.fuse(torch.float64)
    torch.set_num_threads(1)
    torch.testing.assert_close(*results)
    with pytest.raises(TypeError, match="float64"):
        convolution([x.float() for x in features], harmonics.float(), weights.float(), pairs)
