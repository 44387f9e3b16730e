"""NequIP's trainer goes on from a trained model, on frames with another zero of energy."""

import ase.io
import pytest
import yaml

from tests.conftest import ROOT
from tests.trainers.conftest import drifts
from tests.trainers.other_zero import ZEROS, closing, molecules

pytest.importorskip("nequip")
FROM_BASE = {"_target_": "nequip.model.ModelFromCheckpoint", "checkpoint_path": "base/last.ckpt"}


@pytest.fixture
def launch(tmp_path, monkeypatch, capsys):
    """It trains a tiny model in the folder `name`, and returns what was printed."""
    from nequip.scripts.train import main
    from omegaconf import OmegaConf

    monkeypatch.chdir(tmp_path)

    def launch(name, frames, *words, model=None, new=(), callbacks=()):
        config = yaml.safe_load((ROOT / "examples/nequip.yaml").read_text())
        data, trainer, module = (config[x] for x in ("data", "trainer", "training_module"))
        ase.io.write("frames.xyz", frames)
        del data["split_dataset"]
        data |= {"train_file_path": "frames.xyz", "val_file_path": "frames.xyz"}
        trainer |= {"max_epochs": 2, "enable_progress_bar": False}
        trainer["callbacks"] += [{"_target_": x} for x in callbacks]
        tiny = {"num_features": 4, "l_max": 0, "num_layers": 1, **dict(new)}
        module["model"] = model or module["model"] | tiny
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        OmegaConf.clear_resolver("training_data_stats")  # each run registers its own
        words = ["-cp", str(tmp_path), "-cn", "config", f"hydra.run.dir={name}", *words]
        monkeypatch.setattr("sys.argv", ["nequip-train", *words])
        main()
        return capsys.readouterr().out

    return launch


def shifts(calculator):
    from mlip_muon.trainers.nequip_model import scale_shift_of

    return scale_shift_of(calculator.model).shifts.flatten().tolist()


@pytest.mark.parametrize("is_trainable", [False, True])
def test_the_zero_of_energy_changes_nothing_but_the_stored_shifts(launch, is_trainable):
    new = {"per_type_energy_shifts_trainable": is_trainable}
    assert "offset" not in launch("base", molecules(6), new=new)  # one shift for all elements
    (first, same, _), (_, other, _) = (
        closing(launch(name, frames, model=FROM_BASE), frames)
        for name, frames in (("same", molecules(6)), ("other", molecules(6, ZEROS)))
    )
    assert other == pytest.approx(same, rel=0.01, abs=0.5) and other[0] < first[0]


def test_keep_needs_no_other_line_and_a_resumed_run_keeps_its_shifts(launch):
    launch("base", molecules(6))
    frames, keep = molecules(6, ZEROS), ["mlip_muon.nequip.Keep"]
    first = launch("first", frames, model=FROM_BASE, callbacks=keep)
    assert first.count("offset is fitted") == first.count("To load the result") == 1
    words = "+ckpt_path=first/last.ckpt", "trainer.max_epochs=3"
    second = launch("second", frames, *words, callbacks=keep)
    assert shifts(closing(second, frames)[2]) == shifts(closing(first, frames)[2])
    assert len(drifts(first + second)) == 3


def test_the_users_isolated_atoms_stay(launch):
    frames = molecules(6)
    (mean,) = shifts(closing(launch("base", frames), frames)[2])
    stated = {"C": mean + 0.1, "H": mean, "O": mean - 0.1}
    modifiers = [{"modifier": "modify_PerTypeScaleShift", "shifts": stated}]
    model = {"_target_": "nequip.model.modify", "model": FROM_BASE, "modifiers": modifiers}
    assert shifts(closing(launch("tuned", frames, model=model), frames)[2]) == [*stated.values()]
