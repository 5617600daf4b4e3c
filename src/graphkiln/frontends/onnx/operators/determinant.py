"""ONNX's determinant."""

from graphkiln import ops
from graphkiln.frontends.onnx.registry import converts

converts("Det", since=11)(ops.determinant)
