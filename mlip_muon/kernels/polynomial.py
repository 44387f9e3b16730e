"""Sparse polynomials of each atom's features, channel by channel: MACE's symmetric contraction."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.kernels import operator
from mlip_muon.kernels.operator import Signature, array, constants


class Monomial(NamedTuple):
    output: int
    component: int  # of that output
    factors: tuple[int, ...]  # components of the input; at least one


def build(
    monomials: Sequence[Monomial],
    components: int,
    outputs: list[int],
    width: int,
    dtype: torch.dtype,
) -> str:
    """The key of a kernel for `evaluate`. Neighbours that differ in the last factor share work."""
    factors = max(1, *(len(x.factors) - 1 for x in monomials))
    groups, end = [], 0
    for (output, component, first), alike in groupby(monomials, lambda x: (*x[:2], x[2][:-1])):
        end += len(list(alike))
        groups.append((output, component, end, *first, *[components] * (factors - len(first))))
    sizes = {"WIDTH": width, "COMPONENTS": components, "FACTORS": factors, "TERMS": end}
    text = constants(sizes) + array("Group<FACTORS>", "groups", groups)
    text += array("Term", "terms", [x.factors[-1:] for x in monomials])
    text += array("Size", "outputs", [(x,) for x in outputs])
    signature = Signature(
        [(components, width)], [(end, width)], [(x, width) for x in outputs], dtype
    )
    return operator.build("polynomial", text, signature, width)


def evaluate(key: str, atoms: Tensor, features: Tensor, coefficients: Tensor) -> list[Tensor]:
    """[atoms, components, channels] in, and for each output.

    A row of `atoms` lists those that share a row of `coefficients`, which is [rows, monomials,
    channels]. Each atom is in one row, whose last atom may be repeated to fill it.
    """
    return operator.call(key, atoms, [features, coefficients])
