"""Fine-tune CHGNet in its own trainer: `python tune_chgnet.py frames.xyz EPOCHS [CHECKPOINT]`."""

import random
import sys

import ase.io
import torch
from chgnet.data.dataset import StructureData, get_train_val_test_loader
from chgnet.model import CHGNet
from chgnet.trainer import Trainer
from pymatgen.io.ase import AseAtomsAdaptor

from mlip_muon import Auto, energy_offsets

random.seed(0)  # so that a resumed run holds out the same frames
torch.manual_seed(0)
frames, epochs = ase.io.read(sys.argv[1], ":"), int(sys.argv[2])
saved = torch.load(sys.argv[3], weights_only=True) if sys.argv[3:] else None
structures = [AseAtomsAdaptor.get_structure(x) for x in frames]
data = StructureData(
    structures,
    [x.get_potential_energy() / len(x) for x in frames],
    [x.get_forces() for x in frames],
)
loaders = get_train_val_test_loader(data, batch_size=1, val_ratio=0.2, return_test=False)

model = CHGNet.from_dict(saved["model"]) if saved else CHGNet.load(model_name="0.3.0")
if not saved:  # give the model your data's zero of energy
    predicted = [len(x) * float(model.predict_structure(x, task="e")["e"]) for x in structures]
    references = model.composition_model.fc.weight[0]  # from hydrogen on
    references += references.new_tensor(energy_offsets(frames, predicted)[1 : 1 + len(references)])
trainer = Trainer(model, targets="ef", criterion="Huber", epochs=epochs)
trainer.optimizer = Auto(model)
# CHGNet steps its schedule ten times an epoch.
trainer.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(trainer.optimizer, 10 * epochs, 0.01)
if saved:  # in place of Trainer.load, which makes an Adam
    trainer.optimizer.load_state_dict(saved["optimizer"])
    trainer.scheduler.load_state_dict(saved["scheduler"])
    trainer.training_history = saved["training_history"]
    trainer.starting_epoch = len(trainer.training_history["e"]["train"])
trainer.train(*loaders, save_dir="tuned")
