"""The tensor product on edges, channel by channel, summed over each atom's neighbours."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mlip_muon.kernels import operator
from mlip_muon.kernels.operator import Shape, Signature, array, constants


class Path(NamedTuple):
    """One of e3nn's "uvu" paths. The paths' weights follow one another, in their order."""

    source: tuple[int, int]  # which input, and its first channel
    target: tuple[int, int]  # which output, and its first channel
    harmonic: int  # the first
    width: int
    table: Tensor  # [2 l1 + 1, 2 l2 + 1, 2 l3 + 1]


def nonzero(table: Tensor) -> Tensor:
    """Where a coefficient is more than a rounding error of zero."""
    return table.abs() > 4 * torch.finfo(table.dtype).eps * table.abs().max()


def _table(table: Tensor) -> str:
    terms = nonzero(table).permute(2, 0, 1).nonzero().tolist() or [[0, 0, 0]]
    entries = list(dict.fromkeys((out, i) for out, i, _ in terms))
    sizes = {"IN": table.shape[0], "OUT": table.shape[2], "ODD": table.shape[1] // 2 % 2}
    values = table.tolist()
    return (
        constants(sizes | {"ENTRIES": len(entries), "TERMS": len(terms)})
        + array("Entry", "entries", entries)
        + array("Term", "terms", [(entries.index((m, i)), j, values[i][j][m]) for m, i, j in terms])
    )


def build(
    paths: Sequence[Path],
    inputs: Sequence[Shape],
    harmonics: int,
    outputs: Sequence[Shape],
    dtype: torch.dtype,
) -> str:
    """The key of a kernel for `convolve`. A shape is (2l + 1, channels)."""
    tables: dict[str, int] = {}  # paths that differ in parity alone share their code
    calls, weights = [], 0
    for (source, start), (target, end), harmonic, width, table in paths:
        number = tables.setdefault(_table(table), len(tables))
        calls.append(
            f"path<Table{number}, {width}, {inputs[source][1]}, {outputs[target][1]}>"
            f"(edge, {{{source}, {start}}}, {{{target}, {end}}}, {harmonic}, {weights});\n"
        )
        weights += width
    text = constants({"HARMONICS": harmonics, "WEIGHTS": weights})
    text += "".join(f"struct Table{k} {{\n{table}}};\n" for table, k in tables.items())
    text += f"template <int Order> void paths(const Edge<Order>& edge) {{\n{''.join(calls)}}}\n"
    signature = Signature(inputs, [(harmonics,), (weights,)], outputs, dtype)
    return operator.build("convolution", text, signature, min(x.width for x in paths))


def convolve(
    key: str,
    edges: Tensor,
    features: Sequence[Tensor],
    harmonics: Tensor,
    weights: Tensor,
    both_ways: bool,
) -> list[Tensor]:
    """Features in and out are [atoms, 2l + 1, channels] for each irrep.

    `edges` is [edges, 2], as (receiver, sender), and `harmonics` and `weights` have a row for each.
    With `both_ways`, an edge also stands for its reverse, which has the same weights, and the
    harmonics of the opposite direction.
    """
    return operator.call(key, edges, [*features, harmonics, weights], both_ways)
