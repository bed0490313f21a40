"""Showing that a log has not changed: by its chains, by a seal, or to an outsider by a proof."""
