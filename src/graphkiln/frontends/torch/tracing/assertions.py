"""Keep the assertions about data that tracing would drop, or take for a branch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols


@contextmanager
def keeping_assertions() -> Iterator[None]:
    plain_assert, plain_check = torch._assert, torch._check_with

    def assert_(condition: Any, message: str) -> None:
        if isinstance(condition, torch.Tensor):
            torch._assert_async(condition, str(message))
        elif _from_data(condition):
            torch._check(condition, lambda: message)
        else:
            plain_assert(condition, message)

    def check(kind: type, condition: Any, message: Any) -> None:
        # PyTorch keeps a check of whole numbers by itself.
        if not all(x.is_integer for x in _from_data(condition)):
            text = message() if callable(message) else message or "a `torch._check` failed"
            torch.ops.aten._assert_scalar(condition, str(text))
        plain_check(kind, condition, message)

    with mock.patch.multiple(torch, _assert=assert_, _check_with=check):
        yield


def _from_data(condition: Any) -> list[Any]:
    return list(free_unbacked_symbols(condition)) if isinstance(condition, torch.SymBool) else []
