from dataclasses import dataclass, field

from graphkiln.decisions import Answer, Choice, Decisions, Question


@dataclass
class Table:
    source: str
    answers: dict[str, str]
    heard: list[Question] = field(default_factory=list)

    def answer(self, question):
        self.heard.append(question)
        candidate = self.answers.get(question.key)
        return None if candidate is None else Answer(candidate, self.source)


TILES = [(6, 16), (4, 24), (3, 32)]


def test_the_best_guess_stands_when_nobody_answers():
    decisions = Decisions([Table("bank", {"other": "(4, 24)"})])
    assert decisions.choose("operator", "matmul", TILES) == Choice((6, 16), "default")


def test_the_first_adviser_with_an_answer_wins():
    advisers = [
        Table("a", {}),
        Table("b", {"matmul": "(3, 32)"}),
        Table("c", {"matmul": "(4, 24)"}),
    ]
    assert Decisions(advisers).choose("operator", "matmul", TILES) == Choice((3, 32), "b")


def test_an_answer_that_is_not_a_candidate_is_ignored():
    advisers = [Table("stale", {"matmul": "(9, 9)"}), Table("fresh", {"matmul": "(4, 24)"})]
    assert Decisions(advisers).choose("operator", "matmul", TILES) == Choice((4, 24), "fresh")


def test_a_question_is_asked_once_and_recorded():
    bank = Table("bank", {"chain": "False"})
    decisions = Decisions([bank])
    for _ in range(2):
        assert decisions.choose("subgraph", "chain", [True, False]).value is False
    question = Question("subgraph", "chain", ("True", "False"))
    assert bank.heard == [question]
    assert decisions.asked == {question: Answer("False", "bank")}


def test_only_a_choice_that_is_applied_is_traced_to_nodes():
    decisions = Decisions([Table("bank", {"used": "(4, 24)", "dropped": "(4, 24)"})])
    decisions.choose("operator", "dropped", TILES)
    assert decisions.apply(decisions.choose("operator", "used", TILES), ["a", "b"]) == (4, 24)
    decisions.apply(decisions.choose("operator", "unknown", TILES), ["c"])
    assert [question.key for question in decisions.applied] == ["used", "unknown"]
    assert decisions.sources() == {"a": "bank", "b": "bank"}


def test_one_candidate_is_no_question():
    decisions = Decisions()
    assert decisions.apply(decisions.choose("operator", "matmul", TILES[:1]), ["a"]) == TILES[0]
    assert decisions.asked == decisions.applied == {}
