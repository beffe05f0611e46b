"""DeepEP's primitives other than dispatch and combine. The names exist, and using one raises NotImplementedError."""

from __future__ import annotations

from typing import Any, NoReturn


def _missing(name: str) -> NoReturn:
    raise NotImplementedError(f"Crossdock's deep_ep has dispatch and combine only, not the experimental {name}")


class Missing:
    """Stands for a method, static or not."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _missing(self._name)


class _MissingClass:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _missing(type(self).__name__)


class PPBuffer(_MissingClass): ...


class EngramBuffer(_MissingClass): ...


class BucketBuffer(_MissingClass): ...


class BucketSession(_MissingClass): ...


class BufferAllocator(_MissingClass): ...
