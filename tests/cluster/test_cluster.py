import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import graphkiln
from tests.banks import stocks

ROOT = Path(__file__).parents[2]
full = pytest.mark.full


@pytest.mark.parametrize(
    ("scenario", "amount"),
    [
        ("embedding", 400),
        ("tuning", 40),
        pytest.param("embedding", 10_000, marks=full),
        pytest.param("local", 40, marks=full),
    ],
)
def test_scenario(tmp_path, scenario, amount):
    if amount == 10_000:
        from huggingface_hub import hf_hub_download

        for file in ("tokenizer.json", "onnx/model.onnx"):
            hf_hub_download("Xenova/all-MiniLM-L6-v2", file)
    # With processes of its own, nothing of the cluster outlives the scenario.
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    command = [sys.executable, "-m", "tests.cluster.scenarios", scenario, tmp_path, str(amount)]
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as folder:
        variables = {"RAY_TMPDIR": folder, "RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
        subprocess.run([*apart, *command], cwd=ROOT, env=os.environ | variables, check=True)


@pytest.mark.parametrize("address", ["", True, 6379])
def test_an_address_is_text(address):
    with pytest.raises(graphkiln.OptionError, match="`ray` takes an address"):
        graphkiln.tune(stocks.network(), ray=address)
