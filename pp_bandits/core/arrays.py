"""Names for NumPy arrays on the host. An array in compiled code is a `jax.Array`."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.floating]
"""In float32 or float64."""
Integers = NDArray[np.integer]
Mask = NDArray[np.bool_]
Numbers = NDArray[np.integer | np.floating]
Variable = tuple[str | tuple[str, ...], ArrayLike]
"""The names of some axes and an array with those axes, as xarray takes a variable."""
