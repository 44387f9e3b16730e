"""`accelerate`: the cost of a step, and the time to a trainer's error."""
