"""Which banks are searched, in what order, and where the tuner writes."""

import os
import stat
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from graphkiln.banks.folder import Bank
from graphkiln.banks.records import Record, Subject
from graphkiln.decisions import LEVELS, Answer, Level, Question
from graphkiln.errors import OptionError
from graphkiln.host import user_folder
from graphkiln.options import BANK_VARIABLE, Options, bank_variable

BUILT_IN = Bank(Path(__file__).with_name("built_in"), "built-in")

Order = Mapping[Level, Sequence[Bank]]


@dataclass(frozen=True)
class _Setting:
    name: str
    bank: Bank

    def __str__(self) -> str:
        return f"{self.name} ('{self.bank.name}')"

    @property
    def obstacle(self) -> str | None:
        """Why it is not in effect."""
        try:
            mode = self.bank.folder.stat().st_mode
        except (FileNotFoundError, NotADirectoryError):
            return "there is no such folder"
        except OSError as error:
            return f"it cannot be reached ({error.strerror})"
        if not stat.S_ISDIR(mode):
            raise OptionError(f"{self} is a file, but a bank is a folder. Name a folder.")
        return None


def _settings(options: Options, level: Level) -> list[_Setting]:
    """Those that are set, strongest first. The two banks differ on purpose."""
    variable = (BANK_VARIABLE, bank_variable())
    if level == "subgraph":
        ranked = [("mdl_bank_path", options.mdl_bank_path), variable]
    else:
        ranked = [variable, ("op_bank_path", options.op_bank_path)]
    return [_Setting(name, Bank.at(path)) for name, path in ranked if path is not None]


def _defaults(level: Level) -> list[Bank]:
    folder = user_folder(platformdirs.user_data_path)
    return [Bank.at(folder / "banks" / level)] if folder else []


def search_order(options: Options) -> Order:
    """The banks of each level, first to last. A setting that has no effect gets one warning."""
    order: dict[Level, list[Bank]] = {level: [] for level in LEVELS}
    if not options.use_banks:
        return order
    complaints = []
    if options.mdl_bank_path and not options.buffer_optimize:
        complaints.append("mdl_bank_path has no effect while buffer_optimize is off.")
    for level in LEVELS:
        if level == "subgraph" and not options.buffer_optimize:
            continue
        winner = None
        for setting in _settings(options, level):
            if (obstacle := setting.obstacle) and winner is None:
                complaints.append(f"{setting} is not in effect: {obstacle}.")
            elif winner is None:
                winner = setting
                if flaw := setting.bank.near_miss():
                    complaints.append(f"{setting} {flaw}")
            elif os.path.realpath(setting.bank.folder) != os.path.realpath(winner.bank.folder):
                complaints.append(
                    f"{setting} is not searched for the {level} bank, because {winner} comes first."
                )
        order[level] += [winner.bank] if winner else []
        order[level] += _defaults(level) if level == "subgraph" or not winner else []
        order[level].append(BUILT_IN)
    for complaint in dict.fromkeys(complaints):
        warnings.warn(complaint, stacklevel=2)
    return {level: list(dict.fromkeys(banks)) for level, banks in order.items()}


def destinations(options: Options, levels: Iterable[Level], target: str) -> dict[Level, Bank]:
    """Where the tuner writes. It creates these folders, which are then the first searched."""
    if not options.use_banks:
        return {}
    chosen = {}
    for level in levels:
        banks = [setting.bank for setting in _settings(options, level)] or _defaults(level)
        if not banks:
            raise OptionError(
                f"the {level} bank would lie in the home folder, but this user has none. "
                f"Set {BANK_VARIABLE} to a writable folder."
            )
        chosen[level] = banks[0]
        chosen[level].require_writable(target)
    return chosen


class Knowledge:
    """What some banks hold for one processor and thread count. It advises the compiler."""

    def __init__(self, order: Order, target: str, threads: int) -> None:
        self._order, self._target, self._threads = order, target, threads
        banks = {bank.folder: bank for level in LEVELS for bank in order[level]}
        self._held = {folder: bank.records(target) for folder, bank in banks.items()}

    def find(self, question: Question) -> tuple[Bank, Record] | None:
        """The first usable record: one of this version, whose choice is on offer."""
        subject = Subject(self._target, self._threads, question.topic)
        for bank in self._order[question.level]:
            record = self._held[bank.folder].get(subject)
            if record and record.choice in question.candidates:
                return bank, record
        return None

    def answer(self, question: Question) -> Answer | None:
        found = self.find(question)
        return found and Answer(found[1].choice, found[0].name)

    def fingerprint(self) -> str:
        """Covers all that could change an answer, for a cache of compiled models."""
        return repr(
            [
                (bank.name, subject.topic, record.choice)
                for level in LEVELS
                for bank in self._order[level]
                for subject, record in self._held[bank.folder].items()
                if (subject.topic.level, subject.threads) == (level, self._threads)
            ]
        )
