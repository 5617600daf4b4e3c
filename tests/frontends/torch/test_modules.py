import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import graphkiln
from graphkiln import InputError, UnsupportedError
from graphkiln.frontends import import_model
from graphkiln.ir.primitives import Attention, Conv, Loop, Matmul
from tests.frontends.torch.modules import assert_agrees, evaluator, floats, module_of


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def image_model():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Dropout(),
        nn.Linear(72, 5),
    )
    model(floats(4, 3, 16, 16))
    return model.eval()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(12, 16)
        self.mix, self.norm, self.head = nn.Linear(16, 48), nn.LayerNorm(16), nn.Linear(16, 50)
        self.head.weight = self.words.weight

    def forward(self, input_ids, mask):
        batch, length = input_ids.shape
        x = self.words(input_ids) + self.places.weight[:length]
        q, k, v = self.mix(x).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, mask[:, None, None, :].bool())
        return self.head(self.norm(x + y.transpose(1, 2).flatten(2)))


def tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[0, 2:] = 0
    return torch.randint(50, (batch, length)), mask


def test_image_model_runs_from_its_file(tmp_path):
    module = image_model()
    shapes = {"input": ("batch", 3, "height", "width")}
    graphkiln.compile(module, (floats(1, 3, 16, 16),), shapes=shapes).save(tmp_path / "m.kiln")
    model = graphkiln.load(tmp_path / "m.kiln")
    assert [(x.name, x.shape) for x in model.inputs] == list(shapes.items())
    assert [(x.name, x.shape) for x in model.outputs] == [("output", ("batch", 5))]
    assert any("0/convolution" in kernel["nodes"] for kernel in model.summary()["kernels"])
    for shape in ((1, 3, 16, 16), (3, 3, 21, 34)):
        assert_agrees(model, module, floats(*shape))


def test_language_model_with_open_sizes():
    module = Language().eval()
    shapes = dict.fromkeys(("input_ids", "mask"), ("batch", "seq"))
    model = graphkiln.compile(module, tokens(1, 5), shapes=shapes, buckets={"seq": [8]})
    for shape in ((1, 1), (1, 8), (3, 12)):
        assert_agrees(model, module, *tokens(*shape))
    with pytest.raises(InputError, match="at most 12"):
        model(*tokens(1, 13))


def test_heavy_operators_stay_whole_and_tied_weights_are_one():
    tensors = import_model(Language().eval(), tokens(2, 5)).graph.tensors()
    kinds = [type(x.op) for x in tensors]
    assert (kinds.count(Attention), kinds.count(Matmul)) == (1, 2)
    assert sum(x.value is not None and x.shape == (50, 16) for x in tensors) == 1
    tensors = import_model(image_model(), floats(1, 3, 16, 16)).graph.tensors()
    assert sum(isinstance(x.op, Conv) for x in tensors) == 1


def test_shapes_override_the_example():
    module = image_model()
    ours = evaluator(module, np.zeros((1, 3, 16, 16), np.float32), shapes={"input": (2, 3, 20, 20)})
    assert_agrees(ours, module, floats(2, 3, 20, 20))


Pair = namedtuple("Pair", ["low", "high"])


@dataclasses.dataclass
class Result:
    pair: Pair
    rest: dict
    nothing: None = None


def test_keywords_and_nested_values_are_named():
    def forward(X, past, *, scale=1.0, **extra):
        return Result(Pair(X * scale, X + extra["bias"]), {"past": [past[0] + 1, past[1]["k"]]})

    x = floats(2)
    given = {"bias": x, "scale": 3.0, "past": (x, {"k": x}), "X": x}
    model = import_model(module_of(forward), given, shapes={"bias": ("n",), "X": ("n",)})
    assert model.input_names == ("X", "past.0", "past.1.k", "bias")
    assert model.output_names == ("pair.low", "pair.high", "rest.past.0", "rest.past.1")
    feeds = [np.full(n, k, np.float32) for k, n in enumerate((3, 2, 2, 3), 1)]
    found = evaluator(module_of(forward), given, shapes={"bias": ("n",), "X": ("n",)})(*feeds)
    assert [y[0] for y in found] == [3, 5, 3, 3]


def test_keys_that_give_one_name_are_refused():
    with pytest.raises(InputError, match="give one name"):
        import_model(module_of(lambda x: {1: x + 1, "1": x + 2}), (floats(2),))


def test_positions_name_what_has_no_name():
    model = import_model(
        module_of(lambda *xs: (xs[0], None, xs[1].shape[0])), (floats(2), floats(3))
    )
    assert (model.input_names, model.output_names) == (("xs_0", "xs_1"), ("output_0", "output_2"))


