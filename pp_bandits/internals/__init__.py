"""All that reaches into JAX or XLA, behind plain functions. A new JAX can break only this folder."""
