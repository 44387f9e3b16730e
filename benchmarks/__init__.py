"""The benchmarks and their records. Run each from the root of a clone, with `python -m`."""
