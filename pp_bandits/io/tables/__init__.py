"""Users' files as columns of numbers and labels."""
