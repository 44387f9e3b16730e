"""What Auto reads from the weights at its first step. Every tensor is [matrices]."""

import torch
from torch import Tensor

from mlip_muon.optim.rules.auto.recipes import AutoOptions, Recipe

FEW_ENTRIES = 16  # fewer say little of how they were drawn
NEVER_A_TILE = 64  # inputs; a side that is cut gives longer pieces
MOST_TILES = 8


def size_of_a_block(rms: Tensor, options: AutoOptions) -> Tensor:
    """One that starts at zero is taken to become as large as the model's others."""
    return torch.where(_is_small(rms, options), options.typical_size, rms)


def size_of_a_vector(rms: Tensor, entries: Tensor, options: AutoOptions) -> Tensor:
    """A bias may start anywhere near zero, and a shift at 1000 eV. Neither tells how far it must
    move, which is as far as a gain of 1 does, or as the matrices do.
    """
    low, high = sorted((1.0, options.typical_size))
    is_telling = (entries >= FEW_ENTRIES) & ~_is_small(rms, options)
    return torch.where(is_telling, rms, rms.clamp(min=low)).clamp(max=high)


def _is_small(rms: Tensor, options: AutoOptions) -> Tensor:
    return rms <= options.constants.zero * options.typical_size


def is_untrained(rms: Tensor, peak: Tensor, inputs: Tensor, entries: Tensor) -> Tensor:
    """Whether it is all zeros, or looks as `nn.Linear` draws one: evenly within ±1/√inputs.

    Under 1 in 500 such draws do not, and training soon carries an entry past the bound. A matrix
    that is merely small may have been trained to be. A tile has a share of its layer's inputs.
    """
    tiles = ((1 + 2e-6) / (peak.square() * inputs)).floor().clamp(1, MOST_TILES)
    inputs = torch.where(inputs > NEVER_A_TILE, inputs * tiles, inputs)
    rms, peak = rms * inputs.sqrt(), peak * inputs.sqrt()
    fills_the_range = (1 - 7 / entries <= peak) & (peak <= 1 + 1e-6) & (entries >= FEW_ENTRIES)
    return (peak == 0) | (fills_the_range & ((rms - 3**-0.5).abs() < entries.rsqrt()))


def squared_steps_of_new(recipe: Recipe) -> float:
    """The S below 0 at which a step is `new_step`."""
    return (recipe.step / recipe.new_step - 1) / recipe.anneal if recipe.new_step else 0.0
