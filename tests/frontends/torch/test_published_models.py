"""Published models, straight from PyTorch, against eager PyTorch."""

from collections import Counter

import pytest
import torch
from torch.utils import _pytree as pytree

import graphkiln
from benchmarks.race import relative_error
from benchmarks.results import MAX_ERROR
from benchmarks.suite import CASES, prepare
from tests.frontends.torch.modules import floats

pytestmark = pytest.mark.full


def assert_agrees(model, expected, feeds):
    found = list(model.run({x.name: feeds[x.name] for x in model.inputs}).values())
    assert relative_error(found, [x.numpy() for x in pytree.tree_leaves(expected)]) < MAX_ERROR


def pretrained(kind, repository):
    import transformers

    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval()


def ids(*shape):
    return torch.randint(1000, 30000, shape, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    "name", ["resnet50", "mobilenetv2", "distilbert", "vit", "distilgpt2", "whisper"]
)
def test_the_suite_gives_the_kernels_of_its_onnx_builds(name):
    from benchmarks.pytorch import module_of

    def kernels(model):
        return Counter(kernel["name"] for kernel in model.summary()["kernels"])

    module, workload = module_of(name), prepare(name)
    inputs = tuple(map(torch.from_numpy, workload.feeds.values()))
    with graphkiln.compile(module, inputs) as model:
        assert_agrees(model, module(*inputs), {f"inputs_{k}": x for k, x in enumerate(inputs)})
        with graphkiln.compile(workload.path, shapes=workload.shapes) as exported:
            assert kernels(model) == kernels(exported)


def test_minilm_with_open_sizes():
    module = pretrained("BertModel", "sentence-transformers/all-MiniLM-L6-v2")
    example = {k: torch.from_numpy(x) for k, x in CASES["minilm16"].feeds(1).items()}
    model = graphkiln.compile(module, example, shapes=dict.fromkeys(example, ("batch", "seq")))
    assert [x.name for x in model.outputs] == ["last_hidden_state", "pooler_output"]
    longer = {k: torch.from_numpy(x) for k, x in CASES["minilm128"].feeds(2).items()}
    longer["attention_mask"][0, 50:] = 0
    for feeds in (example, longer):
        assert_agrees(model, module(**feeds), feeds)


def test_whisper_decoder():
    module = pretrained("WhisperModel", "openai/whisper-tiny").decoder
    given = {
        "input_ids": ids(1, 4),
        "encoder_hidden_states": floats(1, 1500, 384),
        "use_cache": False,
    }
    model = graphkiln.compile(module, given, shapes={"input_ids": (1, "seq")})
    for length in (1, 9):
        feeds = given | {"input_ids": ids(1, length)}
        assert_agrees(model, module(**feeds), feeds)


def test_t5_encoder_and_decoder():
    module = pretrained("T5ForConditionalGeneration", "google-t5/t5-small")

    def given(batch, source, target):
        mask = torch.ones(batch, source, dtype=torch.int64)
        mask[0, -2:] = 0
        feeds = {"input_ids": ids(batch, source), "attention_mask": mask}
        return feeds | {"decoder_input_ids": ids(batch, target), "use_cache": False}

    shapes = dict.fromkeys(("input_ids", "attention_mask"), ("batch", "source"))
    shapes["decoder_input_ids"] = ("batch", "target")
    model = graphkiln.compile(module, given(2, 8, 4), shapes=shapes)
    assert [x.name for x in model.outputs] == ["logits", "encoder_last_hidden_state"]
    for feeds in (given(1, 140, 1), given(2, 11, 70)):
        assert_agrees(model, module(**feeds), feeds)
