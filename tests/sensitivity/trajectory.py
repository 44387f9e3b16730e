"""A short run with `keep`, from made-up structures on. A change of the method shows in it."""

import torch

from mlip_muon import Auto, remember
from tests.optim.reference import run, weights
from tests.sensitivity.pairs import ELEMENTS, Pairs, moved


def trajectory():
    """The change of the weights, on fixed gradients. They go far enough to be pulled back."""
    model = moved(Pairs().double(), 0.3)
    start, keep = weights(model), remember(model, model, elements=ELEMENTS)
    run(model, Auto(model, 10.0, pretrained=True, keep=keep), range(20))
    return torch.cat([(x - start[name]).flatten() for name, x in weights(model).items()])
