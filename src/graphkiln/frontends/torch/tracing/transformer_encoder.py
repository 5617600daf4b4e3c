"""Give `nn.TransformerEncoder` the results of its fast path, which cannot be traced.

In inference that path drops the padded positions, and puts zeros there before the final norm.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def zeroing_padding(module: Any) -> Iterator[None]:
    with ExitStack() as stack:
        for part in module.modules():
            if _has_fast_path(part):
                _hook(part, stack)
        yield


def _has_fast_path(part: Any) -> bool:
    return (
        isinstance(part, torch.nn.TransformerEncoder)
        and getattr(part, "use_nested_tensor", False)
        and torch.backends.mha.get_fastpath_enabled()
    )


def _hook(encoder: Any, stack: ExitStack) -> None:
    def zero(_layer: Any, _: Any, given: dict[str, Any], result: Any) -> Any:
        padding = given.get("src_key_padding_mask")
        if padding is None or given.get("src_mask") is not None or result.ndim != 3:
            return result
        padded = padding.bool()
        # The fast path is left unless all the padding of every row is at its end.
        counts = padded.logical_not().sum(1, keepdim=True)
        at_end = torch.arange(padded.shape[1], device=padded.device) >= counts
        return result.masked_fill((padded & (padded == at_end).all()).unsqueeze(-1), 0)

    stack.enter_context(encoder.layers[-1].register_forward_hook(zero, with_kwargs=True))
