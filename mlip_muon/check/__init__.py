"""A first look at the physics of any ASE calculator, on one crystal or molecule."""

from mlip_muon.check.figure import draw
from mlip_muon.check.report import Report, check
from mlip_muon.check.text import as_text

__all__ = ["Report", "as_text", "check", "draw"]
