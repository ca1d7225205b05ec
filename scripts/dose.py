"""The same as `pp-bandits dose`."""

import sys

from pp_bandits.cli import main

sys.exit(main(["dose", *sys.argv[1:]]))
