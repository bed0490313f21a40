"""Storage: the codec, the hash chain, snapshots and the databases."""