def test_exported_sizes_and_ranges_carry_over():
    module = module_of(lambda a, b, c: (a[:, 1:] + b, c[::2] + b[0]))
    batch, n = Dim("batch"), Dim("n", min=3, max=9)
    dynamic = {"a": (batch, n + 1), "b": (batch, n), "c": (2 * n,)}
    exported = torch.export.export(
        module, (floats(2, 5), floats(2, 4), floats(8)), dynamic_shapes=dynamic
    )
    ours = evaluator(exported)
    assert_agrees(ours, module, floats(1, 10), floats(1, 9), floats(18))
    for n, length, message in ((10, 20, "at most"), (2, 4, "at least"), (4, 7, "input 'c'")):
        with pytest.raises(InputError, match=message):
            ours(floats(1, n + 1), floats(1, n), floats(length))
    fixed = import_model(exported, shapes={"b": (1, "n")})
    assert fixed.graph.inputs[0].shape[0] == 1
    with pytest.raises(InputError, match="at most 9"):
        import_model(exported, shapes={"b": (1, 10)})


class Branching(nn.Module):
    def forward(self, x):
        rows, columns = x.shape
        return x + 1 if rows % 2 == 0 and rows * columns > 6 else x - 1


@pytest.mark.parametrize("saved", [False, True])
def test_what_tracing_assumed_is_checked(tmp_path, saved):
    module, example = Branching().eval(), (floats(4, 3),)
    if saved:
        exported = torch.export.export(module, example, dynamic_shapes=[[Dim.AUTO] * 2])
        torch.export.save(exported, tmp_path / "m.pt2")
        ours = evaluator(tmp_path / "m.pt2")
    else:
        ours = evaluator(module, example, shapes={"x": ("rows", "columns")}, outputs=["output"])
    assert_agrees(ours, module, floats(6, 5))
    for shape in ((5, 5), (2, 3)):
        with pytest.raises(InputError, match=r"traced for inputs with .*x\.shape"):
            ours(floats(*shape))


def test_an_axis_that_the_trace_fixed_cannot_be_opened():
    with pytest.raises(InputError, match=r"axis 1 of 'input'.*only for 4"):
        import_model(nn.Linear(4, 2).eval(), floats(3, 4), shapes={"input": ("a", "b")})


def test_arithmetic_on_sizes():
    def forward(x):
        n = x.shape[1]
        resized = functional.interpolate(x[None], scale_factor=1.3, mode="linear")
        pooled = functional.adaptive_avg_pool1d(x, 3)
        return x[:, : n // 2] / n**0.5, x[:, -1], torch.arange(0, n, 0.5), resized, pooled

    module = module_of(forward)
    assert_agrees(evaluator(module, floats(2, 8), shapes={"x": (2, "n")}), module, floats(2, 11))


def test_a_size_rounds_to_even():
    module = module_of(lambda x: x + round(x.shape[0] / 2))
    ours = evaluator(module, floats(4), shapes={"x": ("n",)})
    for length in (5, 7):
        assert_agrees(ours, module, floats(length))


def test_sizes_from_data():
    def forward(x):
        count = (x > 0).sum().item()
        torch._check(count <= 5)
        return x[x > 0] * 2, x.nonzero(), torch.ones(count), x * x.max().item()

    module = module_of(forward)
    model = graphkiln.compile(module, floats(6))
    for values in ([1, -2, 3, 0, 5, -6], [-1] * 6):
        assert_agrees(model, module, torch.tensor(values, dtype=torch.float32))
    with pytest.raises(InputError, match="<= 5"):
        model(torch.ones(6))


def test_writes_in_place():
    def forward(x):
        y = x.clone()
        y[:, 1::2] *= 2
        y[0] = 7
        y[y < 0] = 0
        y.t()[2].add_(x[:, 0])
        y.diagonal().neg_()
        return y + (-x).relu_()

    module, x = module_of(forward), floats(3, 5)
    (found,) = evaluator(module, x)(x)
    np.testing.assert_allclose(found, module(x))


def test_a_write_to_an_input_leaves_the_callers_tensor_alone():
    module = module_of(lambda x, y: (x.float().div_(255) + y[1:].relu_(), y))
    x, y = floats(2), -floats(3).abs()
    expected = module(x.clone(), y.clone())
    for arguments in ((module, (x, y)), (torch.export.export(module, (x.clone(), y.clone())),)):
        found = graphkiln.compile(*arguments)(x, y)
        torch.testing.assert_close(tuple(map(torch.as_tensor, found)), expected)
        assert torch.equal(x, floats(2))
        assert torch.equal(y, -floats(3).abs())


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_encoder_gives_its_fast_paths_zeros():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8))
    nn.init.normal_(encoder.norm.bias)
    module = module_of(lambda x, pad: encoder(x, src_key_padding_mask=pad), encoder=encoder)
    at_end, inside = (torch.tensor([row, [0, 0, 0]]).bool() for row in ([0, 1, 1], [0, 1, 0]))
    shapes = {"x": ("batch", "seq", 8), "pad": ("batch", "seq")}
    ours = evaluator(module, (floats(2, 3, 8), at_end), shapes=shapes)
    for pad in (at_end, inside, at_end[:1]):
        assert_agrees(ours, module, floats(len(pad), 3, 8), pad)


