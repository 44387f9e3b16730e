"""All that exists only for older releases. Only importing and loading reach it, never a step."""
