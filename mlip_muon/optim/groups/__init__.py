"""Parameter groups: how they are made, completed with options, and loaded."""
