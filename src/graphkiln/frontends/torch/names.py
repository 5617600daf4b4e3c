"""Names for the tensors of a traced function, which come from keys and may collide."""

from collections.abc import Iterable


def distinct(names: Iterable[str]) -> list[str]:
    result: dict[str, None] = {}
    for name in names:
        while name in result:
            name += "_"
        result[name] = None
    return list(result)
