"""The ready-made studies behind the command line. Each returns a Report."""
