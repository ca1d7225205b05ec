"""From a NumPyro function to a posterior: conjugate updates, Laplace and NUTS."""
