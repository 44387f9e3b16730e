"""Where each package takes stand-ins. Its own `forward` runs, on a twin of its modules."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from mlip_muon.acceleration.features import Features, flat
from mlip_muon.acceleration.harmonics import Harmonics
from mlip_muon.acceleration.layer import is_a
from mlip_muon.acceleration.nodes import Gate, Linear, SelfConnection
from mlip_muon.acceleration.products import Contraction
from mlip_muon.acceleration.stand_ins import StandIns, unhooked

Call = Mapping[str, Any]  # the arguments of the model's `forward`, by name


def _unchanged(x: Any) -> Any:
    return x


def _flattened(data: Any, key: str) -> Any:
    if key in data:
        data[key] = flat(data[key])
    return data


def _sequence(
    model: nn.Module, stand_ins: StandIns, key: str, stand_in: Callable[[Any], Any]
) -> nn.Module:
    """Modules that pass a dictionary on. Those with no stand-in find a tensor under `key`."""

    def own(module: Any) -> Callable[[Any], Any]:
        return lambda data: module(_flattened(data, key))

    children = {name: stand_in(x) or own(x) for name, x in model._modules.items()}
    return stand_ins.twin(model, **children, last=partial(_flattened, key=key))


def nequip(model: nn.Module, stand_ins: StandIns, call: Call) -> nn.Module | None:
    data = call.get("input", {})
    if "lmp_mliap_data" in data:
        return None
    # Forces on edges are asked for where the vectors are given.
    stand_ins.may_pair &= "edge_vectors" not in data
    if not any(getattr(x, "do_categorical_graph_field_embed", False) for x in model.children()):
        stand_ins.kinds = data["atom_types"].flatten() if "atom_types" in data else None
    return _sequence(model, stand_ins, "node_features", partial(_nequip_layer, stand_ins))


def _nequip_layer(stand_ins: StandIns, layer: Any) -> nn.Module | None:
    if is_a(layer, "nequip", "SphericalHarmonicEdgeAttrs"):
        return stand_ins.twin(layer, sh=stand_ins.of(Harmonics, layer.sh))
    if not is_a(layer, "nequip", "ConvNetLayer"):
        return None
    block = layer.conv
    if not is_a(getattr(block, "tp_scatter", None), "nequip", "TensorProductScatter"):
        stand_ins.left[layer] = "it has no plain TensorProductScatter"
        return None
    convolve = stand_ins.convolution(block.tp_scatter.tp, block.edge_mlp)
    if convolve is None:
        return None

    def tp_scatter(
        x: Any, edge_attr: Tensor, edge_weight: Tensor, edge_dst: Tensor, edge_src: Tensor
    ) -> Features:
        return convolve(x, edge_attr, edge_weight, edge_dst, edge_src)

    children = {x: stand_ins.of(Linear, getattr(block, x)) for x in ("linear_1", "linear_2")}
    if block.sc is not None:
        children["sc"] = stand_ins.of(SelfConnection, block.sc)
    conv = stand_ins.twin(block, edge_mlp=_unchanged, tp_scatter=tp_scatter, **children)
    gate = stand_ins.of(Gate, layer.equivariant_nonlin)
    return stand_ins.twin(layer, conv=conv, equivariant_nonlin=gate)


def sevennet(model: nn.Module, stand_ins: StandIns, call: Call) -> nn.Module:
    stand_ins.may_pair &= not any(getattr(x, "use_atomic_virial", False) for x in model.children())
    return _sequence(model, stand_ins, "x", partial(_sevennet_layer, stand_ins))


SEVENNET_PARTS = {
    "IrrepsLinear": ("linear", Linear),
    "SelfConnectionLinearIntro": ("linear", Linear),
    "SelfConnectionIntro": ("fc_tensor_product", SelfConnection),
    "EquivariantGate": ("gate", Gate),
}


def _sevennet_layer(stand_ins: StandIns, layer: Any) -> Callable[[Any], Any] | None:
    is_plain = getattr(layer, "num_modalities", 0) <= 1 and getattr(layer, "key_output", "x") == "x"
    if is_a(layer, "sevenn", *SEVENNET_PARTS) and is_plain:
        name, cls = SEVENNET_PARTS[type(layer).__name__]
        return stand_ins.twin(layer, **{name: stand_ins.of(cls, getattr(layer, name))})
    if is_a(layer, "sevenn", "SelfConnectionOutro"):
        return stand_ins.twin(layer)
    if is_a(layer, "sevenn", "EdgeEmbedding") and hasattr(layer.spherical, "sph"):
        harmonics = stand_ins.of(Harmonics, layer.spherical.sph)
        return stand_ins.twin(layer, spherical=stand_ins.twin(layer.spherical, sph=harmonics))
    if not hasattr(layer, "weight_nn"):
        return None
    if not is_a(layer, "sevenn", "IrrepsConvolution") or layer.is_parallel:
        stand_ins.left[layer] = "it is fused already, or made for several processes"
        return None
    convolve = stand_ins.convolution(unhooked(layer).convolution, layer.weight_nn)
    if convolve is None:
        return None

    def forward(data: Any) -> Any:
        inputs = (data[key] for key in (layer.key_x, layer.key_filter, layer.key_weight_input))
        data[layer.key_x] = convolve(*inputs, *data[layer.key_edge_idx]) / layer.denominator
        return data

    return forward


# In these, features only go from layer to layer, and the radial network sees the edge alone.
MACE_BLOCKS = [
    f"RealAgnostic{a}{b}InteractionBlock" for a in ("", "Density") for b in ("", "Residual")
]
OTHER_MACE_BLOCKS = [
    f"RealAgnostic{x}InteractionBlock" for x in ("AttResidual", "ResidualNonLinear")
]


def mace(model: Any, stand_ins: StandIns, call: Call) -> nn.Module | None:
    if call.get("lammps_mliap"):
        return None
    stand_ins.may_pair &= not (
        call.get("compute_edge_forces") or call.get("compute_atomic_stresses")
    )
    interactions, products = {}, {}
    for k, (block, product) in enumerate(zip(model.interactions, model.products, strict=True)):
        if getattr(getattr(block, "cueq_config", None), "enabled", False):
            stand_ins.left[block] = "it uses cuEquivariance"
            continue
        contraction = None
        if is_a(product, "mace", "EquivariantProductBasisBlock"):
            contraction = stand_ins.read(Contraction, product.symmetric_contractions)
        if contraction:
            contract = partial(stand_ins.call, contraction, product.symmetric_contractions)
            linear = stand_ins.of(Linear, product.linear)
            own = stand_ins.twin(product, symmetric_contractions=contract, linear=linear)
            products[str(k)] = partial(_with_flat_result, own)
        interactions[str(k)] = _mace_block(stand_ins, block, bool(contraction)) or block
    return stand_ins.twin(
        model,
        spherical_harmonics=stand_ins.of(Harmonics, model.spherical_harmonics),
        interactions=stand_ins.twin(model.interactions, **interactions),
        products=stand_ins.twin(model.products, **products),
    )


def _with_flat_result(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Tensor:
    return flat(function(*arguments, **keywords))


def _mace_block(stand_ins: StandIns, block: Any, may_give_features: bool) -> nn.Module | None:
    is_usual = is_a(block, "mace", *MACE_BLOCKS)
    if not (is_usual or is_a(block, "mace", *OTHER_MACE_BLOCKS)) or hasattr(block, "conv_fusion"):
        stand_ins.left[block] = "it is of another kind, or fused already"
        return None
    convolve = stand_ins.convolution(block.conv_tp, block.conv_tp_weights, may_pair=is_usual)
    if convolve is None:
        return None

    def conv_tp(x: Any, harmonics: Tensor, radial: _Radial, edges: Tensor) -> Features:
        return convolve(x, harmonics, radial.features, edges[1], edges[0], radial.cutoff)

    children: dict[str, Any] = {"conv_tp": partial(_with_flat_result, conv_tp)}
    if is_usual and may_give_features:
        children = {x: stand_ins.of(Linear, getattr(block, x)) for x in ("linear_up", "linear")}
        children["skip_tp"] = stand_ins.of(SelfConnection, block.skip_tp)
        children["reshape"] = lambda x: x if isinstance(x, Features) else block.reshape(x)
        children["conv_tp"] = conv_tp
    fused = stand_ins.twin(block, conv_tp_weights=_Radial, **children)
    fused.conv_fusion = True
    return fused


class _Radial(NamedTuple):
    """Stands for a block's weights, until the convolution knows on which edges it needs them."""

    features: Tensor
    cutoff: Tensor | None = None

    def __mul__(self, cutoff: Tensor) -> "_Radial":  # type: ignore[override]
        return self._replace(cutoff=cutoff)


def package_of(module: nn.Module) -> Callable[[Any, StandIns, Call], nn.Module | None] | None:
    """For the one module of a model whose `forward` runs its layers."""
    if is_a(module, "mace", "MACE", "ScaleShiftMACE"):
        return mace
    if is_a(module, "sevenn", "AtomGraphSequential"):
        return sevennet
    has_layers = any(is_a(x, "nequip", "ConvNetLayer") for x in module.children())
    return nequip if has_layers and is_a(module, "nequip", "SequentialGraphNetwork") else None
