"""From a density to a posterior, one file a method."""
