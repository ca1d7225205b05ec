"""Bayesian bandits: any NumPyro model, inference method, rule and environment, in one loop."""

import lazy_loader

# The public names are those in __init__.pyi. Each is imported on first use, so that the command can
# answer Ctrl-C before JAX has loaded.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
