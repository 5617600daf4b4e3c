"""Attention over [batch, heads, sequence, features] tensors, and rotary position embeddings."""

from collections.abc import Callable
from dataclasses import dataclass

from graphkiln.errors import InputError
from graphkiln.ir import build, expr, scope
from graphkiln.ir.dtypes import BOOL, INT64
from graphkiln.ir.expr import Expr, call
from graphkiln.ir.sizes import Shape, Size
from graphkiln.ir.tensor import Tensor, apply, broadcast_load, tabulate
from graphkiln.ops.elementwise import where
from graphkiln.ops.linear import matmul
from graphkiln.ops.precision import accumulator, widened
from graphkiln.ops.reductions import softmax
from graphkiln.ops.views import broadcast_to

_HIDDEN = float("-inf")


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees."""

    mask: Tensor | None = None
    """True where a key is seen, or else numbers to add to the scores."""
    behind: int | None = None
    """How many keys before its own position a query sees."""
    ahead: int | None = None
    """How many it sees after it: 0 for causal attention."""
    past: Size = 0
    """The first query's position among the keys."""
    lengths: Tensor | None = None
    """For each batch, how many keys are real. The queries are then the last of those."""


@dataclass(frozen=True)
class Scoring:
    """How the product of a query and a key becomes a score."""

    scale: float | None = None
    """By default, one over the root of the number of features."""
    softcap: float = 0.0
    visibility: Visibility | None = None


def _restricted(score: Expr, at: Shape, queries: Size, seen: Visibility) -> Expr:
    batch, _, query, key = at
    bounds = [(1, seen.behind), (-1, seen.ahead)]
    margins = [(sign, n + sign * (key - query)) for sign, n in bounds if n is not None]
    if seen.lengths is None:
        return expr.guarded([margin - sign * seen.past for sign, margin in margins], score, _HIDDEN)
    length = expr.cast(seen.lengths[batch], INT64)
    for sign, margin in margins:
        score = expr.where(call("le", (length - queries) * sign, margin), score, _HIDDEN)
    return expr.where(call("lt", key, length), score, _HIDDEN)


def _scorer(query: Tensor, key: Tensor, scoring: Scoring) -> Callable[..., Expr]:
    shape, seen = (*query.shape[:3], key.shape[2]), scoring.visibility or Visibility()
    if seen.mask is not None:
        broadcast_to(seen.mask, shape)
    if seen.lengths is not None:
        if seen.lengths.rank != 1:
            raise InputError(f"the keys' lengths must be a vector, not {seen.lengths.shape}")
        scope.require_equal(seen.lengths.size, shape[0], "there must be a length for each batch")

    def score(product: Expr, *at: Size) -> Expr:
        usual = 1 / call("sqrt", expr.size_value(query.shape[3], product.dtype))
        value = product * (usual if scoring.scale is None else scoring.scale)
        if scoring.softcap:
            value = call("tanh", value / scoring.softcap) * scoring.softcap
        if seen.mask is not None:
            mask = broadcast_load(seen.mask, at)
            added = value + expr.cast(mask, value.dtype)
            value = expr.where(mask, value, _HIDDEN) if mask.dtype == BOOL else added
        return _restricted(value, at, shape[2], seen)

    return score


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values, each head repeated for the group of query heads that share it."""
    if (x.rank, query.rank) != (4, 4):
        raise InputError(f"attention needs operands of rank 4, not {query.shape} and {x.shape}")
    x, heads = x.astype(accumulator(query.dtype)), query.shape[1]
    if x.shape[1] == heads:
        return x
    group = heads // x.shape[1]
    scope.require_equal(group * x.shape[1], heads, "the query heads must make equal groups")
    return tabulate((x.shape[0], heads, *x.shape[2:]), lambda b, h, *at: x[b, h // group, *at])


def attend(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
    """A query that sees no key gives zeros."""
    key, value = (_for_each_head(x, query) for x in (key, value))
    score, hides = _scorer(query, key, scoring), scoring.visibility is not None
    result = build.attention(widened(query), key, value, score, zero_nan_rows=hides)
    return result.transpose([0, 2, 1, 3]).astype(query.dtype)


def attention_scores(query: Tensor, key: Tensor, scoring: Scoring) -> Tensor:
    """What `attend` takes the softmax of, in at least float32."""
    key = _for_each_head(key, query)
    products = matmul(widened(query), key.transpose([0, 1, 3, 2]))
    score = _scorer(query, key, scoring)
    return tabulate(products.shape, lambda *at: score(products[at], *at))


def attention_weights(query: Tensor, key: Tensor, scoring: Scoring) -> Tensor:
    """What `attend` weighs the values by, in at least float32."""
    weights = softmax(attention_scores(query, key, scoring), -1)
    return weights if scoring.visibility is None else where(apply("isnan", weights), 0, weights)


def rotate_pairs(x: Tensor, cosine: Tensor, sine: Tensor, interleaved: bool = False) -> Tensor:
    """Rotary embedding: turn pairs of the last axis's first elements, one pair for each angle.

    The elements of a pair are neighbours if `interleaved`, or else as far apart as there are pairs.
    """
    values, pairs = widened(x), cosine.shape[-1]
    scope.require_at_most(2 * pairs, x.shape[-1], pairs, " pairs do not fit in ", x.shape[-1])
    cosine, sine = (
        broadcast_to(table.astype(values.dtype), (*x.shape[:-1], pairs)) for table in (cosine, sine)
    )

    def element(*at: Size) -> Expr:
        row, i = at[:-1], at[-1]
        pair, second = (i // 2, i % 2) if interleaved else (i % pairs, i // pairs)
        partner = i + (1 - 2 * second) * (1 if interleaved else pairs)
        across = values[*row, partner] * sine[*row, pair] * (2 * second - 1)
        turned = values[at] * cosine[*row, pair] + across
        return expr.guarded([2 * pairs - 1 - i], turned, values[at])

    return tabulate(x.shape, element).astype(x.dtype)
