# mlip-muon train acac/train_300K.xyz --out run --config models/acetylacetone.yaml
epochs: 200
optimizer: soap
validation_fraction: 0.05
compile: true
