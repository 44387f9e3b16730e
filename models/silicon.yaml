# mlip-muon train si/train.xyz --out run --config models/silicon.yaml
epochs: 24
optimizer: auto
lr: 0.3
energy_weight: 40
validation_fraction: 0.05
compile: true
model:
  layers: 4
  l_max: 3
  width: 16
