"""What a model holds: its blocks, and the plan that says what is done with each."""
