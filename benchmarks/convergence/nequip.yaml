# The loss, averaging and plateau schedule of NequIP's tutorial, on a small network.
run: [train, val, test]
elements: [C, H, O]
cutoff: 4.0

data:
  _target_: nequip.data.datamodule.ASEDataModule
  seed: 0
  train_file_path: train.xyz
  val_file_path: validation.xyz
  test_file_path: test.xyz
  transforms:
    - _target_: nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper
      model_type_names: ${elements}
    - _target_: nequip.data.transforms.NeighborListTransform
      r_max: ${cutoff}
  train_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: "???", shuffle: true}
  val_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: 50}
  test_dataloader: ${data.val_dataloader}
  stats_manager:
    _target_: nequip.data.CommonDataStatisticsManager
    type_names: ${elements}

trainer:
  _target_: lightning.Trainer
  max_epochs: ???
  accelerator: ???
  enable_progress_bar: false
  logger: {_target_: lightning.pytorch.loggers.CSVLogger, save_dir: ., name: log, version: 0}
  callbacks:
    - _target_: lightning.pytorch.callbacks.ModelCheckpoint
      monitor: val0_epoch/weighted_sum
      dirpath: .

training_module:
  _target_: nequip.train.EMALightningModule
  ema_decay: 0.999
  loss: {_target_: nequip.train.EnergyForceLoss}
  val_metrics: {_target_: nequip.train.EnergyForceMetrics}
  test_metrics: ${training_module.val_metrics}
  optimizer:
    _target_: benchmarks.convergence.their_trainers.NequIPOptimizer
    job: ???
    param_groups: {_target_: benchmarks.convergence.their_trainers.nequip_groups}
  lr_scheduler:
    scheduler:
      _target_: torch.optim.lr_scheduler.ReduceLROnPlateau
      factor: 0.6
      patience: 5
      threshold: 0.2
      min_lr: 1.0e-6
    monitor: val0_epoch/weighted_sum
    interval: epoch
  model:
    _target_: nequip.model.NequIPGNNModel
    seed: ???
    model_dtype: float32
    type_names: ${elements}
    r_max: ${cutoff}
    num_layers: 2
    l_max: 1
    parity: false
    num_features: ???
    radial_mlp_width: 32
    avg_num_neighbors: ${training_data_stats:num_neighbors_mean}
    per_type_energy_scales: ${training_data_stats:forces_rms}
    per_type_energy_shifts: ${training_data_stats:per_atom_energy_mean}
