"""From the spread of an atom's force over the draws to the size of its error."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

POWERS = np.linspace(0.5, 1.2, 8)
PRIOR_ATOMS = 10  # an element with fewer takes mostly the factor of all
TINY = 1e-7  # eV/Å: symmetry can make both spread and error zero
LIMIT = 3.0  # times the greatest bar on the calibration's frames


class Measured(NamedTuple):
    """What is known of a frame's atoms without labels. Each is [atoms]."""

    numbers: np.ndarray
    spreads: np.ndarray  # of the force over the draws
    distances: np.ndarray  # from the training frames' surroundings, which end at about 1
    added: np.ndarray  # eV/Å: the size of the force that does not come from the network

    @property
    def growth(self) -> np.ndarray:
        """Of the error over what the spread says. The slope is what melts and antisites showed."""
        return (3 * self.distances - 1).clip(min=1)


class Calibration(NamedTuple):
    """Inside the range of the validation frames, a bar is a power of the spread.

    Beyond it they are proportional, so that a flat fit cannot hide a structure that is far out.
    """

    curve: np.ndarray  # [2]: the spread at which that range ends, and the power
    factors: np.ndarray  # [atomic numbers] in eV/Å
    quantiles: np.ndarray  # [101] of the error over the bar

    def bars(self, spreads: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        end, power = self.curve
        x = (spreads + TINY) / end
        return self.factors[numbers] * np.where(x < 1, x**power, x)


def fit(spreads: np.ndarray, numbers: np.ndarray, errors: np.ndarray, frames: int) -> Calibration:
    """Of [atoms] in so many frames. A common element's mean bar is its mean error."""
    end, errors, size = np.quantile(spreads, 0.95) + TINY, errors + TINY, len(chemical_symbols)

    def totals(values: np.ndarray) -> np.ndarray:
        return np.bincount(numbers, values, size) + PRIOR_ATOMS * values.mean()

    def with_power(power: float) -> Calibration:
        shape = Calibration(np.array([end, power]), np.ones(size), np.empty(0))
        return shape._replace(factors=totals(errors) / totals(shape.bars(spreads, numbers)))

    def deviance(candidate: Calibration) -> float:
        """Poisson's, which the factors above minimise, and which errors of zero do not sway."""
        bars = candidate.bars(spreads, numbers)
        return float((bars - errors * np.log(bars)).sum())

    best = min(map(with_power, POWERS), key=deviance)
    ratios = errors / best.bars(spreads, numbers)
    # Conformal prediction raises the level by 1 / n for n independent errors. A frame's atoms err
    # together, so it is taken for two.
    levels = (np.linspace(0, 1, 101) * (1 + 0.5 / frames)).clip(max=1)
    return best._replace(quantiles=np.quantile(ratios, levels))


def fit_frames(
    frames: Sequence[Measured], errors: Sequence[np.ndarray], validating: int
) -> Calibration:
    """The first so many frames did not train, and the others did.

    Those others show the kinds of frame that a few validation frames miss. Their errors are too
    low, so they are first raised to the validation frames' level.
    """
    numbers, spreads, *_ = joined = Measured(*map(np.concatenate, zip(*frames, strict=True)))
    found = np.concatenate(errors) / joined.growth
    held = sum(map(len, errors[:validating]))
    if held < len(found):
        trained = fit(spreads[held:], numbers[held:], found[held:], len(frames) - validating)
        expected, prior = trained.bars(spreads[:held], numbers[:held]), found[held:].mean() + TINY
        found[held:] *= max((found[:held].sum() + prior) / (expected.sum() + prior), 1)
    return fit(spreads, numbers, found, validating)


def least_bar(distances: np.ndarray, limit: float) -> np.ndarray:
    """[atoms] in eV/Å. It reaches the `limit` at a distance of 2, where 1 is the data's edge.

    Such an atom's energy is a guess even where symmetry makes its force right.
    """
    return limit * (2 * distances - 3).clip(0, 1.5)
