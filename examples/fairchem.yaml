# A small UMA. With your frames in the ASE database frames.db in the working directory:
#   fairchem -c "$PWD/examples/fairchem.yaml"
# The two marked lines are all that concerns mlip-muon.
job:
  device_type: CPU
  scheduler: {mode: LOCAL}
  debug: true
  run_dir: runs
epochs: 10
tasks:
  - &forces
    _target_: fairchem.core.units.mlip_unit.mlip_unit.Task
    name: forces
    level: atom
    property: forces
    datasets: [omol]
    out_spec: {dim: [3], dtype: float32}
    normalizer: {_target_: fairchem.core.modules.normalization.normalizer.Normalizer, rmsd: 1.0}
    loss_fn:
      _target_: fairchem.core.modules.loss.DDPMTLoss
      loss_fn: {_target_: fairchem.core.modules.loss.L2NormLoss}
    metrics: [mae]
  - <<: *forces
    name: energy
    level: system
    property: energy
    out_spec: {dim: [1], dtype: float32}
    loss_fn:
      _target_: fairchem.core.modules.loss.DDPMTLoss
      loss_fn: {_target_: fairchem.core.modules.loss.PerAtomMAELoss}
loader:
  _target_: fairchem.core.components.common.dataloader_builder.get_dataloader
  num_workers: 0
  dataset:
    _target_: fairchem.core.datasets.mt_concat_dataset.create_concat_dataset
    combined_dataset_config: {sampling: {type: temperature, temperature: 1.0}}
    dataset_configs:
      omol:
        format: ase_db
        splits: {train: {src: frames.db}}
        a2g_args: {r_energy: true, r_forces: true}
        transforms: {common_transform: {dataset_name: omol}}
  batch_sampler_fn:
    _target_: fairchem.core.common.data_parallel.BalancedBatchSampler
    _partial_: true
    batch_size: 4
    shuffle: true
    on_error: warn_and_no_balance
    seed: 0
  collate_fn:
    _target_: fairchem.core.units.mlip_unit.mlip_unit.mt_collater_adapter
    tasks: ${tasks}
runner:
  _target_: fairchem.core.components.train.train_runner.TrainEvalRunner
  train_dataloader: ${loader}
  eval_dataloader: ${loader}
  max_epochs: ${epochs}
  callbacks:
    - _target_: fairchem.core.components.train.train_runner.TrainCheckpointCallback
      checkpoint_every_n_steps: 2
  train_eval_unit:
    _target_: mlip_muon.trainers.fairchem.MLIPTrainEvalUnit  # <-
    optimizer_fn: {_target_: mlip_muon.Auto, _partial_: true}  # <-
    job_config: ${job}
    tasks: ${tasks}
    save_inference_ckpt: false
    cosine_lr_scheduler_fn:
      _target_: fairchem.core.units.mlip_unit.mlip_unit._get_consine_lr_scheduler
      _partial_: true
      warmup_factor: 0.2
      warmup_epochs: 0.01
      lr_min_factor: 0.01
      epochs: ${epochs}
    model:
      _target_: fairchem.core.models.base.HydraModel
      model_id: example-1  # fairchem loads no UMA without one
      pass_through_head_outputs: true
      heads: {efs: {module: fairchem.core.models.uma.escn_md.MLP_EFS_Head}}
      backbone:
        model: fairchem.core.models.uma.escn_moe.eSCNMDMoeBackbone
        dataset_mapping: {omol: omol}
        otf_graph: true
        direct_forces: false
        ff_type: spectral
        num_experts: 2
        sphere_channels: 16
        hidden_channels: 16
        edge_channels: 16
        num_distance_basis: 16