def test_a_cast_to_half_precision_rounds():
    def forward(x):
        copied = torch.empty_like(x, dtype=torch.float16).copy_(x)
        return x.half().float(), x.bfloat16().float(), copied.float()

    module, x = module_of(forward), floats(40)
    assert_agrees(graphkiln.compile(module, x), module, x, tolerance=0)


@pytest.mark.parametrize("rows", [1, 5])
def test_attention_gives_nan_for_a_nan_and_zero_for_a_hidden_row(rows):
    def forward(q, k, seen):
        attend, bias = functional.scaled_dot_product_attention, torch.where(seen, 0, -torch.inf)
        return attend(q, k, k, is_causal=True), attend(q, k, k, seen), attend(q, k, k, bias)

    q, k = floats(2, 2, rows, 8), floats(2, 2, 5, 8, seed=1)
    seen = torch.ones(2, 1, rows, 5, dtype=torch.bool)
    q[0, 0, -1, 3], seen[1, 0, 0], seen[0, 0, :, 2] = torch.nan, False, False
    found = graphkiln.compile(module_of(forward), (q, k, seen))(q, k, seen)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = forward(q, k, seen)
    for ours, theirs in zip(found, expected, strict=True):
        assert np.isnan(ours[0, 0, -1]).all()
        torch.testing.assert_close(torch.from_numpy(ours), theirs, equal_nan=True)
    assert not found[1][1, :, 0].any()


def test_cond_and_while_loop():
    layer = nn.Linear(3, 3)

    def forward(x, steps):
        y = torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: x.cos(), (x,))
        return torch.while_loop(
            lambda i, y: i < steps, lambda i, y: (i + 1, layer(y).tanh()), (torch.tensor(0), y)
        )

    module = module_of(forward, layer=layer)
    model = graphkiln.compile(module, (floats(2, 3), torch.tensor(2)), shapes={"x": ("n", 3)})
    for sign, steps in ((1, 0), (-1, 3)):
        x = sign * floats(4, 3).abs()
        with torch.no_grad():
            expected = layer(x) if sign > 0 else x.cos()
            for _ in range(steps):
                expected = layer(expected).tanh()
        count, found = model(x, steps)
        assert count == steps
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*(oneDNN|_flat_weights)")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True),
        lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
        lambda: nn.GRU(3, 4, bidirectional=True),
        lambda: nn.RNN(3, 4, nonlinearity="relu"),
    ],
)
def test_recurrent_layers_are_loops(make):
    module, shapes = make().eval(), {"input": ("a", "b", 3)}
    assert_agrees(evaluator(module, floats(2, 3, 3), shapes=shapes), module, floats(5, 4, 3))
    exported = torch.export.export(module, (floats(2, 3, 3),))
    assert any(isinstance(x.op, Loop) for x in import_model(exported).graph.tensors())
    assert_agrees(evaluator(exported), module, floats(2, 3, 3))


def test_complex_numbers_inside():
    turns = torch.polar(torch.ones(32), floats(32))

    def forward(x):
        spectrum = torch.stft(x, 16, 4, window=torch.hann_window(16), return_complex=True)
        turned = torch.view_as_real(torch.view_as_complex(x.reshape(-1, 2)) * turns)
        return spectrum.abs() ** 2, turned, torch.fft.irfft(torch.fft.rfft(x) * 2j)

    module = module_of(forward)
    assert_agrees(evaluator(module, floats(64)), module, floats(64), tolerance=1e-4)


def test_complex_arithmetic():
    def forward(x):
        a, b = torch.complex(x, x.flip(0)), torch.polar(x.abs() + 1, x[:1])
        results = (a * b, a / b, b / 2, a.exp(), a.conj() + b)
        return a.abs(), a.angle(), *map(torch.view_as_real, results)

    module, x = module_of(forward), floats(3, 4)
    assert_agrees(evaluator(module, (x,)), module, x)


