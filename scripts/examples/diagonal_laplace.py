"""Your own Gaussian method: the diagonal Laplace of Chapelle and Li (2011), Algorithm 3."""

import jax.numpy as jnp

import pp_bandits as pb


class DiagonalLaplace(pb.GaussianMethod):
    def fit(self, block):
        # In a fold, the block is the new rows under the last fit, so the Hessian's diagonal is
        # the paper's q + sum(x**2 * p * (1 - p)).
        mode = pb.Laplace().fit(block)
        precision = jnp.diag(block.derivatives(mode.mean).hessian)
        return block.fitted(mode.mean, jnp.diag(1 / precision), mode.converged)


if __name__ == "__main__":
    model = pb.models.Logistic(n_arms=3, n_features=6)
    policies = {
        name: pb.Bayes(model, method, pb.rules.Thompson(), refit_every=10)
        for name, method in {"diagonal": DiagonalLaplace(), "full": pb.Laplace()}.items()
    }
    runs = pb.simulate(pb.envs.Dose(), policies, steps=2000, seeds=16)
    print(pb.metrics.table(runs))
