"""Lets attention skip the keys that a causal mask hides.

`passes/recognise/causal_mask.py` has turned such a mask into a guard on the score's indices.
"""

import math

from graphkiln.ir import expr, sizes
from graphkiln.ir.addressing import affine, indices_of
from graphkiln.ir.primitives import Attention
from graphkiln.ir.rewrite import bind
from graphkiln.ir.sizes import Size


def visible_keys(op: Attention, batch: Size, head: Size, last_query: Size) -> Size:
    """How many keys, from the first on, the queries up to `last_query` can see."""
    score, count, indices = op.score, op.score_shape[3], indices_of(op.score_shape)
    hidden = expr.const(-math.inf, score.dtype)
    if isinstance(score, expr.Guarded) and score.otherwise is hidden and not score.lookups:
        for condition in score.conditions:
            # A causal condition is `limit - key >= 0`, with a limit that rises with the query.
            form = affine(condition, indices)
            if form and sizes.at_most(0, form.strides[2]) and form.strides[3] == -1:
                last = sizes.substitute(condition, bind(indices, (batch, head, last_query, 0)))
                count = sizes.minimum(count, last + 1)
    return count
