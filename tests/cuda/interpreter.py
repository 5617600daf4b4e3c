"""Runs a generated kernel in Triton's interpreter, on raw addresses.

The interpreter is mended where it falls short of the compiler: it has no libdevice, rounds to
bfloat16 by truncation, and multiplies bfloat16 as integers. Each access is checked, too.
"""

import contextlib
import dataclasses
import functools
import linecache
import math
import random
import sys
import types
from unittest import mock

import ml_dtypes
import numpy as np

_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "rint", "trunc")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "fmod")},
    **{f"a{x}": getattr(np, f"arc{x}") for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "pow": np.float_power,
    "erf": np.vectorize(math.erf, otypes=[float]),
}


@functools.cache
def _kernel(name, text):
    module = sys.modules[name] = types.ModuleType(name)
    linecache.cache[f"<{name}>"] = (len(text), None, text.splitlines(keepends=True), f"<{name}>")
    exec(compile(text, f"<{name}>", "exec"), vars(module))
    return getattr(module, name)


@functools.cache
def _rewritten(function):
    from triton.runtime.interpreter import InterpretedFunction

    return InterpretedFunction(function).rewrite()


def _mends(check_access):
    import triton.language as tl
    from triton.language.extra import cuda, libdevice
    from triton.runtime import interpreter
    from triton.runtime.jit import JITFunction

    builder, handle = interpreter.interpreter_builder, interpreter.TensorHandle
    plain = {x: getattr(type(builder), x) for x in ("cast_impl", "create_dot", "binary_op")}

    def floats(x):
        is_brain = x.dtype.scalar == tl.bfloat16
        return (
            handle(x.data.view(ml_dtypes.bfloat16).astype(np.float32), tl.float32)
            if is_brain
            else x
        )

    def cast(self, source, target):
        if target.scalar == tl.bfloat16:
            return handle(source.data.astype(ml_dtypes.bfloat16).view(np.uint16), tl.bfloat16)
        return plain["cast_impl"](self, floats(source), target)

    def binary(self, a, b, operation):
        result = plain["binary_op"](self, a, b, operation)
        return handle(result.data, tl.int1) if result.data.dtype == bool else result

    def checked(method):
        def access(pointers, *arguments):
            size = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
            mask = arguments[method == "create_masked_store"].data
            check_access(pointers.data[np.broadcast_to(mask, pointers.data.shape)], size)
            return getattr(type(builder), method)(builder, pointers, *arguments)

        return access

    def extern(function):
        def call(*arguments):
            assert all(x.type == arguments[0].type for x in arguments)
            assert arguments[0].dtype in (tl.float32, tl.float64)
            data = function(*(x.handle.data for x in arguments))
            data = data.astype(arguments[0].handle.data.dtype)
            return tl.tensor(handle(data, arguments[0].dtype), arguments[0].type)

        return call

    # Element by element, as the interpreter does these, a test would take minutes.
    def combined(self, a, b, dtype):
        result = self.combine_fn(self.to_tensor(a, dtype), self.to_tensor(b, dtype))
        return result.handle.data

    def reduce(self, tensors):
        assert self.keep_dims
        data, dtype = tensors[0].handle.data, tensors[0].dtype
        while data.shape[self.axis] > 1:
            data = combined(self, *np.split(data, 2, self.axis), dtype)
        return [self.to_tensor(data, dtype)]

    def scan(self, tensors):
        assert self.axis == 1
        data, dtype, step = tensors[0].handle.data, tensors[0].dtype, 1
        while step < data.shape[1]:
            sums = combined(self, np.roll(data, step, 1), data, dtype)
            data, step = np.concatenate([data[:, :step], sums[:, step:]], 1), 2 * step
        return [self.to_tensor(data, dtype)]

    def prefetch(assembly, constraints, arguments, *_, **__):
        address, size = (x.handle.data.item() for x in arguments)
        if size > 0:
            assert address % 16 == size % 16 == 0
            check_access(np.array([address], np.uint64), size)

    return [
        (tl, "inline_asm_elementwise", prefetch),
        *((cuda, name, lambda: None) for name in ("gdc_wait", "gdc_launch_dependents")),
        (JITFunction, "__call__", lambda self, *a, **k: _rewritten(self.fn)(*a, **k)),
        (builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
        (type(builder), "cast_impl", cast),
        (type(builder), "binary_op", binary),
        (
            builder,
            "get_all_ones_value",
            lambda x: builder.unary_op(builder.get_null_value(x), np.invert),
        ),
        (
            type(builder),
            "create_dot",
            lambda s, a, b, *r: plain["create_dot"](s, floats(a), floats(b), *r),
        ),
        *((builder, x, checked(x)) for x in ("create_masked_load", "create_masked_store")),
        (interpreter.ReduceOps, "generic_reduce", reduce),
        (interpreter.ScanOps, "generic_scan", scan),
        *((libdevice, name, extern(function)) for name, function in _LIBDEVICE.items()),
    ]


@contextlib.contextmanager
def interpreting(check_access):
    """Gives a function that runs one kernel. `check_access` gets addresses and a size in bytes."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder, order = interpreter.interpreter_builder, random.Random(0)

    def launch(source, programs, values):
        arguments = []
        for code, value in zip(source["types"], values, strict=True):
            kind = tl.str_to_ty(code, None)
            data = np.array([value], np.uint64 if kind.is_ptr() else np.int64)
            arguments.append(tl.tensor(interpreter.TensorHandle(data, kind), kind))
        function = _rewritten(_kernel(source["name"], source["text"]).fn)
        builder.set_grid_dim(programs, 1, 1)
        for program in order.sample(range(programs), programs):
            builder.set_grid_idx(program, 0, 0)
            function(*arguments)

    with contextlib.ExitStack() as stack, np.errstate(all="ignore"):
        for mend in _mends(check_access):
            stack.enter_context(mock.patch.object(*mend))
        languages = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
        stack.callback(interpreter._patch_lang(languages).restore)
        stack.enter_context(
            mock.patch.object(tl.tensor, "__index__", lambda x: x.handle.data.item())
        )
        yield launch
