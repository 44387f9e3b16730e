"""How any rule is run: batching, skipping, the rate and the decay."""
