import copy
import ctypes
import gc
from importlib.metadata import entry_points

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from graphkiln import InputError, OptionError, UnsupportedError, api
from graphkiln.runtime import Model
from tests.frontends.torch.modules import assert_agrees, floats, module_of


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The models that have been compiled, as their summaries."""
    torch.manual_seed(0)
    torch.compiler.reset()
    summaries, original = [], api.compile

    def counted(*arguments, **keywords):
        model = original(*arguments, **keywords)
        summaries.append(model.summary())
        return model

    monkeypatch.setattr(api, "compile", counted)
    with torch.no_grad():
        yield summaries


def compiled(module, **arguments):
    return torch.compile(module, backend="graphkiln", **arguments)


def test_it_is_an_entry_point():
    assert "graphkiln" in entry_points(group="torch_dynamo_backends").names


@pytest.mark.parametrize("freeze", [False, True])
def test_weights_are_packed_once_and_followed(builds, freeze):
    module, x = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)).eval(), floats(3, 4)
    ours = compiled(module, options={"freeze": freeze})

    def check(count):
        for _ in range(2):
            assert_agrees(ours, module, x)
        assert len(builds) == count

    check(1)
    assert len(builds[0]["inputs"]) == 1
    module[1].running_mean.add_(1)
    check(2)
    module.load_state_dict({k: v + 1 for k, v in module.state_dict().items()})
    check(3)
    module[0].weight.data = floats(8, 4)
    check(4)
    module[0].bias = nn.Parameter(floats(8))
    check(5)


def test_a_fused_optimiser_is_seen():
    module, x = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    module.weight.fill_(1)
    ours = compiled(module)
    assert ours(x) == 1
    module.weight.grad = torch.ones(1, 1)
    torch.optim.SGD(module.parameters(), lr=0.5, fused=True).step()
    assert ours(x) == 0.5


def test_no_write_goes_unseen(builds):
    """The weight is long enough for threads to share, and its last piece is short."""
    module, x = nn.Linear(1100, 1100).eval(), floats(9, 1100)
    ours, weight = compiled(module, options={"threads": 2}), module.weight

    def swap_elements():
        array = weight.data.numpy()
        array[600, [3, 4]] = array[600, [4, 3]]

    def swap_storage():
        weight.data = floats(1100, 1100) / 30

    def transpose():
        weight.data = weight.data.t()

    def move_and_write():
        weight.share_memory_().data[5, 5] = 2

    writes = [
        lambda: weight.data.add_(0.01),
        lambda: weight.data.numpy()[-1, -1:].fill(3),
        lambda: ctypes.memset(module.bias.data_ptr(), 0, 4),
        swap_elements,
        swap_storage,
        move_and_write,
        transpose,
    ]
    before = ours(x)
    for count, write in enumerate(writes, 2):
        write()
        assert not torch.allclose(module(x), before, atol=1e-3)
        assert_agrees(ours, module, x, tolerance=1e-4)
        before = ours(x)
        assert len(builds) == count


def test_a_write_to_a_strided_buffer_or_a_plain_attribute_is_seen():
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.column, self.plain = nn.Buffer(floats(4, 3)[1:, 2]), floats(3)

        def forward(self, x):
            return x * self.column + self.plain

    ours = compiled(module := Shifted())
    for tensor in (module.column, module.column, module.plain):
        tensor.numpy()[-1] += 1
        assert_agrees(ours, module, floats(3))


def test_an_equal_copy_of_a_weight_is_not_packed_again(builds):
    ours = compiled(module := nn.Linear(4, 8).eval())
    for _ in range(2):
        module.weight.data = module.weight.data.clone()
        assert_agrees(ours, module, floats(3, 4))
    assert len(builds) == 1


@pytest.mark.parametrize(("freeze", "rows", "inputs"), [(False, 9, 2), (False, 1, 3), (True, 1, 1)])
def test_what_gains_nothing_from_packing_is_an_input(builds, freeze, rows, inputs):
    module, ids = nn.Sequential(nn.Embedding(300, 256), nn.Linear(256, 300)), torch.arange(rows)
    assert_agrees(compiled(module, options={"freeze": freeze}), module, ids)
    assert len(builds[0]["inputs"]) == inputs


def test_freeze_is_true_or_false():
    with pytest.raises(OptionError, match="'freeze' must be True or False"):
        compiled(nn.ReLU(), options={"freeze": "no"})(floats(2))


def test_a_weight_that_always_changes_becomes_an_input(builds):
    module = nn.Linear(4, 8).eval()
    ours = compiled(module)
    for _ in range(8):
        module.bias.add_(1)
        assert_agrees(ours, module, floats(3, 4))
    assert len(builds) == 4


def test_modules_that_share_a_graph_keep_their_own_weights(builds):
    call = compiled(lambda layer, x: layer(x))
    layers = [nn.Linear(4, 8), nn.Linear(4, 8)]
    for layer in layers * 2:
        assert_agrees(lambda x, layer=layer: call(layer, x), layer, floats(3, 4))
    assert len(builds) == 2
    gc.collect()
    models = sum(type(x) is Model for x in gc.get_objects())
    del layer, layers[1]
    gc.collect()
    assert sum(type(x) is Model for x in gc.get_objects()) < models


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        module = nn.Linear(4, 8).eval()
        ours = compiled(module)
        for _ in range(2):
            module.weight.mul_(2)
            assert_agrees(ours, module, floats(3, 4))


def test_tensors_are_not_copied(monkeypatch):
    seen, run = {}, Model.run

    def spy(model, feeds, **keywords):
        seen.update(inputs=list(feeds.values()), outputs=run(model, feeds, **keywords))
        return seen["outputs"]

    monkeypatch.setattr(Model, "run", spy)
    module = nn.Conv2d(3, 4, 1).eval()
    x = floats(2, 3, 5, 5).contiguous(memory_format=torch.channels_last)
    y = compiled(module)(x)
    torch.testing.assert_close(y, module(x), check_stride=True)
    assert seen["inputs"][0].flags.c_contiguous
    assert np.shares_memory(seen["inputs"][0], x.numpy())
    assert np.shares_memory(*seen["outputs"].values(), y.numpy())


def test_graph_breaks(builds):
    def forward(x):
        y = torch.cat([torch.tensor([]), x.sin()]) + torch.tensor([1.0])
        return y.t() * 2 if y.sum() > 8 else y - 1

    ours = compiled(forward)
    for x in (torch.ones(2, 4), -torch.ones(2, 4)):
        assert_agrees(ours, forward, x)
    assert len(builds) == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_still_share_memory(dynamic):
    def forward(x):
        y = x + 1
        return x, x[1:, x.shape[1] // 2 :].t(), y, y.split(2, 1)[1], (x * 2)[1]

    x, twin = floats(3, 6), floats(3, 6)
    ours, theirs = compiled(forward, dynamic=dynamic)(x), forward(twin)
    for results in (ours, theirs):
        results[1].add_(1)
        results[3].mul_(2)
    torch.testing.assert_close((x, ours), (twin, theirs))


def test_dynamic_shapes_and_numbers(builds):
    layer = nn.Linear(4, 3)

    def forward(x, shift, factor):
        return layer(x).flatten()[1:] * factor + shift, x.shape[0] * 2

    ours = compiled(forward, dynamic=True)
    for rows, shift, factor in ((2, 3, 0.5), (5, -(2**33), 1.5), (9, 7, -2.0)):
        assert_agrees(ours, forward, floats(rows, 4), shift, factor)
    assert len(builds) == 1


def test_sizes_that_kernels_need_are_fixed():
    def forward(x, weights, step):
        return functional.conv1d(x, weights, stride=step)[..., ::step]

    ours = compiled(forward, dynamic=True)
    for taps, step in ((3, 2), (4, 3)):
        assert_agrees(ours, forward, floats(2, 5, 20), floats(6, 5, taps), step)


def test_writes_to_inputs_and_buffers(builds):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = nn.Buffer(torch.zeros(4, 2))

        def forward(self, x, place):
            self.rows[place] = x.mul_(2)
            return self.rows.sum(0)

    module = Cache()
    twin, ours = copy.deepcopy(module), compiled(module)
    for place in torch.arange(4)[:, None]:
        x, y = floats(1, 2), floats(1, 2)
        torch.testing.assert_close((ours(x, place), x, module.rows), (twin(y, place), y, twin.rows))
    assert len(builds) == 1


@pytest.mark.parametrize("norm_first", [False, True])
def test_transformer_layers(builds, norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    hidden = torch.tensor([[False, False, True], [False] * 3])

    def forward(x):
        y = layer(x, src_key_padding_mask=hidden)
        return layer.self_attn(y, y, y, attn_mask=torch.ones(3, 3).triu(1).bool())

    assert_agrees(compiled(forward, fullgraph=True), forward, floats(2, 3, 8))
    assert any("attention" in kernel["name"] for kernel in builds[0]["kernels"])


def test_bfloat16_and_control_flow():
    def forward(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2, lambda x: functional.relu(x), (x,))

    ours = compiled(forward, fullgraph=True)
    for x in (floats(5).abs().bfloat16(), floats(5).bfloat16() - 1):
        torch.testing.assert_close(ours(x), x * 2 if x.sum() > 0 else x.relu())


def test_random_numbers_follow_the_seed():
    ours, draws = compiled(lambda x: x + torch.rand_like(x)), []
    ours(floats(8))
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(ours(floats(8)))
    assert draws[0].equal(draws[1])
    assert not draws[0].equal(draws[2])


def test_options_pass_through(tmp_path):
    compiled(module_of(lambda x: x + 1), options={"dump_dir": str(tmp_path)})(floats(2))
    assert any(tmp_path.iterdir())
    with pytest.raises(OptionError, match="threads"):
        compiled(module_of(lambda x: x + 2), options={"thread": 1})(floats(2))
    with pytest.raises(OptionError, match="max-autotune"):
        compiled(module_of(lambda x: x + 3), mode="max-autotune")(floats(2))


def test_gradients_are_refused_and_never_dropped():
    module = nn.Linear(4, 8).eval()
    ours = compiled(module)
    assert_agrees(ours, module, floats(3, 4))
    with torch.enable_grad():
        with pytest.raises(InputError, match=r"no_grad\(\)"):
            ours(floats(3, 4))
        module.requires_grad_(False)
        assert_agrees(ours, module, floats(3, 4))
        with pytest.raises(InputError, match=r"no_grad\(\)"):
            ours(floats(3, 4).requires_grad_())


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout1d(), nn.BatchNorm1d(4)])
def test_training_mode_is_refused(layer):
    with pytest.raises(InputError, match=r"eval\(\)"):
        compiled(layer.train())(floats(3, 4))


def test_unsupported_operators_are_listed():
    with pytest.raises(UnsupportedError, match=r"(?s)lgamma.*digamma"):
        compiled(lambda x: x.lgamma().digamma())(floats(3))
