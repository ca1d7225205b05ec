"""Fits, comparisons, estimates and metrics."""
