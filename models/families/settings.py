"""Typed access to the keys of a config.json."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any


class Settings:
    """A JSON object whose getters refuse a wrong value by its key.

    A key that is absent or null takes the default, and is an error where there is none.
    """

    def __init__(
        self, values: Mapping[str, Any], prefix: str = "", defaults: Mapping[str, Any] | None = None
    ) -> None:
        self._stated, self._defaults, self._prefix = values, defaults or {}, prefix
        self.values = {**self._defaults, **values}

    @property
    def stated(self) -> "Settings":
        """What the file says, without the defaults."""
        return Settings(self._stated, self._prefix)

    @property
    def defaults(self) -> "Settings":
        """What `with_defaults` was given."""
        return Settings(self._defaults, self._prefix)

    def has(self, key: str) -> bool:
        """Whether the key is there and not null."""
        return self.values.get(key) is not None

    def with_defaults(self, **defaults: Any) -> "Settings":
        """Fill in absent keys only: for some, null means something else."""
        return Settings(self._stated, self._prefix, {**defaults, **self._defaults})

    def integer(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        wanted = f"an integer of at least {least}"
        return int(self._get(key, default, wanted, lambda v: _is_whole(v) and v >= least))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._get(key, default, "a number above 0", lambda v: _is_real(v) and v > 0))

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._get(key, default, "true or false", lambda v: v in (True, False)))

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, default, "a string", lambda v: isinstance(v, str)))

    def texts(self, key: str) -> list[str]:
        def accepts(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(item, str) for item in value)

        return list(self._get(key, [], "a list of strings", accepts))

    def indices(self, key: str) -> tuple[int, ...]:
        """A list of layers or tokens. One of them may stand alone."""

        def listed(value: Any) -> list[Any]:
            return value if isinstance(value, list) else [value]

        def accepts(value: Any) -> bool:
            return all(_is_whole(item) and item >= 0 for item in listed(value))

        return tuple(map(int, listed(self._get(key, [], "integers of at least 0", accepts))))

    def section(self, key: str) -> "Settings":
        """A nested object, empty where there is none."""
        values = self._get(key, {}, "an object", lambda v: isinstance(v, dict))
        return Settings(values, f"{self._prefix}{key}.")

    def _get(self, key: str, default: Any, wanted: str, accepts: Callable[[Any], bool]) -> Any:
        if not self.has(key):
            if default is None:
                raise ValueError(f"{self._prefix}{key} is missing; it must be {wanted}")
            return default
        value = self.values[key]
        if not accepts(value):
            got = json.dumps(value, ensure_ascii=False)
            raise ValueError(f"{self._prefix}{key} must be {wanted}, got {got}")
        return value


def _is_real(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _is_whole(value: Any) -> bool:
    return _is_real(value) and value == int(value)
