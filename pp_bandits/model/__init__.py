"""A NumPyro function as a density, its proved structure, and the built-in models."""
