"""Operators that move blocks of an image between its channels and its spatial axes."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.onnx.arguments import sizes_argument
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.tensor import Tensor


def _channels_first(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise UnsupportedError(f"the mode '{mode}' is not supported")
    return mode == "CRD"


@converts("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.depth_to_space(x, blocksize, _channels_first(mode))


@converts("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.space_to_depth(x, blocksize, _channels_first(mode))


@converts("Col2Im", since=18)
def columns_to_image(
    x: Tensor,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    image, window = sizes_argument(image_shape), sizes_argument(block_shape, low=1)
    rank = len(image)
    padding = list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
    ones = [1] * rank
    return ops.columns_to_image(x, image, window, strides or ones, dilations or ones, padding)
