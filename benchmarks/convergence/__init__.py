"""Force error against steps and time, for each optimizer on each case."""
