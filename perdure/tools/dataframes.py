"""The contents of data frames and arrays, whose own text leaves rows out.

None of their libraries is imported here. A value can only be of one that is already loaded.
"""

import sys
from typing import Any

_EXPORTS = ("to_pylist", "tolist", "to_list")


def unpack(value: Any) -> Any:
    """A frame, an array or one of their scalars in plainer terms; any other value as it is."""
    if pandas := sys.modules.get("pandas"):
        if isinstance(value, pandas.DataFrame | pandas.Series):
            return _pandas_table(pandas, value)
        if value is pandas.NA or value is pandas.NaT:
            return None
        if isinstance(value, pandas.Timestamp | pandas.Timedelta):  # they have nanoseconds
            return value.isoformat()
    if (polars := sys.modules.get("polars")) and isinstance(value, polars.DataFrame):
        return {"columns": value.columns, "rows": value.rows()}
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray | numpy.generic):
        return _numpy_items(numpy, value)
    for export in _EXPORTS:  # other arrays, such as those of Arrow and PyTorch
        if callable(getattr(type(value), export, None)):
            return getattr(value, export)()
    return value


def _pandas_table(pandas: Any, value: Any) -> dict[str, Any]:
    if isinstance(value, pandas.Series):
        value = value.to_frame("value" if value.name is None else value.name)
    if any(value.index.names) or not value.index.equals(pandas.RangeIndex(len(value))):
        value = value.reset_index(allow_duplicates=True)
    return {"columns": list(value.columns), "rows": list(value.itertuples(index=False, name=None))}


def _numpy_items(numpy: Any, value: Any) -> Any:
    if names := value.dtype.names:
        return list(value) if value.ndim else {name: value[name] for name in names}
    # `tolist` turns a time in nanoseconds into a bare integer, and leaves a long double as it is.
    if value.dtype.kind in "Mm" or value.dtype.type in (numpy.longdouble, numpy.clongdouble):
        return list(value) if value.ndim else str(value)
    return value.tolist()
