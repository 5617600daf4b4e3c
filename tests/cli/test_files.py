import io
import zipfile
from pathlib import Path

import numpy as np
import pytest

from graphkiln.cli.files import read_inputs, write_outputs
from graphkiln.errors import FormatError, InputError


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_archives_and_named_arrays_combine():
    np.savez("day=1.npz", a=[1, 2], b=[3])
    np.save("x=y.npy", [4.5])
    arrays = read_inputs(["day=1.npz", "c=x=y.npy"])
    assert {name: x.tolist() for name, x in arrays.items()} == {"a": [1, 2], "b": [3], "c": [4.5]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["one.npy"], "--input NAME=one.npy"),
        (["a=many.npz"], "--input many.npz"),
        (["many.npz", "a=one.npy"], "'a' is given twice"),
    ],
)
def test_a_mixed_up_argument_shows_the_right_form(arguments, message):
    np.save("one.npy", [1])
    np.savez("many.npz", a=[1])
    with pytest.raises(InputError, match=message):
        read_inputs(arguments)


@pytest.mark.parametrize(
    ("save", "argument"), [(np.save, "x=cut"), (np.savez, "cut"), (np.savez_compressed, "cut")]
)
def test_a_file_cut_anywhere_is_refused(save, argument):
    whole = io.BytesIO()
    save(whole, np.arange(10))
    for length in range(len(whole.getvalue())):
        Path("cut").write_bytes(whole.getvalue()[:length])
        with pytest.raises(FormatError, match="'cut'"):
            read_inputs([argument])


@pytest.mark.parametrize("argument", ["absent.npz", ".", "x=objects.npy", "notes.zip"])
def test_what_is_not_numbers_is_refused(argument):
    np.save("objects.npy", np.array([{}]))
    with zipfile.ZipFile("notes.zip", "w") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(FormatError, match=argument.removeprefix("x=")):
        read_inputs([argument])


def test_outputs_keep_any_name(tmp_path):
    arrays = {"file": np.arange(3), "allow_pickle": np.float32(2), "/a/b:0 名": np.ones((0, 2))}
    write_outputs(Path("out"), arrays)
    with np.load("out") as archive:
        np.testing.assert_equal(dict(archive), arrays)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
