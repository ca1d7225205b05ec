"""Fit a normal regression that leaves its prior or its noise to the rewards, in any unit."""
