"""Checks the types of arguments, where torch's own message would be a schema. C++ checks their values."""

import numbers


def check_type(name: str, value: object, expected: type, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    is_flag = isinstance(value, bool) and expected is not bool
    if is_flag or not isinstance(value, numbers.Integral if expected is int else expected):
        raise TypeError(f"{name} must be {expected.__name__}{' or None' if optional else ''}, got {value!r}")
