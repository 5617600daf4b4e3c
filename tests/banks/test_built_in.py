import json
from pathlib import Path

import pytest

import graphkiln
from graphkiln.banks import lookup
from graphkiln.banks.built_in import BUILT_IN, BuiltInBank
from graphkiln.banks.folder import Bank
from graphkiln.banks.merge import existing, merge
from tests.banks.stocks import TARGET, THREADS, answering, network, questions, sources


@pytest.fixture
def bank(tmp_path, monkeypatch):
    """A built-in bank with no file yet."""
    bank = BuiltInBank(tmp_path, BUILT_IN.name)
    monkeypatch.setattr(lookup, "BUILT_IN", bank)
    monkeypatch.setattr("graphkiln.banks.merge.BUILT_IN", bank)
    return bank


def fill(bank):
    records = [answering(x) for x in questions(network()) if x.level == "operator"]
    lines = "".join(f"{json.dumps(x.to_json())}\n" for x in records)
    (bank.folder / f"{TARGET.name}.jsonl").write_text(lines)
    return records


def test_only_the_file_of_the_target_is_read(bank):
    (bank.folder / "another.jsonl").write_text("damaged")
    assert sources(graphkiln.compile(network(), threads=THREADS)) == {"default"}
    fill(bank)
    assert "built-in" in sources(graphkiln.compile(network(), threads=THREADS))
    with pytest.raises(graphkiln.FormatError, match=r"another\.jsonl"):
        bank.records()


def test_it_can_be_merged_by_name_or_by_folder(bank, tmp_path_factory):
    records, merged = fill(bank), tmp_path_factory.mktemp("merged")
    assert existing(bank.folder) is bank
    assert merge([Path("built-in")], merged) == (len(records), len(records))
    assert Bank.at(merged).records() == bank.records()


def test_the_shipped_files_are_whole():
    lines = sum(len(path.read_bytes().splitlines()) for path in BUILT_IN.files())
    assert len(BUILT_IN.records()) == lines
