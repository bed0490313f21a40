"""Pure functions on trees, the JSON form of values. `trees` says what a tree is."""
