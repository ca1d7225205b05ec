"""A Gaussian in blocks, and Newton's method for finding one."""
