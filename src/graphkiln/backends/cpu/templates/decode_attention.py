"""Decode attention: a single query against a KV cache, as in each step of generating text.

One query would leave all but one lane empty, so the features run across the lanes instead.
"""

import numpy as np

from graphkiln.backends.common.causal_mask import visible_keys
from graphkiln.backends.cpu.codegen.unit import Function
from graphkiln.backends.cpu.codegen.values import TERMS_IN_A_BLOCK, Values
from graphkiln.backends.cpu.context import Buffer
from graphkiln.backends.cpu.templates.attention import Attention
from graphkiln.ir import expr, primitives, sizes
from graphkiln.ir.expr import Expr, Load
from graphkiln.ir.sizes import Size


def decode_attention(template: Attention, code: Function, weights: Buffer, sums: Buffer) -> None:
    """`weights` has room for every key, and `sums` for every feature twice."""
    op, dtype, values = template.op, template.dtype, Values(code)
    batch, head, query, key = template.at
    term, feature = template.term, template.feature

    def store_along(variable: Size, stop: Size, place: Load, body: Expr) -> None:
        values.store_along(variable, "column", stop, place, body)

    def computed(hint: str, body: Expr) -> Expr:
        code.names[result := expr.Placeholder(hint, dtype)] = values.value(body)
        return result

    code.define(query, "query", 0)
    # Always a variable: without a loop around it, a load would be reused after a store.
    visible = code.let("visible", code.size(sizes.maximum(visible_keys(op, batch, head, 0), 0)))
    product = template.operand(op.query, (batch, head, 0, term))
    product *= template.operand(op.key, (batch, head, key, term))
    with code.loop("key", 0, visible) as position:
        code.define(key, "at", position)
        code.names[primitives.raw_score(dtype)] = values.value(expr.fold("add", [term], product))
        values.store(weights.at(key), values.value(template.score))

    seen = template.variable(visible)
    weight = weights.at(seen)
    # Not minus infinity, so that a hidden score gives exp(-inf) and never exp(inf - inf).
    lowest = float(np.finfo(dtype).min)
    peak = computed("peak", expr.call("max", expr.fold("max", [seen], weight), lowest))
    store_along(seen, visible, weight, expr.call("exp", weight - peak))
    total = computed("total", expr.fold("add", [seen], weight))

    value, features = template.operand(op.value, (batch, head, key, feature)), template.value_depth
    whole, partial = sums.at(feature), sums.at(features + feature)
    store_along(feature, features, whole, expr.const(0, dtype))
    with code.loop("first_key", 0, visible, TERMS_IN_A_BLOCK) as first:
        store_along(feature, features, partial, expr.const(0, dtype))
        with code.loop("key", first, sizes.minimum(first + TERMS_IN_A_BLOCK, visible)) as position:
            code.define(key, "at", position)
            share = computed("share", weights.at(key))
            store_along(feature, features, partial, partial + share * value)
        store_along(feature, features, whole, whole + partial)

    result = whole / total
    if op.zeroed_rows != "none":
        result = expr.where(expr.call(template.keeps_row, 0, total), result, 0)
    result = expr.guarded([template.keys - 1], result, 0)

    def finish() -> None:
        template.epilogue.finish(values, values.value(result))

    values.vector_loop(feature, "column", 0, features, finish)
