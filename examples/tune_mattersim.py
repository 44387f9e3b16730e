"""Fine-tune MatterSim in its own trainer: `python tune_mattersim.py frames.xyz EPOCHS MODEL`.

MODEL is a name such as mattersim-v1.0.0-1m, or tuned/last_model.pth to resume.
"""

import sys

import ase.io
import torch
from mattersim.datasets.utils.build import build_dataloader
from mattersim.forcefield.potential import Potential

from mlip_muon import Auto, energy_offsets

frames, epochs, start = ase.io.read(sys.argv[1], ":"), int(sys.argv[2]), sys.argv[3]
held = max(len(frames) // 5, 1)
loaders = [
    build_dataloader(
        part,
        [x.get_potential_energy() for x in part],
        [x.get_forces() for x in part],
        batch_size=2,
        shuffle=True,
    )
    for part in (frames[held:], frames[:held])
]

model = Potential.from_checkpoint(start, load_training_state=False).model
potential = Potential(model, optimizer=Auto(model))
if start.startswith("tuned/"):  # from_checkpoint would make an Adam
    saved = torch.load(start, weights_only=True)
    for name in "optimizer", "scheduler", "ema":
        getattr(potential, name).load_state_dict(saved[name])
    potential.last_epoch = saved["last_epoch"]
else:  # give the model your data's zero of energy
    predicted = potential.predict_properties(build_dataloader(frames, only_inference=True))[0]
    shifts = model.normalizer.shift  # by atomic number
    shifts += shifts.new_tensor(energy_offsets(frames, predicted)[: len(shifts)])
potential.train_model(
    *loaders, include_forces=True, epochs=epochs, save_checkpoint=True, save_path="tuned"
)
