"""TensorList, and 1.x's TensorArray.

An array's operators are put in order by a "flow" that each takes and gives. Here the flow is the
list itself, which leaves the handle with nothing to do.
"""

from dataclasses import replace

from graphkiln import ops
from graphkiln.frontends.common.arguments import counted, size_argument
from graphkiln.frontends.common.contract import Scalar, Vector, Vectors
from graphkiln.frontends.tensorflow.graph.attributes import PartialShape
from graphkiln.frontends.tensorflow.registry import converts
from graphkiln.frontends.tensorflow.translation.arguments import real_dtype
from graphkiln.ir import scope, sizes
from graphkiln.ir.dtypes import INT32, INT64
from graphkiln.ir.eval import known
from graphkiln.ir.sizes import Size
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.control import lists, sequences
from graphkiln.ops.control.lists import TensorList


def _declared(shape: Tensor) -> list[Size | None] | None:
    """-1 stands for an unknown size or, as a scalar, for an unknown rank."""
    found = known.known_sizes(shape) if shape.rank else None
    return None if found is None else [n if sizes.at_most(0, n) else None for n in found]


def _told(x: TensorList, shape: list[Size | None] | PartialShape) -> TensorList:
    """The list with the item shape that a reading node declares, for items never set."""
    if shape is None:
        return x
    own = x.item_shape or shape
    pairs = zip(own, counted("element_shape", shape, len(own)), strict=True)
    return replace(x, item_shape=tuple(b if a is None else a for a, b in pairs))


@converts("TensorListReserve")
def reserve(shape: Tensor, length: Tensor, *, element_dtype: int) -> TensorList:
    count = size_argument(length, "num_elements")
    return lists.reserve(count, real_dtype(element_dtype), _declared(shape))


@converts("EmptyTensorList")
def empty(shape: Tensor, most: Tensor, *, element_dtype: int) -> TensorList:
    return lists.reserve(0, real_dtype(element_dtype), _declared(shape), grows=True)


@converts("TensorListFromTensor")
def from_tensor(rows: Vectors, shape: Tensor) -> TensorList:
    return lists.from_rows(rows)


@converts("TensorListLength")
def length(x: TensorList) -> Tensor:
    return ops.size_scalar(x.length, INT32)


@converts("TensorListGetItem")
def get_item(x: TensorList, index: Tensor, shape: Tensor) -> Tensor:
    return lists.item(_told(x, _declared(shape)), ops.as_scalar(index, "index"))


@converts("TensorListSetItem")
def set_item(
    x: TensorList, index: Tensor, item: Tensor, *, resize_if_index_out_of_bounds: bool = False
) -> TensorList:
    x = replace(x, grows=x.grows or resize_if_index_out_of_bounds)
    return lists.with_item(x, ops.as_scalar(index, "index"), item)


@converts("TensorListStack")
def stack(x: TensorList, shape: Tensor, *, num_elements: int = -1) -> Tensor:
    rows = sequences.stack(lists.items_of(_told(x, _declared(shape))), 0)
    if num_elements < 0:
        return rows
    scope.require_equal(rows.shape[0], num_elements, "the list must have its declared length")
    return ops.narrow(rows, 0, 0, num_elements)


@converts("TensorListGather")
def gather(x: TensorList, indices: Tensor, shape: Tensor) -> Tensor:
    return lists.rows_at(_told(x, _declared(shape)), indices)


@converts("TensorListScatter", "TensorListScatterV2")
def scatter(
    rows: Vectors, indices: Vector, shape: Tensor, length: Tensor | None = None
) -> TensorList:
    count = 0 if length is None else size_argument(ops.relu(length), "num_elements")
    return lists.with_rows(lists.reserve(count, rows.dtype, None, grows=True), indices, rows)


@converts("TensorListScatterIntoExistingList")
def scatter_into(x: TensorList, rows: Vectors, indices: Vector) -> TensorList:
    return lists.with_rows(replace(x, grows=True), indices, rows)


@converts("TensorListConcat", "TensorListConcatV2", outputs="tensor lengths")
def concat(x: TensorList, *hints: Tensor, element_shape: PartialShape = None) -> list[Tensor]:
    items = lists.items_of(x)
    return [sequences.concat(items, 0), items.extents(0)]


@converts("TensorListSplit")
def split(rows: Vectors, shape: Tensor, lengths: Vector) -> TensorList:
    items = sequences.padded(sequences.cut(rows, 0, lengths.astype(INT64)))
    return TensorList(items, items.length)


@converts("TensorListResize")
def resize(x: TensorList, length: Scalar) -> TensorList:
    return lists.resized(x, ops.read_sizes(length)[0])


converts("TensorListPushBack")(lists.pushed)


@converts("TensorListPopBack", outputs="output_handle tensor")
def pop(x: TensorList, shape: Tensor) -> tuple[TensorList, Tensor]:
    return lists.popped(x)


@converts("TensorArrayV3", outputs="handle flow")
def array(
    size: Tensor, *, dtype: int, element_shape: PartialShape = None, dynamic_size: bool = False
) -> list[TensorList]:
    made = lists.reserve(
        size_argument(size, "size"), real_dtype(dtype), element_shape, dynamic_size
    )
    return [made, made]


@converts("TensorArraySizeV3")
def array_size(handle: TensorList, flow: TensorList) -> Tensor:
    return length(flow)


@converts("TensorArrayReadV3")
def array_read(handle: TensorList, index: Tensor, flow: TensorList) -> Tensor:
    return lists.item(flow, ops.as_scalar(index, "index"))


@converts("TensorArrayWriteV3")
def array_write(handle: TensorList, index: Tensor, item: Tensor, flow: TensorList) -> TensorList:
    return set_item(flow, index, item)


@converts("TensorArrayGatherV3")
def array_gather(
    handle: TensorList, indices: Tensor, flow: TensorList, *, element_shape: PartialShape = None
) -> Tensor:
    return lists.rows_at(_told(flow, element_shape), indices)


@converts("TensorArrayScatterV3")
def array_scatter(
    handle: TensorList, indices: Vector, rows: Vectors, flow: TensorList
) -> TensorList:
    return lists.with_rows(flow, indices, rows)


@converts("TensorArrayConcatV3", outputs="value lengths")
def array_concat(
    handle: TensorList, flow: TensorList, *, element_shape_except0: PartialShape = None
) -> list[Tensor]:
    return concat(flow)


@converts("TensorArraySplitV3")
def array_split(handle: TensorList, rows: Vectors, lengths: Vector, flow: TensorList) -> TensorList:
    return split(rows, lengths, lengths)
