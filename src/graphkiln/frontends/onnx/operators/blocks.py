"""Operators that move blocks of an image between its channels and its spatial axes."""

from collections.abc import Sequence

from graphkiln import ops
from graphkiln.errors import UnsupportedError
from graphkiln.frontends.common.arguments import counted
from graphkiln.frontends.common.contract import Rank3, Rank4
from graphkiln.frontends.onnx.registry import converts
from graphkiln.ir.tensor import Tensor


def _channels_first(mode: str) -> bool:
    if mode not in ("DCR", "CRD"):
        raise UnsupportedError(f"the mode '{mode}' is not supported")
    return mode == "CRD"


@converts("DepthToSpace")
def depth_to_space(x: Rank4, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.depth_to_space(x, blocksize, _channels_first(mode))


@converts("SpaceToDepth")
def space_to_depth(x: Rank4, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return ops.space_to_depth(x, blocksize, _channels_first(mode))


@converts("Col2Im", since=18)
def col2im(
    x: Rank3,
    image_shape: Tensor,
    block_shape: Tensor,
    *,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
) -> Tensor:
    image, window = ops.read_sizes(image_shape), ops.read_sizes(block_shape, low=1)
    rank = len(image)
    pads = counted("pads", pads or [0] * 2 * rank, 2 * rank)
    return ops.col2im(
        x,
        image,
        counted("block_shape", window, rank),
        counted("strides", strides or [1] * rank, rank),
        counted("dilations", dilations or [1] * rank, rank),
        list(zip(pads[:rank], pads[rank:], strict=True)),
    )
