"""Fine-tune with `mlip-muon-mace`. Run it in MACE's environment, in an empty folder."""

import contextlib
import io
import logging
import sys
from pathlib import Path
from unittest.mock import patch

import ase.io
import numpy as np
import torch

from mlip_muon.mace import main
from tests.trainers.other_zero import ZEROS, closing, molecules

COMMON = """--energy_key energy --forces_key forces --r_max 4.0 --hidden_irreps 4x0e --max_ell 1
    --correlation 1 --radial_MLP [8] --batch_size 3 --max_num_epochs 2 --plot False --seed 0"""
TUNING = "--foundation_model base.model"


def launch(name, frames, words):
    """The errors before and after, the calculator, and the saved model's E0s by atomic number."""
    ase.io.write("train.xyz", frames)
    ase.io.write("valid.xyz", frames)
    words = f"mace --name {name} --train_file train.xyz --valid_file valid.xyz {COMMON} {words}"
    with (
        patch.object(sys, "argv", words.split()),
        patch.object(logging.root, "handlers", []),
        patch("e3nn.util.jit.compile", side_effect=RuntimeError("slow, and optional")),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        main()
    *found, calculator = closing(said.getvalue(), frames)
    model = calculator.models[0]
    shifts = model.atomic_energies_fn.atomic_energies.flatten().tolist()
    return *found, dict(zip(model.atomic_numbers.tolist(), shifts, strict=True))


*_, base = launch("base", molecules(8, names=("CH3OH", "CH4", "H2O", "NH3")), "--E0s average")

# The zero of energy changes nothing, and no --E0s is needed.
few = f"{TUNING} --keep --foundation_model_elements False"
_, same, fitted = launch("same", molecules(6), f"{few} --E0s foundation")
_, other, shifts = launch("other", molecules(6, ZEROS), few)
np.testing.assert_allclose(other, same, rtol=1e-3)
np.testing.assert_allclose([shifts[z] - fitted[z] for z in ZEROS], list(ZEROS.values()), atol=1e-3)

# A resumed run has the elements and the E0s of its checkpoint.
assert launch("other", molecules(6, ZEROS), f"{TUNING} --keep --restart_latest")[2] == shifts

# The user's isolated atoms stay, and --keep saves nitrogen with its energy, also on resuming.
stated = {z: shifts[z] + 0.2 for z in ZEROS}
for words in "--keep", "--restart_latest":
    words += " --E0s " + str(stated).replace(" ", "")
    assert launch("kept", molecules(6, ZEROS), f"{TUNING} {words}")[2] == stated | {7: base[7]}
groups = torch.load(*Path("checkpoints").glob("kept*.pt"))["optimizer"]["param_groups"]
assert "keep" in groups[0]
