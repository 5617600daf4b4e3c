"""Python state that a call changes: refused where it tells, and otherwise left as it was."""

import itertools
from collections import Counter, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from graphkiln import UnsupportedError
from graphkiln.frontends import import_model
from tests.frontends.torch.modules import assert_agrees, evaluator, floats, module_of

OPEN = {"x": ("n",)}
calls = 0
settings = SimpleNamespace(calls=0)


class Stateful(nn.Module):
    def __init__(self, step, kept):
        super().__init__()
        self.step, self.kept = step, kept

    def forward(self, x):
        self.kept, result = self.step(self.kept, x)
        return result


def appending(result):
    def step(kept, x):
        kept.append(x)
        return kept, result(kept, x)

    return step


def counting(result):
    def step(kept, x):
        kept[0] += 1
        return kept, result(kept[0], x)

    return step


def caching(make):
    def step(kept, x):
        kept = make(x) if kept is None else kept
        return kept, x + kept

    return step


def growing_table(kept, x):
    if kept is None or kept.shape[0] < x.shape[0]:
        kept = torch.zeros(x.shape[0])
        kept[0] = 3
    return kept, x + kept[: x.shape[0]]


def inner_counter(kept, x):
    kept.calls += 1
    return kept, x * kept.calls


TELLING = {
    "counter": (lambda n, x: (n + 1, x * n), 1),
    "late counter": (lambda n, x: (n + 1, x if n + 1 < 1000 else -x), 0),
    "counter in a list": (counting(lambda n, x: x if n % 100 else -x), [0]),
    "counter in an array": (counting(lambda n, x: x * float(n)), np.zeros(1)),
    "counter in an object": (inner_counter, SimpleNamespace(calls=0)),
    "iterator": (lambda counts, x: (counts, x * next(counts)), itertools.count()),
    "late iterator": (lambda items, x: (items, x * next(items)), iter([1] * 9 + [2])),
    "first call": (lambda first, x: (False, x * 2 if first else x), True),
    "toggle": (lambda on, x: (not on, x * 2 if on else x), True),
    "cached input": (caching(lambda x: x * 2), None),
    "cached size": (caching(lambda x: x.shape[0]), None),
    "cached noise": (caching(lambda x: torch.rand(())), None),
    "history": (appending(lambda kept, x: sum(kept)), []),
    "late history": (appending(lambda kept, x: x if len(kept) < 9 else kept[0]), deque(maxlen=20)),
    "delay": (lambda kept, x: ([*kept[1:], x], x + kept[0]), [torch.zeros(4)] * 6),
}
HARMLESS = {
    "statistics": (lambda n, x: (n + 1, x * 2), 0),
    "statistics by key": (counting(lambda n, x: x * 2), Counter()),
    "log": (appending(lambda kept, x: x * 2), []),
    "unused iterator": (lambda items, x: (items, x * 2), itertools.count()),
    "last input": (lambda _, x: (x, x * 2), None),
    "warned once": (lambda _, x: (True, x * 2), False),
    "cached constant": (caching(lambda x: torch.tensor([2.0]).exp()), None),
    "cached table": (growing_table, None),
}


@pytest.mark.parametrize("name", TELLING)
def test_state_that_tells_is_refused(name):
    shapes = OPEN if name == "cached size" else None
    with pytest.raises(UnsupportedError, match=r"its own 'kept.*a later call's result"):
        import_model(Stateful(*TELLING[name]).eval(), floats(4), shapes=shapes)


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_state_is_left_alone(name):
    module = Stateful(*HARMLESS[name]).eval()
    kept, before = module.kept, repr(module.kept)
    ours = evaluator(module, floats(4), shapes=OPEN)
    assert module.kept is kept
    assert repr(kept) == before
    for length in (4, 1, 7):
        assert_agrees(ours, module, floats(length, seed=length))


def test_state_outside_the_module_is_refused():
    seen = []

    class Global(nn.Module):
        def forward(self, x):
            global calls
            calls += 1
            return x * calls

    class Closure(nn.Module):
        def forward(self, x):
            seen.append(x)
            return seen[0] + x

    class Shared(nn.Module):
        count = 0

        def forward(self, x):
            type(self).count += 1
            return x * self.count

    for kind, name in ((Global, "calls"), (Closure, "seen"), (Shared, "Shared.count")):
        with pytest.raises(UnsupportedError, match=f"{name}'"):
            import_model(kind().eval(), floats(2))
    assert (calls, seen, Shared.count) == (0, [], 0)


def count_call():
    global calls
    calls += 1
    return calls


def in_a_namespace(x):
    settings.calls += 1
    return x * settings.calls


def in_a_default(x, seen=[]):  # noqa: B006
    seen.append(1)
    return x * len(seen)


@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (lambda x: x * count_call(), "test_state.calls"),
        (in_a_namespace, "settings.calls"),
        (in_a_default, "in_a_default.__defaults__"),
    ],
)
def test_state_that_a_function_reaches_is_refused(forward, name):
    with pytest.raises(UnsupportedError, match=name):
        import_model(module_of(forward), floats(2))
    assert (calls, settings.calls, in_a_default.__defaults__) == (0, 0, ([],))


def test_a_hook_may_record_but_not_count():
    module, seen = nn.Sequential(nn.ReLU()).eval(), []
    module[0].register_forward_hook(lambda _, x, y: seen.append(y))
    ours = evaluator(module, floats(2))
    assert not seen
    assert_agrees(ours, module, floats(2))
    module[0].register_forward_hook(lambda _, x, y: y * len(seen))
    with pytest.raises(UnsupportedError, match="seen"):
        import_model(module, floats(2))


@pytest.mark.parametrize("hold", [nn.Buffer, nn.Parameter, torch.clone])
def test_an_assignment_to_data_is_refused(hold):
    def step(kept, x):
        result, kept.data = x + kept, x * 2
        return kept, result

    module = Stateful(step, hold(torch.zeros(2))).eval()
    with pytest.raises(UnsupportedError, match=r"its own 'kept|cannot export"):
        import_model(module, floats(2))
    assert module.kept.tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_weight_that_a_hook_derives_is_no_state():
    module = nn.utils.weight_norm(nn.Linear(3, 2)).eval()
    assert_agrees(evaluator(module, floats(4, 3)), module, floats(4, 3))


@pytest.mark.parametrize("hold", [nn.Buffer, torch.clone])
@pytest.mark.parametrize("write", [lambda kept: kept.add_(1), lambda kept: kept.data.add_(1)])
def test_a_tensor_that_is_written_is_refused(hold, write):
    module = Stateful(lambda kept, x: (kept, x + write(kept)), hold(torch.zeros(2))).eval()
    with pytest.raises(UnsupportedError, match=r"kept|cannot export"):
        import_model(module, floats(2))
