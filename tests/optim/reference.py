"""Plain, per-block versions of the rules, and a model with one parameter of each kind."""

import copy
import io

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mlip_muon.nn import EdgeMLP, IrrepsLinear
from mlip_muon.nn.linear import ElementLinear
from mlip_muon.optim.rules.newton_schulz import schedule


def zoo(dtype=torch.float32, elements=3):
    torch.manual_seed(0)
    modules = {
        "embedding": nn.Embedding(elements, 6),
        "linear": IrrepsLinear("6x0e+4x1o", "9x0e+3x1o", biases=True),
        "radial": EdgeMLP([4, 8, 20]),
        "skip": ElementLinear([6], elements, [5]),
        "dense": nn.Linear(5, 7),
        "norm": nn.LayerNorm(7),
        "readout": nn.Linear(7, 1),
    }
    return nn.ModuleDict(modules).to(dtype)


def zoo_blocks(tensors):
    """(input, output) views of the zoo's matrices, cut by hand."""
    linear, radial = tensors["linear.weight"], tensors["radial.weight"]
    return [
        linear[:54].view(6, 9),
        linear[54:].view(4, 3),
        radial[:32].view(4, 8),
        radial[32:].view(8, 20),
        tensors["dense.weight"].T,
    ]


def set_gradients(model, seed, scale=1.0):
    generator = torch.Generator().manual_seed(seed)
    for p in model.parameters():
        p.grad = (scale * torch.randn(p.shape, generator=generator, dtype=torch.float64)).to(p)


def run(model, optimizer, seeds):
    for seed in seeds:
        set_gradients(model, seed)
        optimizer.step()


def weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters()}


def snapshot(model, optimizer):
    return weights(model), copy.deepcopy(optimizer.state_dict()["state"])


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_similar_change(found, expected, share):
    """Of each weight since the zoo was made. Steps are far smaller than the weights."""
    for name, start in weights(zoo()).items():
        change = expected[name].cpu() - start
        assert (found[name].cpu() - start - change).norm() <= share * change.norm(), name


def assert_like_change(start, found, expected, factor=2.2):
    """For a state of an older recipe, whose warm-up from scratch was twice as long."""
    for name, after in expected.items():
        ours, theirs = ((x - start[name]).flatten().double() for x in (found[name], after))
        assert ours @ theirs >= 0.95 * ours.norm() * theirs.norm(), name
        assert theirs.norm() / factor <= ours.norm() <= theirs.norm() * factor, name


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def newton_schulz(matrix, coefficients="polar_express", steps=5):
    x = matrix / matrix.norm()
    for a, b, c in schedule(coefficients, steps):
        gram = x @ x.T
        x = a * x + b * gram @ x + c * gram @ gram @ x
    return x


def muon(weight, grads, lr, momentum, nesterov, average, dampening=0.0, weight_decay=0.0):
    buffer = torch.zeros_like(weight)
    for grad in grads:
        buffer = momentum * buffer + (1 - momentum if average else 1 - dampening) * grad
        ahead = momentum * buffer + (1 - momentum if average else 1) * grad
        update = newton_schulz(ahead if nesterov else buffer) * 0.2 * max(weight.shape) ** 0.5
        weight = weight * (1 - lr * weight_decay) - lr * update
    return weight
