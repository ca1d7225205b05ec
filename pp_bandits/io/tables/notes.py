"""Tell the user what was changed or left out while reading."""

import logging

note = logging.getLogger("pp_bandits").warning
