"""The same as `pp-bandits bernoulli`."""

import sys

from pp_bandits.cli import main

sys.exit(main(["bernoulli", *sys.argv[1:]]))
