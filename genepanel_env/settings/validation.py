"""Validation and conversion of settings fields."""

from collections.abc import Sequence
from dataclasses import fields
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, cast

from ..errors import InputError


def extract_settings[Settings](settings: Any, settings_type: type[Settings]) -> Settings:
    """Return an instance of `settings_type` with the values that `settings` has for its fields."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings_type)}  # type: ignore[arg-type]
    return settings_type(**values)


def check_ranges(settings: Any, **bounds: tuple[float, float | None]) -> None:
    """Raise `InputError` if a named field is neither None nor within its inclusive `(low, high)`."""
    for name, (low, high) in bounds.items():
        if (value := getattr(settings, name)) is None:
            continue
        if not isinstance(value, Real):
            raise InputError(f"{format_option(name)} must be a number, not {value!r}")
        if not low <= cast(float, value) <= (1e18 if high is None else high):
            expected = f"at least {low}" if high is None else f"from {low} to {high}"
            raise InputError(f"{format_option(name)} must be {expected}, not {value}")


def check_integers(settings: Any, **bounds: tuple[int, int | None]) -> None:
    """Apply `check_ranges` to fields that must also be integers, and convert them to `int`."""
    for name in bounds:
        if (value := getattr(settings, name)) is not None:
            if not isinstance(value, Integral):
                raise InputError(f"{format_option(name)} must be an integer, not {value!r}")
            object.__setattr__(settings, name, int(value))  # JSON cannot encode NumPy integers.
    check_ranges(settings, **bounds)


def check_booleans(settings: Any) -> None:
    """Raise `InputError` if a `bool` field has another value, such as the string "False", which is true."""
    for field in fields(settings):
        if field.type is bool and (value := getattr(settings, field.name)) not in (True, False):
            raise InputError(f"{field.name} must be True or False, not {value!r}")


def check_choices(settings: Any, **literals: Any) -> None:
    """Raise `InputError` if a named field has a value outside its `Literal` type."""
    for name, literal in literals.items():
        for value in to_string_tuple(getattr(settings, name)):
            if value not in literal.__args__:
                raise InputError(f"{format_option(name)} takes {', '.join(literal.__args__)}, not {value!r}")


def format_option(name: str) -> str:
    """Return the command-line option of the field `name`."""
    return "--" + name.replace("_", "-")


def to_string_tuple(value: str | PathLike | Sequence[str | PathLike] | None) -> tuple[str, ...]:
    """Return one string or path, a sequence of them, or None as a tuple of strings."""
    if isinstance(value, str | PathLike):
        value = [value]
    return () if value is None else tuple(str(fspath(item)) for item in value)