def test_a_program_that_is_already_core_aten():
    module, example = Language().eval(), tokens(2, 5)
    exported = torch.export.export(module, example).run_decompositions()
    assert_agrees(evaluator(exported), module, *example)


def test_cutting_at_submodules():
    module, x = image_model(), floats(1, 3, 16, 16)
    assert_agrees(evaluator(module, x, outputs=["3"]), module[:4], x)
    shapes = {"input": ("batch", 3, 16, 16)}
    ours = evaluator(module, x, shapes=shapes, inputs=["0/convolution"], outputs=["output"])
    assert_agrees(ours, module[1:], floats(3, 8, 8, 8))


def test_random_operators_follow_the_seed():
    model = graphkiln.compile(module_of(lambda x: x + torch.randn_like(x)), floats(4000))
    first, again, other = (model.run({"x": np.zeros(4000)}, seed=k)["output"] for k in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()
    assert abs(first.std() - 1) < 0.05


def test_unsupported_operators_are_listed_at_once():
    inner = module_of(lambda x: torch.lgamma(x))
    module = nn.Sequential(inner, module_of(lambda x: torch.digamma(x))).eval()
    with pytest.raises(UnsupportedError, match=r"(?s)aten.lgamma: '0/lgamma'.*aten.digamma: '1/"):
        import_model(module, floats(2))


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout1d(), nn.BatchNorm1d(3), nn.RReLU()])
def test_training_mode_is_refused(layer):
    module, x = nn.Sequential(layer).train(), floats(2, 3)
    for arguments in ((module, x), (torch.export.export(module, (x,)),)):
        with pytest.raises(InputError, match=r"training mode.*eval\(\)"):
            import_model(*arguments)
    module.training = False
    with pytest.raises(InputError, match=r"'0/.*training mode.*eval\(\)"):
        import_model(module, x)


class Replacing(nn.Module):
    def __init__(self, hold, following):
        super().__init__()
        self.kept, self.following = hold(floats(2).double()), following

    def forward(self, x):
        self.kept = self.following(self.kept, x)
        return x + self.kept


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize("hold", [nn.Buffer, torch.clone])
def test_state_that_is_assigned_is_refused_but_a_cache_is_not(hold):
    x = floats(2, seed=1)
    with pytest.raises(UnsupportedError, match=r"changes its own '0\.kept'"):
        import_model(nn.Sequential(Replacing(hold, torch.add)).eval(), x)
    for following in (lambda kept, x: kept.to(x), lambda kept, x: torch.ones(len(kept))):
        module = Replacing(hold, following).eval()
        assert_agrees(evaluator(module, x), module, x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1)


def test_a_nested_tensor_is_refused():
    rows = torch.nested.nested_tensor([floats(2), floats(3)], layout=torch.jagged)
    with pytest.raises(UnsupportedError, match="'input' is a nested tensor"):
        import_model(nn.ReLU().eval(), rows)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "examples", "message"),
    [
        (lambda: nn.ReLU().eval(), None, r"`example_inputs` must be.*takes \(input\)"),
        (lambda: nn.ReLU().eval(), {"x": floats(1)}, r"does not fit.*takes \(input\)"),
        (lambda: nn.Linear(2, 2).eval(), floats(3), "cannot export"),
        (lambda: nn.Linear(2, 2).state_dict(), None, "state dict.*load_state_dict"),
        (lambda: torch.jit.trace(nn.ReLU(), floats(1)), floats(1), "TorchScript"),
        (
            lambda: nn.Sequential(torch.jit.script(nn.ReLU())).eval(),
            floats(1),
            "'0' is TorchScript",
        ),
        (lambda: nn.ReLU().eval(), [Result(None, {"k": floats(1)})], "'input' is a Result"),
        (lambda: nn.ReLU().eval(), np.array(["a"]), "'input' is an array of type <U1"),
        (lambda: floats(1), None, "type Tensor"),
        (lambda: Counting().eval(), floats(1), "changes its own 'calls'"),
        (lambda: module_of(lambda x: x if x.sum() > 0 else -x), floats(1), "torch.cond"),
        (lambda: module_of(lambda x: None), floats(1), "no tensor"),
        (lambda: module_of(lambda x: torch.fft.fft(x)), floats(4), "view_as_real"),
        (lambda: nn.Linear(1, 1, device="meta").eval(), torch.empty(1, device="meta"), "meta"),
    ],
)
def test_bad_sources(make, examples, message):
    with pytest.raises(graphkiln.GraphkilnError, match=message):
        import_model(make(), examples)
