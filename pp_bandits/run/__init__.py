"""One learner, and the ways to drive it: simulate, sweep, replay, Agent and check."""
