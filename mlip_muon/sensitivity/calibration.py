"""From the spread of an atom's force over the draws to the size of its error."""

from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

POWERS = np.linspace(0.5, 1.2, 8)
PRIOR_ATOMS = 10  # an element with fewer takes mostly the factor of all
TINY = 1e-7  # eV/Å: symmetry can make both spread and error zero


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
