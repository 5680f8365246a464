"""Makes Ray Data's frames fit for LightGBM."""

from __future__ import annotations

from typing import Any

_MASKED_TYPES = {"i": "Int{}", "u": "UInt{}", "f": "Float{}", "b": "boolean"}  # by NumPy's kind


def normalize_pandas_for_lightgbm(df: Any) -> Any:
    """Returns the frame with pandas' own types in place of Arrow's numbers and booleans, which LightGBM refuses."""
    import pandas

    arrow_types = {name: kind for name, kind in df.dtypes.items() if isinstance(kind, pandas.ArrowDtype)}
    return df.astype(
        {
            name: _MASKED_TYPES[kind.kind].format(8 * kind.itemsize)
            for name, kind in arrow_types.items()
            if kind.kind in _MASKED_TYPES
        }
    )
