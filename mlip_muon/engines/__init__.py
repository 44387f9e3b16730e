"""An adapter for each simulation engine that takes no ASE calculator."""
