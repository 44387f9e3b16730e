import copy
import subprocess
import sys
from pathlib import Path

import ase.io
import pytest
import torch

from mlip_muon import SOAP, Auto, Muon, make_plan, param_groups
from mlip_muon import nequip as ours
from mlip_muon.optim.structure.plan import Entry
from tests.conftest import ROOT
from tests.distillation.teachers import assert_teaches
from tests.optim.reference import assert_same, run, weights
from tests.structures import molecule_frames
from tests.trainers.conftest import drifts

nequip_model = pytest.importorskip("nequip.model")
allegro_model = pytest.importorskip("allegro.model")
nequip_train = pytest.importorskip("nequip.train")

OPTIONS = {"muon": {"lr": 0.01, "weight_decay": 0.1}, "adam": {"lr": 0.005}}


def build(kind, **options):
    from nequip.utils.global_state import set_global_state

    set_global_state()
    common = {"seed": 0, "model_dtype": "float32", "type_names": ["H", "C"], "r_max": 4.0}
    common |= {"avg_num_neighbors": 5.0, "l_max": 1, "per_type_energy_scales": 1.0}
    common |= {"per_type_energy_shifts": 0.0, "per_type_energy_shifts_trainable": True}
    if kind == "nequip":
        return nequip_model.NequIPGNNModel(num_layers=3, num_features=8, **common, **options)
    embed = {"_target_": "allegro.nn.TwoBodyBesselScalarEmbed"}
    return allegro_model.AllegroModel(radial_chemical_embed=embed, **common, **options)


@pytest.fixture(scope="module")
def model():
    return build("nequip")


def test_the_groups_are_nequips(model):
    theirs, mine = (side.MuonParamGroups(model, **OPTIONS) for side in (nequip_model, ours))
    for a, b in zip(theirs, mine, strict=True):
        assert list(map(id, a.pop("params"))) == list(map(id, b.pop("params")))
        assert a == b


@pytest.mark.parametrize("kind", ["nequip", "allegro"])
def test_the_preset_follows_nequips_updates_and_loads_its_checkpoint(kind):
    theirs, mine = build(kind), build(kind)
    groups = {"nequip": nequip_model, "allegro": allegro_model}[kind].MuonParamGroups
    reference = nequip_train.MuonWithAuxAdam(groups(theirs, **OPTIONS))
    run(theirs, reference, range(3))
    mine.load_state_dict(theirs.state_dict())
    optimizer, start = ours.MuonWithAuxAdam(groups(mine, {}, {})), weights(mine)
    optimizer.load_state_dict(copy.deepcopy(reference.state_dict()))
    run(theirs, reference, range(3, 6))
    run(mine, optimizer, range(3, 6))
    for (name, a), b in zip(weights(theirs).items(), mine.parameters(), strict=True):
        # NequIP iterates in bfloat16.
        share = 0.05 if "momentum_buffer" in optimizer.state[b] else 1e-4
        assert (a - b).norm() <= share * (a - start[name]).norm(), name


def test_a_nequip_checkpoint_of_other_blocks_is_refused(model):
    saved = nequip_train.MuonWithAuxAdam(nequip_model.MuonParamGroups(model, {}, {})).state_dict()
    saved["param_groups"][0]["e3nn_reshaping"][0] = [((0, 64, None), (4, 16))]
    with pytest.raises(ValueError, match="other blocks"):
        ours.MuonWithAuxAdam(ours.MuonParamGroups(model, {}, {})).load_state_dict(saved)


@pytest.mark.parametrize("cls", [Auto, Muon, SOAP])
def test_nequips_groups_are_accepted(model, cls):
    optimizer = cls(nequip_model.MuonParamGroups(model, {"lr": 0.1}, {"lr": 0.05}))
    assert sum(bool(entry.blocks) for entry in optimizer.plan) == 12
    assert [group["lr"] for group in optimizer.param_groups] == [0.1, 0.05]


@pytest.mark.parametrize(
    ("kind", "options", "selection", "left"),
    [
        ("nequip", {}, {"include": [{"type": "FullyConnectedTensorProduct"}]}, 0.02),
        ("allegro", {"readout_mlp_nonlinearity": None}, {}, 0.01),
    ],
)
def test_every_hidden_map_is_recognised(kind, options, selection, left):
    plan = make_plan(build(kind, **options), **selection)
    assert plan.shares()["adamw"] < left
    for entry in plan:
        assert entry.blocks or entry.reason.startswith(
            ("embedding", "readout", "per-element", "gains")
        )


