"""What every package's teacher must do. With a MACE file's name, run it in MACE's environment."""

import sys
from pathlib import Path

import numpy as np
import torch

from mlip_muon.distillation import load_teacher, reference
from tests.structures import labelled


def assert_teaches(name, frames, path):
    """Its own calculator's labels; then those of other data; and the same from its file."""
    dtype, teacher = torch.get_default_dtype(), load_teacher(name, "cpu")
    assert torch.get_default_dtype() == dtype
    energy, forces = teacher.get_potential_energy(frames[0]), teacher.get_forces(frames[0])
    teacher.is_accelerated = False
    teacher.reset()
    np.testing.assert_allclose(teacher.get_forces(frames[0]), forces, atol=1e-4)
    teacher.is_accelerated = True
    with teacher.running():
        found = teacher.model.predictor(teacher.model.network)(frames[0])
    assert abs(found[0].item() - energy) < 1e-3
    np.testing.assert_allclose(found[1].detach(), forces, atol=1e-4)

    data = [
        labelled(
            x,
            energy=1.3 * teacher.get_potential_energy(x) - 100 * len(x),
            forces=1.3 * teacher.get_forces(x),
        )
        for x in frames
    ]
    reference.fit_offsets(teacher, data)
    before = reference.errors(teacher, data)
    reference.fine_tune(teacher, data, 1e6, 0)
    reference.fit_offsets(teacher, data)
    after = reference.errors(teacher, data)
    assert after["forces"] < 0.7 * before["forces"] and after["energy"] < 0.02, (before, after)
    teacher.save(path)
    again = reference.errors(load_teacher(path, "cpu"), data)
    assert all(abs(again[key] - x) < 1e-5 for key, x in after.items())


if __name__ == "__main__":
    from benchmarks.acceleration import models
    from tests.structures import emt_frames

    torch.manual_seed(0)
    torch.save(models.mace([29, 79], "4x0e", radial_MLP=[8], max_ell=1).model, sys.argv[1])
    assert_teaches(f"mace:{sys.argv[1]}", emt_frames(1), Path("teacher.safetensors"))
