"""Numbers with intervals over seeds, from the result of `pb.simulate` or `pb.sweep`."""

from pp_bandits.analyse.metrics import *  # noqa: F403
from pp_bandits.analyse.metrics import __all__ as __all__
