"""The frame: the words through which a driver hands addresses and sizes to its kernels."""

from collections.abc import Hashable, Sequence

from graphkiln.backends.cpu.codegen.code import integer
from graphkiln.backends.cpu.codegen.unit import Weights
from graphkiln.ir.sizes import Symbol
from graphkiln.ir.tensor import Tensor


class Frame:
    """Constants and weights' addresses are set from tables on entry; the driver sets the rest."""

    def __init__(self) -> None:
        self.size = 0
        self._words: dict[Hashable, int] = {}
        self._numbers: list[tuple[int, int]] = []
        self._weights: list[tuple[int, int]] = []

    def word(self, key: Hashable) -> int:
        key = key.identity if isinstance(key, Symbol) else key
        if key not in self._words:
            self._words[key] = word = self.size
            self.size += 1
            if isinstance(key, int):
                self._numbers.append((word, key))
            elif isinstance(key, Weights):
                self._weights.append((word, key.offset))
        return self._words[key]

    def share(self, owners: Sequence[Tensor]) -> int:
        """One word for buffers that lie at one address."""
        word = self.word(owners[0])
        self._words.update(dict.fromkeys(owners, word))
        return word

    def setup(self) -> list[str]:
        lines = []
        for name, call, pairs in (
            ("numbers", "gk_set_sizes(frame", self._numbers),
            ("weights", "gk_set_weights(call", self._weights),
        ):
            if pairs:
                listed = ", ".join(f"{{{word}, {integer(value)}}}" for word, value in pairs)
                lines.append(f"    static const gk_fixed {name}[] = {{{listed}}};")
                lines.append(f"    {call}, {name}, {len(pairs)});")
        return lines
