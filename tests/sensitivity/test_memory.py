import copy
import json
import math
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from ase import Atoms
from ase.data import covalent_radii
from torch import nn
from torch.distributed.checkpoint import state_dict as sharded

from mlip_muon import Auto, remember
from mlip_muon.errors import InputError
from mlip_muon.optim.stepping.projection import unpacked
from mlip_muon.potential import ModelConfig, Potential
from mlip_muon.potential.forces import forces_of
from mlip_muon.sensitivity import kronecker
from mlip_muon.sensitivity.memory import Memory
from mlip_muon.sensitivity.structures import made_up
from tests.conftest import ROOT
from tests.optim.capture import captured_step, write_gradients
from tests.optim.reference import (
    assert_same,
    run,
    set_gradients,
    snapshot,
    through_a_file,
    weights,
)
from tests.sensitivity.pairs import ELEMENTS, Pairs, dimers, moved
from tests.sensitivity.trajectory import trajectory

OLD = dimers(3, 5, 10) + dimers(3, 5, 10, "HO")
STORED = ROOT / "tests/stored/memory/1"


def kept(model=None, **options):
    model = model or Pairs()
    return model, Auto(model, pretrained=True, keep=remember(model, model, OLD), **options)


def test_it_learns_the_new_and_keeps_the_old():
    new, unseen = dimers(1, 1.8, 3), dimers(3.1, 4.9, 7)
    wanted, first = ([Pairs(seed=k)(x).detach() for x in its] for k, its in ((1, new), (0, unseen)))

    def error(model, frames, forces):
        return sum((model(x) - y).square().sum() for x, y in zip(frames, forces, strict=True))

    def tuned(is_kept):
        model = Pairs()
        keep, start = remember(model, model, OLD), error(model, new, wanted)
        optimizer = Auto(model, 5.0, pretrained=True, keep=keep if is_kept else None)
        assert keep.drift() == 0
        while error(model, new, wanted) > 0.1 * start:
            assert optimizer.param_groups[0]["calls"] < 150
            optimizer.zero_grad()
            error(model, new, wanted).backward()
            optimizer.step()
        return error(model, unseen, first).item() ** 0.5, keep.drift()

    for ours, plain in zip(tuned(True), tuned(False), strict=True):
        assert 0 < ours < 0.5 * plain


