"""One adapter for each trainer that does not take an optimizer as it is."""
