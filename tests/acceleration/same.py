"""Compare a model with its accelerated copy. MACE's environment runs this too."""

import copy
import io
import zipfile

import torch
from ase import Atoms
from ase.build import bulk, molecule

from mlip_muon import accelerate


def structures():
    """Of H, C and O: usual ones, and then one with no edges, one atom, and one among its images."""
    crystal = bulk("CO", "zincblende", a=4.6).repeat((1, 1, 2))
    crystal.rattle(0.1, seed=1)
    methanol = molecule("CH3OH", vacuum=6.0, pbc=True)
    apart = Atoms("HO", [(0, 0, 0), (8, 8, 8)], cell=[16, 16, 16], pbc=True)
    alone = Atoms("C", cell=[12, 12, 12], pbc=True)
    among_images = Atoms("O", cell=[[2.2, 0.1, 0], [0.3, 3.1, 0], [0, 0.2, 3.4]], pbc=True)
    perfect = bulk("C", a=4.4, cubic=True)
    return [[crystal, methanol, alone, perfect], [apart], [alone], [among_images]]


def results(network, model, frames):
    """Energies, forces and stress; and every weight's gradient of a loss on all three."""
    found = network.predict(model.train(), network.batch(frames))
    weights = [x for x in model.parameters() if x.requires_grad and x.numel()]
    loss = sum((x + 0.3).sin().sum() for x in found)
    return [*found, *torch.autograd.grad(loss, weights, materialize_grads=True)]


def assert_close(found, expected, tolerance):
    for k, (a, b) in enumerate(zip(found, expected, strict=True)):
        assert a.shape == b.shape and (a - b).norm() <= tolerance * (b.norm() + 1e-2), (k, a, b)


def kernel_calls(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sum(x.name == "mlip_muon::kernel" for x in profile.events())


def assert_same(network, tolerance, batches=None):
    """Returns the accelerated copy."""
    keys = list((fast := copy.deepcopy(network.model)).state_dict())
    assert accelerate(fast) is fast
    with torch.jit.optimized_execution(False):
        for frames in batches or structures():
            assert_close(*(results(network, x, frames) for x in (fast, network.model)), tolerance)
    assert kernel_calls(lambda: network.predict(fast, network.batch(structures()[-1])))
    assert list(fast.state_dict()) == keys
    return fast


def saved(model):
    """What `torch.load` gives back, from a file that does not name this package."""
    torch.save(model, file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        assert not any(b"mlip_muon" in archive.read(name) for name in archive.namelist())
    file.seek(0)
    return torch.load(file, weights_only=False)
