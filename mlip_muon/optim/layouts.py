"""What the parameters of each kind of module are. A new layer needs one function here."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from torch import nn

from mlip_muon.optim.blocks import Block, from_slices, join
from mlip_muon.optim.parameters import names_match, type_name, type_names


class Layout(NamedTuple):
    """What one parameter is.

    Attributes:
        reason: Its description in the plan.
        blocks: Its matrices, which must cover it. With none it goes to AdamW.
        on_request: Whether it stays on AdamW until `include` selects it.
        decay: Whether weight decay applies to it.
    """

    reason: str
    blocks: Sequence[Block] = ()
    on_request: bool = False
    decay: bool = True


LayoutFunction = Callable[[Any], Mapping[str, Layout]]
_REGISTRY: list[tuple[str, LayoutFunction]] = []

BIAS = Layout("bias", decay=False)


def register_layout(cls: type | str, function: LayoutFunction) -> None:
    """Describe the parameters of a module class and its subclasses.

    `function(module)` maps names of parameters within the module to their `Layout`. The class may
    be given by its dotted name. A later registration takes the place of an earlier one.
    """
    _REGISTRY.insert(0, (type_name(cls), function))


def layouts_of(module: nn.Module) -> Mapping[str, Layout]:
    for actual in type_names(module):
        for wanted, function in _REGISTRY:
            if names_match(wanted, actual):
                return function(module)
    if hasattr(module, "weight_index_slices"):
        blocks = from_slices(module.weight_index_slices)  # type: ignore[arg-type]
        return {"weight": Layout("states its own blocks", blocks), "bias": BIAS}
    return {}


def _layout(*classes: str) -> Callable[[LayoutFunction], LayoutFunction]:
    def register(function: LayoutFunction) -> LayoutFunction:
        for cls in classes:
            register_layout(cls, function)
        return function

    return register


def _irreps(irreps: Any) -> list[tuple[int, int, int]]:
    """(multiplicity, degree, parity) of e3nn's, cuEquivariance's or a scripted module's irreps."""
    return [(mul, ir.l, ir.p) if hasattr(ir, "l") else (mul, *ir) for mul, ir in irreps]


def _linear_paths(module: Any) -> list[tuple[int, int, Block]]:
    """`weight_index_slices` will not do: it lists biases, and e3nn 0.4.4 lacks it."""
    ins, outs = _irreps(module.irreps_in), _irreps(module.irreps_out)
    if hasattr(module, "instructions"):
        pairs = [(path[0], path[1]) for path in module.instructions if path[0] >= 0]
    else:
        pairs = [(i, o) for i, a in enumerate(ins) for o, b in enumerate(outs) if a[1:] == b[1:]]
    paths, offset = [], 0
    for i, o in pairs:
        paths.append((i, o, Block.dense(ins[i][0], outs[o][0], offset)))
        offset += ins[i][0] * outs[o][0]
    return paths


@_layout("e3nn.o3.Linear", "mlip_muon.IrrepsLinear")
def _irreps_linear(module: Any) -> dict[str, Layout]:
    *channels, size = module.weight.shape
    f_in, f_out = channels or (1, 1)  # these axes are further inputs and outputs of the same map
    paths = [
        ((x, i), (y, o), block._replace(offset=block.offset + (x * f_out + y) * size))
        for i, o, block in _linear_paths(module)
        for x, y in product(range(f_in), range(f_out))
    ]
    return {"weight": Layout("equivariant linear map", join(paths)), "bias": BIAS}


@_layout("cuequivariance_torch.Linear")
def _cuequivariance_linear(module: Any) -> dict[str, Layout]:
    if module.weight is None:
        return {}
    classes, size = module.weight.shape
    blocks = [
        b._replace(shape=(classes, *b.shape[1:]), strides=(size * (classes > 1), *b.strides[1:]))
        for b in join(_linear_paths(module))
    ]
    return {"weight": Layout("equivariant linear map", blocks)}


