"""The pure heart: events, channels, deltas, the fold, the planner and the barrier. No I/O."""
