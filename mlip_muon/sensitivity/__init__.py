"""How a model's forces answer to its weights. It stands on `optim`, and may import ASE."""
