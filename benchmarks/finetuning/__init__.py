"""Fine-tuning of two foundation models: `python -m benchmarks.finetuning`."""
