"""The same as `pp-bandits compare`."""

import sys

from pp_bandits.cli import main

sys.exit(main(["compare", *sys.argv[1:]]))
