"""What a model's weights say of themselves: how large they are, and whether they are trained."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from mlip_muon.optim import _torch
from mlip_muon.optim.structure.blocks import Block

BlocksOf = Mapping[Tensor, Sequence[Block]]
ROWS = 4, 256  # fewer say nothing, and more only take longer
DEVIATIONS = 3  # by which one draw in 400 is off
MANY_ENTRIES = 512  # from which the size of a draw is sure to a tenth


def _flattened(matrices: BlocksOf) -> Iterator[tuple[Tensor, Tensor, Sequence[Block]]]:
    """With each one's values in a vector. If they are sharded, every process must ask."""
    for p, blocks in matrices.items():
        if _torch.has_values(p) and p.numel():
            yield p, _torch.whole(_torch.local(p), p).detach().reshape(-1), blocks


def sizes(matrices: BlocksOf) -> list[float]:
    """The root mean square of each parameter that is neither zero nor infinite."""
    found = (flat.square().mean().sqrt().item() for _, flat, _ in _flattened(matrices))
    return [x for x in found if 0 < x < torch.inf]


def are_trained(matrices: BlocksOf) -> bool:
    """Rows that were drawn independently are uncorrelated, and training correlates them.

    The blocks' mean deviation decides. It must be beyond chance, and more than an eighth of the
    blocks could give, so that a few designed starts are no sign.
    """
    found = [x for _, flat, blocks in _flattened(matrices) for x in _deviations(flat, blocks)]
    total = sum(min(max(x, -8), 8) for x in found)
    return abs(total) > max(2.5 * len(found) ** 0.5, len(found))


def new_layers(matrices: BlocksOf) -> set[Tensor]:
    """Those of a trained model that are still as they were drawn, such as a fresh head.

    Zeros and `nn.Linear`'s draws are unmistakable. e3nn's have uncorrelated entries of size 1, and
    so has a layer that was trained only a little, so they count only if most layers have grown.
    """
    found, tested = set(), 0
    large: dict[Tensor, bool] = {}  # of those of size 1, whether they are uncorrelated
    small: dict[Tensor, bool] = {}
    for p, flat, blocks in _flattened(matrices):
        is_large, error = len(flat) >= MANY_ENTRIES, (2 * len(flat)) ** -0.5
        if is_untrained(flat, blocks):
            found.add(p)
            continue
        tested += is_large
        if abs(flat.square().mean().sqrt() - 1) < DEVIATIONS * error:
            (large if is_large else small)[p] = all(
                abs(x) < DEVIATIONS for x in _deviations(flat, blocks)
            )
    if len(large) > tested / 4 or not any(large.values()):
        return found
    # A readout is too small to tell by itself, and comes with the rest of its head.
    is_readout = {p: all(x.shape[2] == 1 for x in matrices[p]) for p in small}
    return found | {
        p for p, is_new in (large | small).items() if is_new and is_readout.get(p, True)
    }


def is_untrained(weights: Tensor, blocks: Sequence[Block]) -> bool:
    """Whether they are all zero, or as `nn.Linear` draws them: evenly within ±1/√inputs.

    Training soon carries an entry past that bound. A small embedding or e3nn layer never began
    within it, and may lie there by chance, so few entries must also be stored as `nn.Linear`'s are.
    """
    inputs, entries = blocks[0].shape[1], weights.numel()
    x, fewest = weights.abs() * inputs**0.5, 16
    if blocks[0].strides[1:] != (1, inputs):
        fewest = MANY_ENTRIES
    peak, rms = x.max().item(), x.square().mean().sqrt().item()
    fills_the_range = entries >= fewest and 1 - 7 / entries <= peak <= 1 + 1e-6
    return peak == 0 or (fills_the_range and abs(rms - 3**-0.5) < entries**-0.5)


def _deviations(flat: Tensor, blocks: Sequence[Block]) -> Iterator[float]:
    """For each block that is large enough to tell."""
    for x in blocks:
        if (found := deviations(x.view_of(flat).flatten(0, 1).cpu())) is not None:
            yield found


def deviations(matrix: Tensor) -> float | None:
    """How far a matrix is from a random draw, in standard deviations.

    For n rows of m independent entries, m times the sum of their squared cosines is about χ², with
    n (n − 1) / 2 degrees of freedom, and the cube root of that is about normal. Tails that are
    clearly heavier than a normal distribution's add to it, since no usual draw has those.
    """
    matrix = matrix[matrix.any(1)][:, matrix.any(0)]  # padding, and masks
    rows = (matrix if len(matrix) <= matrix.shape[1] else matrix.T)[: ROWS[1]].double()
    (n, m), pairs = rows.shape, len(rows) * (len(rows) - 1) / 2
    if n < ROWS[0]:
        return None
    squares = rows[rows != 0].square()
    kurtosis = (squares.square().mean() / squares.mean().square()).item()
    tails = max((kurtosis - 3) / (24 / len(squares)) ** 0.5 - 2, 0)
    rows = torch.nn.functional.normalize(rows, eps=0)
    mean = m * (rows @ rows.T).triu(1).square().sum().item() / pairs
    if mean < 1e-6:  # an orthogonal draw, or an identity
        return 0.0
    variance = 2 / (9 * pairs)
    return (mean ** (1 / 3) - 1 + variance) / variance**0.5 + tails
