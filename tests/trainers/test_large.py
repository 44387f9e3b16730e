"""MatterSim and fairchem, which share an environment of gigabytes: each trains and resumes."""

import ase.io
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from mlip_muon import Auto
from mlip_muon.trainers.fairchem import read_checkpoint
from tests.conftest import ROOT
from tests.structures import emt_frames
from tests.trainers.conftest import assert_ran

EXAMPLES = ROOT / "examples"


def test_mattersim(in_large, tmp_path):
    ase.io.write(tmp_path / "frames.xyz", emt_frames(5))
    in_large("python", ROOT / "tests/trainers/large_layouts.py")  # it also writes a small model
    for epochs, start in ("1", "small/model.pth"), ("2", "tuned/last_model.pth"):
        in_large("python", EXAMPLES / "tune_mattersim.py", "frames.xyz", epochs, start)
    saved = torch.load(tmp_path / "tuned/last_model.pth", weights_only=True)
    assert_ran(saved["optimizer"]["param_groups"], 4, pretrained=False)  # it is a drawn model


def test_fairchem_resumes_training_and_fine_tuning(in_large, tmp_path):
    def run_and_resume(config, pretrained):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        in_large("fairchem", "-c", tmp_path / "config.yaml")
        (middle,) = tmp_path.glob(f"{config['job']['run_dir']}/*/checkpoints/step_2")
        final = middle.with_name("final")
        whole = final.rename(middle.parent.with_name("whole"))
        in_large("fairchem", "-c", middle / "resume.yaml")
        before, expected, resumed = map(unit_state, (middle, whole, final))
        # For the first checkpoint, torch makes the state by one more step, with zero gradients.
        assert_ran(resumed["optim"]["param_groups"], 4 + 1, pretrained)
        start, end, found = (
            torch.cat([x["model"][name].flatten() for name in expected["optim"]["state"]])
            for x in (before, expected, resumed)
        )
        assert (found - end).norm() < 0.05 * (end - start).norm()
        return whole

    def unit_state(folder):
        dcp_to_torch_save(folder, tmp_path / "state.pt")
        return torch.load(tmp_path / "state.pt", weights_only=False)["unit_state"]

    ase.io.write(tmp_path / "frames.db", emt_frames(8))
    config = yaml.safe_load((EXAMPLES / "fairchem.yaml").read_text()) | {"epochs": 2}
    unit = config["runner"]["train_eval_unit"]
    unit["save_inference_ckpt"] = True
    trained = run_and_resume(config, pretrained=False)

    config["job"]["run_dir"] = "tuned"
    unit["model"] = {
        "_target_": "fairchem.core.units.mlip_unit.mlip_unit.initialize_finetuning_model",
        "checkpoint_location": str(trained / "inference_ckpt.pt"),
    }
    run_and_resume(config, pretrained=True)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("options", "outputs"), [({"pretrained": True}, 128), ({"refresh": 2}, 8)])
def test_the_options_in_fairchems_checkpoint_win(options, outputs, tmp_path):
    """It needs no fairchem, and so runs everywhere."""

    def unit_state(model, optimizer):
        return dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))

    def train(model, optimizer, batches):
        for x in batches:
            model(x).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    model, other, batches = (
        torch.nn.Linear(200, outputs),
        torch.nn.Linear(200, outputs),
        torch.randn(12, 4, 200),
    )
    optimizer = Auto([{"params": model.named_parameters(), **options}])
    resumed = Auto([{"params": other.named_parameters()}])
    train(model, optimizer, batches[:6])
    stored, fresh = unit_state(model, optimizer), unit_state(other, resumed)
    dcp.save({"unit_state": stored}, checkpoint_id=tmp_path)
    state = read_checkpoint(tmp_path, fresh)
    set_state_dict(other, resumed, model_state_dict=state["model"], optim_state_dict=state["optim"])
    train(model, optimizer, batches[6:])
    train(other, resumed, batches[6:])
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert all(options.items() <= group.items() for group in resumed.param_groups)
