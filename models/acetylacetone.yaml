# mlip-muon train acac/train_300K.xyz --out run --config models/acetylacetone.yaml
epochs: 200
validation_fraction: 0.05
compile: true