def command(name, *arguments, cwd):
    done = subprocess.run(
        [Path(sys.executable).with_name(name), *arguments], cwd=cwd, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def checkpoint(path):
    return torch.load(path / "last.ckpt", weights_only=True)


@pytest.mark.parametrize("name", ["nequip", "allegro"])
def test_train_stop_resume_and_package(tmp_path, name):
    frames = molecule_frames(10)
    for atoms in frames:  # nequip-compile checks a stress, which needs a volume
        atoms.cell, atoms.pbc = [20, 20, 20], True
        atoms.calc.atoms = atoms.copy()
    ase.io.write(tmp_path / "frames.xyz", frames)

    def train(out, epochs, *more):
        overrides = [f"hydra.run.dir={out}", f"trainer.max_epochs={epochs}", *more]
        return command(
            "nequip-train", "-cp", ROOT / "examples", "-cn", name, *overrides, cwd=tmp_path
        )

    keep = []
    if name == "nequip":
        saving = "_target_:lightning.pytorch.callbacks.ModelCheckpoint,save_last:true"
        keep = [
            f"trainer.callbacks=[{{{saving},dirpath:${{hydra:runtime.output_dir}}}},"
            "{_target_:mlip_muon.nequip.Keep}]",
        ]
    printed = train("first", 1, *keep)
    assert printed.count("print(optimizer.plan) lists them") == 1
    printed += train("second", 2, "+ckpt_path=first/last.ckpt", *keep)
    first, second = (checkpoint(tmp_path / x)["optimizer_states"][0] for x in ("first", "second"))
    assert [x["param_groups"][0]["calls"] for x in (first, second)] == [2, 4]
    assert second["param_groups"][0]["skipped"] == 0
    if keep:  # the second run goes on from the first one's memory
        early, late = drifts(printed)
        assert 0 < early < late
        assert_same(*(x["param_groups"][0]["keep"]["directions"] for x in (first, second)))
    command("nequip-package", "build", "second/last.ckpt", "model.nequip.zip", cwd=tmp_path)
    packaged = nequip_model.ModelFromPackage(str(tmp_path / "model.nequip.zip"))
    groups = param_groups(packaged, exclude=["edge_readout"] if name == "allegro" else None)
    found = sorted(entry.describe_blocks() for entry in Auto(groups).plan)
    stored = [Entry.from_plain(e) for group in second["param_groups"] for e in group["plan"]]
    assert found == sorted(entry.describe_blocks() for entry in stored)
    assert_teaches(f"nequip:{tmp_path}/model.nequip.zip", frames[:1], tmp_path / "a.safetensors")
    if name == "nequip":  # it compares the compiled model's outputs with the original's
        words = "model.nequip.zip model.nequip.pt2 --mode aotinductor --device cpu --target ase"
        command("nequip-compile", *words.split(), cwd=tmp_path)
        assert (tmp_path / "model.nequip.pt2").exists()


def test_two_processes_share_the_state_and_one_resumes(call):
    assert "from 2 to 1" in call("python", "-m", "tests.trainers.shared_runs", "nequip", "2", "1")


def test_an_existing_configuration_needs_two_new_names(tmp_path, shared):
    text = (shared / "nequip_muon.yaml").read_text()
    for name in "train.MuonWithAuxAdam", "model.MuonParamGroups":
        text = text.replace(f"nequip.{name}", f"mlip_muon.nequip.{name.partition('.')[2]}")
    (tmp_path / "config.yaml").write_text(text)
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(10))
    command("nequip-train", "-cp", tmp_path, "-cn", "config", "hydra.run.dir=out", cwd=tmp_path)
    assert checkpoint(tmp_path / "out")["optimizer_states"][0]["param_groups"][0]["calls"] == 2


def test_a_configuration_without_param_groups_is_told_the_missing_lines(tmp_path):
    ase.io.write(tmp_path / "frames.xyz", molecule_frames(10))
    words = ["-cn", "nequip", "trainer.max_epochs=1", "~training_module.optimizer.param_groups"]
    printed = command("nequip-train", "-cp", ROOT / "examples", *words, cwd=tmp_path)
    assert printed.count("param_groups:\n      _target_: mlip_muon.param_groups") == 1
