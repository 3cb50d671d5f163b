"""Aliases for the NumPy array types that pass between pipeline steps."""

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.float64]
type FeatureArray = NDArray[np.float32]
type IntArray = NDArray[np.int64]
type BoolArray = NDArray[np.bool_]
type PixelArray = NDArray[np.uint8]
