#!/usr/bin/env bash
# MACE's own trainer with Auto. Run it where mace-torch and mlip-muon are installed, with your data
# as frames.xyz in the working directory. Further arguments go to MACE.
exec python -m mlip_muon.mace \
    --name example --train_file frames.xyz --valid_fraction 0.2 \
    --energy_key energy --forces_key forces --E0s average --r_max 4.0 \
    --hidden_irreps 16x0e+16x1o --max_ell 2 --correlation 2 --batch_size 5 --valid_batch_size 2 \
    --max_num_epochs 10 --default_dtype float32 --plot False "$@"
