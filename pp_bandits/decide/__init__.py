"""Rules, baselines, and the policy made from a model."""
