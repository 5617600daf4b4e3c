import sys
from pathlib import Path

import pytest

import graphkiln
from tests.banks import stocks
from tests.cluster.apart import run_apart

ROOT = Path(__file__).parents[2]
full = pytest.mark.full


@pytest.mark.parametrize(
    ("scenario", "amount"),
    [
        ("embedding", 400),
        ("tuning", 20),
        pytest.param("embedding", 10_000, marks=full),
        pytest.param("local", 40, marks=full),
    ],
)
def test_scenario(tmp_path, scenario, amount):
    if amount == 10_000:
        from huggingface_hub import hf_hub_download

        for file in ("tokenizer.json", "onnx/model.onnx"):
            hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    command = [sys.executable, "-m", "tests.cluster.scenarios", scenario, tmp_path, str(amount)]
    run_apart(command, ROOT)


@pytest.mark.parametrize("address", ["", True, 6379])
def test_an_address_is_text(address):
    with pytest.raises(graphkiln.OptionError, match="`ray` takes an address"):
        graphkiln.tune(stocks.network(), ray=address)
