# mlip-muon train acac/train_300K.xyz --out run --config models/acetylacetone.yaml
epochs: 400
validation_fraction: 0.05
compile: true
model:
  layers: 5
  l_max: 3
