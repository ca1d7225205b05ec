"""All that reaches into JAX or XLA, behind plain functions, so a new JAX can break only this."""
