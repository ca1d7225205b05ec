"""Ways to run a policy: in simulation, on a log, and one decision at a time."""