@pytest.mark.parametrize("width", [12, 150])  # the second is cut into tiles
@pytest.mark.parametrize(("distance", "is_far"), [(0, False), (0.01, False), (2, True)])
def test_a_step_is_the_plain_one_shortened_and_pulled_back(width, distance, is_far):
    model, optimizer = kept(moved(Pairs(width).double(), 0.3))
    origin, start, pulls = weights(model), weights(moved(model, distance)), []
    plain = copy.deepcopy(model)
    run(model, optimizer, [0])
    run(plain, Auto(plain, pretrained=True), [0])
    assert_same(*([p.grad for p in x.parameters()] for x in (model, plain)))
    found = unpacked(optimizer.keep.state)
    assert found.keys() == start.keys()
    for name, (_, directions) in found.items():
        ours, theirs = ((weights(x)[name] - start[name]).flatten() for x in (model, plain))
        for tile, *tensors in directions:
            (left, right, r, stored, radius), at = (x.double() for x in tensors), tile.positions()
            assert_same(stored.float(), origin[name].flatten()[at].float())
            x, d = theirs[at], start[name].flatten()[at] - stored
            k = (x.norm(dim=(1, 2)) * d.norm(dim=(1, 2)) ** 2 / radius**3)[:, None, None]
            change = (left.T @ x @ right - k * r * (left.T @ d @ right)) / (1 + k.clamp(min=1) * r)
            # The stored bases are orthogonal to float32's precision.
            tolerance = 1e-12 + 1e-6 * (k.clamp(max=1) * d).norm().item()
            torch.testing.assert_close(ours[at], left @ change @ right.T, atol=tolerance, rtol=0)
            pulls.append(k.max())
    assert (max(pulls) > 1) == is_far
    assert len(found["radial.weight"].directions) == -(-width // 128)
    assert found["radial.weight"].directions[0].sensitivities.max() > 2.4


def test_a_longer_run_drifts_less_than_without_the_pull(monkeypatch):
    def drift():
        model, optimizer = kept(moved(Pairs(), 0.3), lr=5.0)
        for _ in range(100):
            set_gradients(model, 0)
            optimizer.step()
        return optimizer.keep.drift()

    pulled = drift()
    monkeypatch.setattr(kronecker, "RADIUS", math.inf)
    assert 0 < pulled < 0.25 * drift()


def test_a_skipped_step_an_absent_element_and_an_idle_layer_keep_their_bits():
    model, optimizer = kept(moved(Pairs(), 0.3))
    start = weights(moved(model, 0.5))
    model(dimers(1, 2, 1)[0]).square().sum().backward()
    optimizer.step(skip=True)
    assert_same(weights(model), start)
    model.radial.weight.grad = None
    optimizer.step()
    assert_same(model.radial.weight, start["radial.weight"])
    has_moved = (model.mix.weight != start["mix.weight"]).view(12, 3, 6).any(2).any(0)
    assert has_moved.tolist() == [False, False, True]


def test_an_untrained_block_is_not_pulled_back():
    model = Pairs()  # its radial layer is as torch drew it
    nn.init.zeros_(model.radial.bias)
    found = unpacked(remember(model, model, OLD).state)
    assert {found[x].directions[0].radius.item() for x in ("radial.weight", "radial.bias")} == {
        math.inf
    }
    assert found["mix.weight"].directions[0].radius < 1


def test_a_frozen_layer_is_remembered_for_when_it_thaws_and_a_new_head_is_free():
    model = Pairs()
    model.radial.requires_grad_(False)
    keep = remember(model, model, OLD)
    model.head = nn.Linear(6, 1)
    plain, start, heads = copy.deepcopy(model), weights(model), []
    assert not model.radial.weight.requires_grad
    for each, given in (model, keep), (plain, None):
        optimizer = Auto(each, pretrained=True, keep=given)
        run(each, optimizer, [0])
        assert_same(each.radial.weight, start["radial.weight"])
        heads.append(weights(each.head))
        each.radial.requires_grad_(True)
        run(each, optimizer, [1])
    assert_same(*heads)
    ours, theirs = (x.radial.weight - start["radial.weight"] for x in (model, plain))
    assert 0 < ours.norm() < theirs.norm() and (ours - theirs).norm() > 0.05 * theirs.norm()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("way", ["file", "file, without keep", "checkpoint", "copy"])
def test_a_resumed_run_has_the_same_bits_and_drift(way, tmp_path):
    model, optimizer = kept()
    run(model, optimizer, range(3))
    other, resumed = kept(copy.deepcopy(model))  # it remembers the tuned weights
    if way == "copy":
        other, resumed = copy.deepcopy((model, optimizer))
    elif way == "checkpoint":
        dcp.save(sharded.get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
        dcp.load(state := sharded.get_optimizer_state_dict(other, resumed), checkpoint_id=tmp_path)
        sharded.set_optimizer_state_dict(other, resumed, state)
    else:
        resumed = resumed if way == "file" else Auto(other, pretrained=True)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    run(model, optimizer, range(3, 7))
    run(other, resumed, range(3, 7))
    assert_same(snapshot(other, resumed), snapshot(model, optimizer))
    if way in ("file", "checkpoint"):
        assert resumed.keep.drift() == optimizer.keep.drift() > 0


def test_states_without_keep_or_with_a_newer_one():
    model, optimizer = kept()
    plain = Auto(model, pretrained=True)
    run(model, plain, [0])
    ours, theirs = (x.state_dict()["param_groups"][0] for x in (optimizer, plain))
    assert ours.keys() - theirs.keys() == {"keep"}
    with pytest.warns(match="holds no keep"):
        optimizer.load_state_dict(plain.state_dict())
    saved = optimizer.state_dict()
    saved["param_groups"][0]["keep"]["format"] += 1
    with pytest.raises(ValueError, match="newer release"):
        plain.load_state_dict(saved)
    assert "keep" not in plain.state_dict()["param_groups"][0]


def test_a_captured_step_keeps_too():
    (model, captured), (other, eager) = (kept(Pairs().double(), compile=False) for _ in range(2))
    for pair in (model, captured), (other, eager):
        run(*pair, [0])
    replay = captured_step(captured)
    eager.step()
    for each, step in (model, replay), (other, eager.step):
        write_gradients(each, 1)
        step()
    torch.testing.assert_close(weights(model), weights(other), atol=1e-7, rtol=0)
    captured.load_state_dict(eager.state_dict())
    eager.keep = remember(other, other, OLD)
    with pytest.raises(RuntimeError, match="this state's keep"):
        captured.load_state_dict(eager.state_dict())


def test_processes_take_the_same_steps(tmp_path):
    words = [sys.executable, "-m", "tests.sensitivity.kept_steps", tmp_path]
    processes = [subprocess.Popen([*words, rank], cwd=ROOT) for rank in "01"]
    assert [x.wait() for x in processes] == [0, 0]
    first, second = (torch.load(tmp_path / f"{k}.pt", weights_only=True) for k in range(2))
    assert_same(first, second)
    torch.testing.assert_close(*first, atol=1e-10, rtol=0)  # with and without shared state
    assert first[0][1] > 0


def test_a_file_gives_the_same_memory_and_a_bad_one_is_refused(tmp_path):
    (model, optimizer), path = kept(), tmp_path / "keep.safetensors"
    optimizer.keep.save(path)
    other = Pairs()
    loaded = Memory.load(path, other, other)
    run(model, optimizer, range(2))
    run(other, Auto(other, pretrained=True, keep=loaded), range(2))
    assert_same(weights(other), weights(model))
    assert loaded.drift() == optimizer.keep.drift()

    with pytest.raises(InputError, match=r"radial.weight of shape \[12, 8\], which has shape \[7,"):
        Memory.load(path, Pairs(7), other)
    header = {"mlip_muon": json.dumps({"format": 99})}
    for content, words in (
        (path.read_bytes()[:-9] + b"overwrite", "damaged"),
        (safetensors.torch.save({}, header), "newer release"),
    ):
        path.write_bytes(content)
        with pytest.raises(InputError, match=words):
            Memory.load(path, other, other)


def test_the_stored_examples_open_whole_and_take_a_like_step():
    saved, model = torch.load(STORED / "run.pt", weights_only=True), Pairs(4)
    model.load_state_dict(saved["model"])
    assert Memory.load(STORED / "keep.safetensors", model, model).drift() == pytest.approx(
        saved["drift"], rel=1e-2
    )
    optimizer = Auto(model, pretrained=True)
    optimizer.load_state_dict(saved["optimizer"])
    found, stored = optimizer.state_dict(), saved["optimizer"]
    assert_same(*(x["param_groups"][0]["keep"]["directions"] for x in (found, stored)))
    assert found["state"].keys() == stored["state"].keys()
    run(model, optimizer, [2])
    for name, x in weights(model).items():
        factor = 10 if name.endswith("bias") else 1  # a trained bias now takes longer steps
        change, old = (y - saved["model"][name] for y in (x, saved["next"][name]))
        torch.testing.assert_close(change, factor * old, atol=1e-5, rtol=0)


def test_the_method_is_the_one_that_the_benchmark_recorded():
    stored = safetensors.torch.load_file(STORED.parent / "trajectory.safetensors")["keep"]
    assert (trajectory() - stored).norm() < 1e-4 * stored.norm()


def test_it_makes_its_own_structures_and_disturbs_nothing():
    model = Potential(ModelConfig(cutoff=3.0, width=4, layers=1, l_max=0), [8, 29])
    model.norm, seen = nn.BatchNorm1d(3), []

    def forces(atoms):
        seen.append(atoms)
        return nn.functional.dropout(model.norm(forces_of(model)(atoms)))

    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    keep = remember(model, forces)
    assert {z for x in seen for z in x.numbers} == {8, 29}
    probed, seen = seen[:-8], []
    assert keep.drift() == 0
    assert len(seen) == 8 and not any(x in probed for x in seen)
    assert_same((model.state_dict(), torch.get_rng_state()), before)
    assert all(p.grad is None for p in model.parameters())
    with pytest.raises(InputError, match="lacks Au"):
        remember(model, forces, elements=["Cu", "Au"])
    with pytest.raises(InputError, match="lacks H"):
        remember(model, forces, OLD)


def test_made_up_structures_have_every_element_and_no_collision():
    frames = list(islice(made_up(range(1, 95), np.random.default_rng(0)), 24))
    assert {z for x in frames for z in x.numbers} == set(range(1, 95))
    for atoms in frames:
        radii = covalent_radii[atoms.numbers]
        shares = atoms.get_all_distances(mic=True) / (radii[:, None] + radii) + np.eye(len(atoms))
        assert shares.min() > 0.65


def test_some_made_up_structures_have_covalent_bonds_beside_a_metal():
    def has_a_bond(atoms):
        oxygen = atoms[atoms.numbers == 8]
        distances = oxygen.get_all_distances(mic=True)[np.triu_indices(len(oxygen), 1)]
        return bool((distances < 1.5).any())

    frames = islice(made_up([3, 8], np.random.default_rng(0)), 3)
    assert [*map(has_a_bond, frames)] == [False, False, True]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"forces": lambda x: Pairs()(x).detach()}, "without a graph"),
        ({"forces": Pairs()}, "does not depend on the model"),
        ({"forces": lambda x: Pairs()(x) * torch.nan}, "not finite"),
        ({"structures": None}, "does not say which elements"),
        ({"structures": None, "elements": ["Au"]}, "lacks one of the elements Au"),
        ({"structures": None, "elements": ["Xx", 1]}, "Xx"),
        ({"elements": ELEMENTS}, "only one"),
        ({"structures": "old.xyz"}, "ase.io.read"),
        ({"structures": OLD[0]}, "two or more"),
        ({"structures": [Atoms("H2", [[0, 0, 0], [99, 0, 0]])] * 2}, "have neighbours"),
        ({"model": Pairs().requires_grad_(False)}, "no trainable matrix"),
    ],
)
def test_bad_input_is_named(arguments, words):
    model = Pairs()
    with pytest.raises(InputError, match=words):
        remember(**{"model": model, "forces": model, "structures": OLD} | arguments)


def test_what_auto_takes_as_keep():
    model, optimizer = kept()
    with pytest.raises(ValueError, match=r"another model.*radial.weight.*\[7, 8\]"):
        Auto(Pairs(7), pretrained=True, keep=optimizer.keep)
    with pytest.raises(TypeError, match="remember"):
        Auto(model, pretrained=True, keep=True)
    with pytest.raises(ValueError, match="pretrained=False"):
        Auto(model, pretrained=False, keep=optimizer.keep)
    assert "Weights: trained" in str(Auto(model, keep=optimizer.keep).plan)
    with pytest.warns(match="another copy"):
        copied = Auto(other := Pairs(), pretrained=True, keep=optimizer.keep)
    run(model, optimizer, [0])
    run(other, copied, [0])
    assert_same(weights(other), weights(model))