def _self_connection(paths: Sequence[tuple[Any, Any, Sequence[int]]]) -> dict[str, Layout]:
    """From (input, output, shape) of weights that are stored (input, element, output)."""
    placed, offset = [], 0
    for i, o, (inputs, elements, outputs) in paths:
        strides = (outputs, elements * outputs, 1)
        placed.append((i, o, Block(offset, (elements, inputs, outputs), strides)))
        offset += inputs * elements * outputs
    return {"weight": Layout("self-connection", join(placed), on_request=True)}


@_layout("e3nn.o3.TensorProduct", "e3nn.o3.FullyConnectedTensorProduct")
def _tensor_product(module: Any) -> dict[str, Layout]:
    weighted = [path for path in module.instructions if path[4]]
    if any(path[3] != "uvw" for path in weighted):
        return {"weight": Layout("tensor-product gains", decay=False)}
    return _self_connection([((i, j), (o, j), shape) for i, j, o, *_, shape in weighted])


@_layout("cuequivariance_torch.FullyConnectedTensorProduct")
def _cuequivariance_tensor_product(module: Any) -> dict[str, Layout]:
    operands = (module.irreps_in1, module.irreps_in2, module.irreps_out)
    return _self_connection(
        [
            ((i, j), (o, j), (a[0], b[0], c[0]))
            for (i, a), (j, b), (o, c) in product(*(enumerate(_irreps(x)) for x in operands))
            if abs(a[1] - b[1]) <= c[1] <= a[1] + b[1] and a[2] * b[2] == c[2]
        ]
    )


@_layout("mlip_muon.ElementLinear")
def _element_linear(module: Any) -> dict[str, Layout]:
    return _self_connection([(k, k, shape) for k, shape in enumerate(module.shapes)])


@_layout("mlip_muon.EdgeMLP")
def _edge_mlp(module: Any) -> dict[str, Layout]:
    """From `shapes`, since scripting drops `weight_index_slices`."""
    blocks = [
        Block.dense(rows, cols, sum(map(prod, module.shapes[:k])))
        for k, (rows, cols) in enumerate(module.shapes)
    ]
    return {"weight": Layout("radial network", blocks)}


@_layout("e3nn.nn._Layer", "nequip.ScalarLinearLayer", "nequip.DeepLinearMLP")
def _input_output_layers(module: Any) -> dict[str, Layout]:
    return {
        name: Layout("linear layer", [Block.dense(*p.shape)])
        for name, p in module.named_parameters()
        if p.ndim == 2 and name.startswith("weight")
    } | {"bias": BIAS}


@_layout("torch.nn.Linear")
def _torch_linear(module: Any) -> dict[str, Layout]:
    block = Block.dense(module.in_features, module.out_features, transposed=True)
    return {"weight": Layout("linear layer", [block]), "bias": BIAS}


@_layout("torch.nn.Embedding", "torch.nn.EmbeddingBag")
def _embedding(module: Any) -> dict[str, Layout]:
    return {"weight": Layout("embedding", [Block.dense(*module.weight.shape)], on_request=True)}


@_layout("mace.LinearNodeEmbeddingBlock")
def _mace_embedding(module: Any) -> dict[str, Layout]:
    blocks = layouts_of(module.linear)["weight"].blocks
    return {"linear.weight": Layout("embedding", blocks, on_request=True)}


def _no_matrices(reason: str, decay: bool, *classes: str) -> None:
    layout = Layout(reason, decay=decay)
    _layout(*classes)(lambda module: {name: layout for name, _ in module.named_parameters()})


_no_matrices(
    "normalisation gain or bias",
    False,
    *(f"torch.nn.{name}" for name in ("LayerNorm", "RMSNorm", "GroupNorm", "_NormBase")),
    "e3nn.nn.BatchNorm",
)
_no_matrices("per-element shift or scale", False, "nequip.PerTypeScaleShift")
_no_matrices("gains of channels and paths", False, "allegro.Contracter")
_no_matrices(
    "contraction weights, no linear map",
    True,
    "mace.Contraction",
    "cuequivariance_torch.SymmetricContraction",
)
