"""Broadcasting where a size that depends on data may turn out to be 1.

The operator library stretches only an axis that is known to be 1, and demands that open sizes are
equal. For the sizes of inputs that is what models mean, and it keeps indices affine.
"""

from typing import Any

from graphkiln.frontends.onnx.registry import Convert, adapts
from graphkiln.ir.tensor import Tensor
from graphkiln.ops.run_time import agreed_shapes, stretched


@adapts("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Sum", "Mean", "Max", "Min", "PRelu", "Where")
@adapts("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor")
@adapts("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitShift")
def broadcast(convert: Convert, /, *inputs: Any, **attributes: Any) -> list[Any]:
    if all(isinstance(x, Tensor) for x in inputs):
        inputs = tuple(map(stretched, inputs, agreed_shapes([x.shape for x in inputs])))
    return convert(*inputs, **attributes)
