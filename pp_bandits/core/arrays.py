"""Names for NumPy arrays on the host. An array in compiled code is a `jax.Array`."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
"""In float32 or float64."""
Integers = NDArray[np.integer]
Mask = NDArray[np.bool_]
Numbers = NDArray[np.integer | np.floating]
