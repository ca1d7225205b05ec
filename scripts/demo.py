"""The same as `pp-bandits demo`."""

import sys

from pp_bandits.cli import main

sys.exit(main(["demo", *sys.argv[1:]]))
