"""The optimizers, and the tools that route parameters to them. They need torch alone."""

from mlip_muon.optim.blocks import Block
from mlip_muon.optim.groups import param_groups
from mlip_muon.optim.layouts import Layout, register_layout
from mlip_muon.optim.muon import Muon
from mlip_muon.optim.newton_schulz import orthogonalize
from mlip_muon.optim.parameters import (
    flatten,
    parameter_shapes,
    parameters_by_name,
    parameters_by_type,
    unflatten,
)
from mlip_muon.optim.routing import make_plan
from mlip_muon.optim.soap import SOAP

__all__ = [
    "SOAP",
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
