"""The protocol through which every tunable choice is made.

A pass, the planner or a template offers its candidates, best guess first, under a key made from
structure alone. Who answers (the defaults, a bank, a tuner) is the compiler's business.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, Protocol, TypeVar

T = TypeVar("T")
Level = Literal["subgraph", "operator"]


@dataclass(frozen=True)
class Question:
    """One choice. `candidates` holds each candidate's `str`, best guess first."""

    level: Level
    key: str
    candidates: tuple[str, ...]


@dataclass(frozen=True)
class Answer:
    candidate: str
    source: str


class Adviser(Protocol):
    def answer(self, question: Question) -> Answer | None:
        """Return a choice, or None to leave it to the best guess."""


@dataclass(frozen=True)
class Choice(Generic[T]):
    value: T
    source: str


@dataclass
class Decisions:
    """Asks its advisers in order. The first answer that names a candidate counts."""

    advisers: Sequence[Adviser] = ()
    asked: dict[Question, Answer] = field(default_factory=dict)

    def choose(self, level: Level, key: str, candidates: Sequence[T]) -> Choice[T]:
        question = Question(level, key, tuple(map(str, candidates)))
        if question not in self.asked:
            self.asked[question] = self._ask(question)
        answer = self.asked[question]
        return Choice(candidates[question.candidates.index(answer.candidate)], answer.source)

    def _ask(self, question: Question) -> Answer:
        for adviser in self.advisers:
            answer = adviser.answer(question)
            if answer is not None and answer.candidate in question.candidates:
                return answer
        return Answer(question.candidates[0], "default")
