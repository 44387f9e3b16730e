# mlip-muon train acac/train_300K.xyz --out run --config models/acetylacetone.yaml
epochs: 300
lr: 0.04
weight_decay: 0.002
validation_fraction: 0.05
compile: true
