"""The posteriors that an inference method can return, each with its own fast and exact answers."""

from pp_bandits.inference.posterior import Posterior
from pp_bandits.inference.posteriors import Betas, Gaussian, Particles

__all__ = ["Betas", "Gaussian", "Particles", "Posterior"]
