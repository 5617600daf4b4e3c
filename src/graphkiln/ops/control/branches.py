"""A branch whose results may be sequences and optionals as well as tensors."""

from collections.abc import Callable
from contextlib import suppress

from graphkiln.errors import FormatError, InputError, UndecidedError, UnsupportedError
from graphkiln.ir import control, sizes
from graphkiln.ir.dtypes import BOOL
from graphkiln.ir.eval import known
from graphkiln.ir.eval.undecided import undecided
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import Tensor, apply
from graphkiln.ops.control import carried
from graphkiln.ops.control.values import Body, Value
from graphkiln.ops.run_time import require_all
from graphkiln.ops.views import as_scalar


def as_condition(tensor: Tensor) -> Tensor:
    return as_scalar(tensor, "the condition").astype(BOOL)


def cond(condition: Tensor, then_branch: Body, else_branch: Body) -> list[Value]:
    """If the condition is known at compile time, only that branch is traced."""
    condition = as_condition(condition)
    if (value := known.known_array(condition)) is not None:
        return then_branch() if value else else_branch()
    tracer = _Branches()
    while True:
        try:
            with suppress(carried.RetraceError):
                branches = (tracer.traced(x) for x in (then_branch, else_branch))
                results = control.if_else(condition, *branches)
                return carried.unflatten(tracer.forms or (), results)
        except InputError as error:
            # A branch that does not fit these sizes does no harm until it is taken.
            failed_then = tracer.current is then_branch
            require_all(apply("not", condition) if failed_then else condition, str(error))
            return else_branch() if failed_then else then_branch()
        except UndecidedError:
            raise
        except UnsupportedError as error:
            deciding = sizes.free_of().union(
                *(x.free for x in known.known_elements(condition) or ())
            )
            names = sorted(repr(x.name) for x in deciding if isinstance(x, Symbol) and not x.serial)
            if not names:
                raise undecided(str(error), condition) from None
            advice = f"The branch depends on {' and '.join(names)}, which `shapes` can fix"
            raise undecided(f"{error}. {advice}", condition) from None


class _Branches:
    """The forms that can hold the results of both branches, as far as they have been traced."""

    def __init__(self) -> None:
        self.forms: list[Value] | None = None
        self.current: Body | None = None

    def traced(self, branch: Body) -> Callable[[], list[Tensor]]:
        def trace() -> list[Tensor]:
            self.current = branch
            values = [carried.as_carried(x) for x in branch()]
            found = [carried.form_of(x) for x in values]
            before = found if self.forms is None else self.forms
            if len(before) != len(found):
                raise FormatError(f"its branches have {len(before)} and {len(found)} outputs")
            self.forms = carried.common_forms(before, found, "an output")
            if len(carried.flatten(self.forms)) != len(carried.flatten(before)):
                raise carried.RetraceError
            return carried.flatten_as(values, self.forms)

        return trace
