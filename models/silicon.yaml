# mlip-muon train si/train.xyz --out run --config models/silicon.yaml
epochs: 120
batch_size: 2
lr: 0.04
energy_weight: 20
validation_fraction: 0.05
compile: true
