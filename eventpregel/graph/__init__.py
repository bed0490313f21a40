"""What users build and call. It compiles a graph to a `Program`, which `runtime` then runs.

`builder`, `functional` and `pregel` are three ways to build a `CompiledGraph`. This package checks
arguments and reads the log, but appends to it only through the runtime.
"""
