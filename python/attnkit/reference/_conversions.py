"""Between the caller's arrays and the NumPy ones in which the reference computes."""

from typing import Any

import numpy as np

from attnkit._arrays import AnyArray, DType, library_of


def as_numpy(x: Any) -> Any:
    return x.detach().cpu().numpy() if hasattr(x, "detach") else np.asarray(x)


def as_f64(x: Any) -> Any:
    return as_numpy(x.double() if hasattr(x, "double") else x).astype(np.float64)


def like(model: AnyArray, x: Any, dtype: DType = None) -> AnyArray:
    return library_of(model).asarray(np.array(x), dtype=dtype)
