"""What users build and call. It compiles a graph to a `Program`, which `runtime` then runs."""
