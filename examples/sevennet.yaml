# Fine-tune SevenNet-0. With your data as frames.xyz in the working directory:
#   mlip-muon-sevenn examples/sevennet.yaml -s
# Add --keep if the model must not forget the other chemistry.
# It is an ordinary input of `sevenn`. Nothing in it concerns mlip-muon.
model:  # SevenNet-0's architecture
  chemical_species: Auto
  cutoff: 5.0
  channel: 128
  is_parity: false
  lmax: 2
  num_convolution_layer: 5
  irreps_manual: [128x0e, &hidden 128x0e+64x1e+32x2e, *hidden, *hidden, *hidden, 128x0e]
  weight_nn_hidden_neurons: [64, 64]
  cutoff_function: {cutoff_function_name: XPLOR, cutoff_on: 4.5}
  self_connection_type: linear
train:
  epoch: 10
  per_epoch: 1
  is_train_stress: false
  force_loss_weight: 1.0
  error_record: [[Energy, RMSE], [Force, RMSE], [TotalLoss, None]]
  scheduler: exponentiallr
  scheduler_param: {gamma: 0.8}
  continue: {checkpoint: 7net-0, reset_optimizer: true, reset_scheduler: true, reset_epoch: true}
data:
  batch_size: 2
  load_trainset_path: [frames.xyz]
