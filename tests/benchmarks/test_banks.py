import pytest

from benchmarks import banks, layers
from tests.tuning.scripted import script  # noqa: F401


@pytest.mark.full
def test_only_the_choices_that_beat_the_estimate_are_kept(script):  # noqa: F811
    blocks = [layers.ConvolutionBlock(side=7, channels=32), layers.TransformerBlock(64, None)]
    (record,) = banks.tune_blocks(blocks, seconds=600, threads=1)
    assert record.subject.topic == script.topics["operator"]
