"""NequIP's and Allegro's layers."""

from mlip_muon.optim.structure.layouts.e3nn import input_output_layers
from mlip_muon.optim.structure.layouts.registry import RESCALE, Layout, layout_of, no_matrices

layout_of("nequip.ScalarLinearLayer", "nequip.DeepLinearMLP")(input_output_layers)
no_matrices(RESCALE, "nequip.PerTypeScaleShift")
no_matrices(Layout("gains of channels and paths", decay=False), "allegro.Contracter")
