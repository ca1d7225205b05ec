"""The posteriors that an inference method can return, each with its own fast and exact answers."""

from pp_bandits.inference.posteriors import Betas, Gaussian, Particles, Posterior

__all__ = ["Betas", "Gaussian", "Particles", "Posterior"]
