"""Keeps an axis that a reshape made as its factors, where they lie apart in memory.

PyTorch exports a group norm as a norm over one axis that joins channels, rows and columns. In a
channels-last image no order of the joined axes follows memory, but an order of the factors does.
"""

from graphkiln.ir import limits, sizes
from graphkiln.ir.addressing import flatten, indices_of, unflatten
from graphkiln.ir.estimate import Estimate
from graphkiln.ir.loop_nests import factor_extent
from graphkiln.ir.primitives import Map
from graphkiln.ir.rewrite import Rewriter, bind, substitute
from graphkiln.ir.sizes import Index
from graphkiln.ir.tensor import Tensor


def factor_axes(tensor: Tensor, estimate: Estimate) -> Tensor:
    """The map with its axes split, of which `tensor` becomes a view; or else `tensor` itself.

    Axes are split if the largest operand is contiguous along a factor that is not its axis's last.
    """
    op = tensor.op
    assert isinstance(op, Map)
    load = max(op.loads, key=lambda x: estimate(x.tensor.size), default=None)
    if load is None or load.lookups:
        return tensor
    address = flatten(load.indices, load.tensor.shape)
    extents = [factor_extent(variable, [address]) for variable in tensor.indices]
    shape = [extent for factors in extents for extent in factors]
    if len(shape) == tensor.rank or len(shape) > limits.MOST_RANK:
        return tensor
    variables = iter(indices_of(shape))
    factors = [[next(variables) for _ in axis] for axis in extents]
    values = bind(tensor.indices, list(map(flatten, factors, extents)))
    address = Rewriter(values).size(address)
    leading = (v for axis in factors for v in axis[:-1] if isinstance(v, Index))
    if all(sizes.slope_of(address, variable) != 1 for variable in leading):
        return tensor
    factored = Tensor(Map(substitute(op.body, values)), shape, tensor.dtype)
    positions = map(unflatten, tensor.indices, extents)
    tensor.op = Map(factored[[i for axis in positions for i in axis]])
    return factored
