"""Equivariant linear maps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlip_muon.nn.irreps import Irreps
from mlip_muon.nn.slices import WeightSlice, weight_slices

FEW_ELEMENTS = 8  # up to which one product for all beats a copy of its matrix for each atom


class IrrepsLinear(nn.Module):
    """Mixes the channels of equal irreps, with the weights and outputs of e3nn's `o3.Linear`.

    `biases` is one flag for all scalar outputs, or a flag for each entry of `irreps_out`.
    """

    __jit_unused_properties__ = ["weight_index_slices"]  # noqa: RUF012
    weight: Tensor
    bias: Tensor
    paths: list[tuple[int, int]]
    shapes_in: list[tuple[int, int]]
    shapes_out: list[tuple[int, int]]

    def __init__(
        self,
        irreps_in: Irreps | str,
        irreps_out: Irreps | str,
        *,
        biases: bool | Sequence[bool] = False,
    ) -> None:
        super().__init__()
        self.irreps_in, self.irreps_out = Irreps(irreps_in), Irreps(irreps_out)
        scalars = [ir.is_scalar() for _, ir in self.irreps_out]
        flags = [biases and s for s in scalars] if isinstance(biases, bool) else list(biases)
        if len(flags) != len(scalars) or any(b > s for b, s in zip(flags, scalars, strict=True)):
            raise ValueError(
                f"biases={biases} does not fit {self.irreps_out}: give one flag for each entry, "
                "true only for 0e."
            )
        self.shapes_in = [(mul, ir.dim) for mul, ir in self.irreps_in]
        self.shapes_out = [(mul, ir.dim) for mul, ir in self.irreps_out]
        self.paths = [
            (i, o)
            for i, (mul_in, ir_in) in enumerate(self.irreps_in)
            for o, (mul_out, ir_out) in enumerate(self.irreps_out)
            if ir_in == ir_out and mul_in * mul_out > 0
        ]
        self.sizes = [self.shapes_in[i][0] * self.shapes_out[o][0] for i, o in self.paths]
        fan_in = [sum(self.shapes_in[i][0] for i, k in self.paths if k == o) for _, o in self.paths]
        self.gains = [n**-0.5 for n in fan_in]
        self.bias_sizes = [mul * b for (mul, _), b in zip(self.shapes_out, flags, strict=True)]
        self.weight_numel = sum(self.sizes)

        # e3nn keeps an empty buffer in place of an absent parameter; state dicts must match.
        initial = {
            "weight": torch.randn(self.weight_numel),
            "bias": torch.zeros(sum(self.bias_sizes)),
        }
        for name, value in initial.items():
            if value.numel():
                self.register_parameter(name, nn.Parameter(value))
            else:
                self.register_buffer(name, value)
        fed = {o for _, o in self.paths}
        mask = [
            float(o in fed or flags[o])
            for o, (mul, dim) in enumerate(self.shapes_out)
            for _ in range(mul * dim)
        ]
        self.register_buffer("output_mask", torch.tensor(mask))

    @property
    def weight_index_slices(self) -> list[WeightSlice]:
        return weight_slices((self.shapes_in[i][0], self.shapes_out[o][0]) for i, o in self.paths)

    def forward(self, features: Tensor) -> Tensor:
        """[..., irreps_in.dim] -> [..., irreps_out.dim]"""
        batch = list(features.shape[:-1])
        parts = features.split([mul * dim for mul, dim in self.shapes_in], dim=-1)
        inputs = [
            parts[i].unflatten(-1, [mul, dim]).mT for i, (mul, dim) in enumerate(self.shapes_in)
        ]
        outputs = self.mix(inputs) if len(inputs) > 0 else self._start(features, batch)
        flat = [output.mT.flatten(-2) for output in outputs]
        return torch.cat(flat, dim=-1) if len(flat) > 0 else features[..., :0]

    def mix(self, inputs: list[Tensor]) -> list[Tensor]:
        """The same map on one [..., 2l + 1, channels] tensor for each irrep, with no copies."""
        outputs = self._start(inputs[0], list(inputs[0].shape[:-2]))
        is_zero = [size == 0 for size in self.bias_sizes]
        weights = self.weight.split(self.sizes)
        for k, (i, o) in enumerate(self.paths):
            matrix = weights[k].view(self.shapes_in[i][0], self.shapes_out[o][0])
            term = inputs[i] @ (matrix * self.gains[k])
            outputs[o] = term if is_zero[o] else outputs[o] + term
            is_zero[o] = False
        return outputs

    def _start(self, like: Tensor, batch: list[int]) -> list[Tensor]:
        """Each output before any input is added: its bias, or zero."""
        biases = self.bias.split(self.bias_sizes)
        return [
            (biases[o] if self.bias_sizes[o] > 0 else like.new_zeros([])).expand(batch + [dim, mul])  # noqa: RUF005
            for o, (mul, dim) in enumerate(self.shapes_out)
        ]

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out}"


class ElementLinear(nn.Module):
    """The self-connection: a linear map of each degree's channels, for each element.

    It is e3nn's `FullyConnectedTensorProduct` with a one-hot, stored (input, element, output).
    """

    def __init__(self, widths_in: list[int], elements: int, widths_out: list[int]) -> None:
        super().__init__()
        self.shapes = [(i, elements, o) for i, o in zip(widths_in, widths_out, strict=False)]
        self.sizes = [i * e * o for i, e, o in self.shapes]
        self.weight = nn.Parameter(torch.randn(sum(self.sizes)))

    def forward(self, inputs: list[Tensor], one_hot: Tensor) -> list[Tensor]:
        """[atoms, 2l + 1, channels] for each degree, and [atoms, elements]."""
        outputs = []
        weights = self.weight.split(self.sizes)
        for x, weight, (i, e, o) in zip(inputs, weights, self.shapes, strict=False):
            if e > FEW_ELEMENTS:
                own = weight.view(i, e, o).transpose(0, 1).index_select(0, one_hot.argmax(1))
                outputs.append(torch.bmm(x * i**-0.5, own))
            else:
                candidates = (x @ (weight.view(i, e * o) * i**-0.5)).unflatten(-1, (e, o))
                outputs.append((candidates * one_hot[:, None, :, None]).sum(2))
        return outputs
