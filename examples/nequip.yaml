# With your data as frames.xyz in the working directory:
#   nequip-train -cp "$PWD/examples" -cn nequip
# The optimizer section and the last two callbacks are all that concern mlip-muon.
run: [train]
elements: [C, H, O]
cutoff: 4.0

data:
  _target_: nequip.data.datamodule.ASEDataModule
  seed: 0
  split_dataset: {file_path: frames.xyz, train: 0.8, val: 0.2}
  transforms:
    - _target_: nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper
      model_type_names: ${elements}
    - _target_: nequip.data.transforms.NeighborListTransform
      r_max: ${cutoff}
  train_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: 5, shuffle: true}
  val_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: 5}
  stats_manager:
    _target_: nequip.data.CommonDataStatisticsManager
    type_names: ${elements}

trainer:
  _target_: lightning.Trainer
  max_epochs: 10
  logger: false
  gradient_clip_val: 10.0
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      dirpath: ${hydra:runtime.output_dir}
      save_last: true
    - _target_: mlip_muon.nequip.FitOffsets
    - _target_: mlip_muon.nequip.Accelerate

training_module:
  _target_: nequip.train.EMALightningModule
  loss: {_target_: nequip.train.EnergyForceLoss}
  val_metrics: {_target_: nequip.train.EnergyForceMetrics}
  optimizer:
    _target_: mlip_muon.Auto
    param_groups:
      _target_: mlip_muon.param_groups
  lr_scheduler:
    scheduler: {_target_: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: 10}
    interval: epoch
  model:
    _target_: nequip.model.NequIPGNNModel
    seed: 0
    model_dtype: float32
    type_names: ${elements}
    r_max: ${cutoff}
    num_layers: 2
    l_max: 1
    parity: false
    num_features: 16
    avg_num_neighbors: ${training_data_stats:num_neighbors_mean}
    per_type_energy_scales: ${training_data_stats:forces_rms}
    per_type_energy_shifts: ${training_data_stats:per_atom_energy_mean}
