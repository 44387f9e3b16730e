"""The optimizers, and the tools that route parameters to them. They need torch alone."""

from mlip_muon.optim.classes import SOAP, Auto, Muon
from mlip_muon.optim.groups.split import param_groups
from mlip_muon.optim.legacy import modules
from mlip_muon.optim.rules.newton_schulz import orthogonalize
from mlip_muon.optim.structure.blocks import Block
from mlip_muon.optim.structure.layouts.registry import Layout, register_layout
from mlip_muon.optim.structure.parameters import (
    flatten,
    parameter_shapes,
    parameters_by_name,
    parameters_by_type,
    unflatten,
)
from mlip_muon.optim.structure.routing import make_plan

__all__ = [
    "SOAP",
    "Auto",
    "Block",
    "Layout",
    "Muon",
    "flatten",
    "make_plan",
    "orthogonalize",
    "param_groups",
    "parameter_shapes",
    "parameters_by_name",
    "parameters_by_type",
    "register_layout",
    "unflatten",
]

modules.register()
