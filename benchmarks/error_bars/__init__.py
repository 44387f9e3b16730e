"""Error bars against a committee, the frames that they choose, and holes in the energy."""
