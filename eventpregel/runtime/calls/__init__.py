"""What a node's code calls: effects, tasks, interrupts, the store and the cache.

Each finds its task through `state.scope`, and reaches the log only through that task's recorder.
"""
