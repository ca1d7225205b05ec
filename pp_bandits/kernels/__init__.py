"""Small numerical kernels, shaped so that XLA vectorises them across runs."""
