# mlip-muon train acac/train_300K.xyz --out run --config models/acetylacetone.yaml
epochs: 160
lr: 0.04
weight_decay: 0.003
compile: true
