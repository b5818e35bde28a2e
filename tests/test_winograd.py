import pytest
import torch
import torch.nn.functional as F
from conftest import DEVICES

from netvlad.features import winograd
from netvlad.features.stages import Conv, ResidualStage

CONV = {"shape": [64, 64, 3, 3], "stride": 1, "padding": 1, "groups": 1}


@pytest.fixture
def calls(monkeypatch):
    """The inputs that took Winograd's way, which is chosen as on one thread with AVX2."""
    seen, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "MIN_CHANNELS", 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(winograd, "convolve", lambda x, *rest: seen.append(x.shape) or convolve(x, *rest))
    return seen


def filled(module):
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    return module


def assert_close(ours, plain):
    for mine, reference in zip(ours, plain, strict=True):
        assert mine.shape == reference.shape
        assert (mine - reference).abs().max() <= 1e-5 * reference.abs().max()


@pytest.mark.parametrize("size", [(1, 1), (2, 9), (8, 12), (13, 7), (18, 23)])
@pytest.mark.parametrize("block_tiles", [1, 13, 1000])  # a row of tiles, blocks that end inside images, all at once
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_values_and_gradients_are_those_of_conv2d(size, block_tiles, layout, monkeypatch):
    monkeypatch.setattr(winograd, "THREAD_BLOCK", 0)
    monkeypatch.setattr(winograd, "MIN_BLOCK_TILES", block_tiles)
    x, weight = (torch.randn(shape).contiguous(memory_format=layout) for shape in [(3, 5, *size), (7, 5, 3, 3)])
    inputs = [tensor.requires_grad_() for tensor in (x, weight, torch.randn(7))]
    dy = torch.randn(3, 7, *size)
    outputs = winograd.convolve(*inputs), F.conv2d(*inputs, padding=1)
    assert_close(*([y, *torch.autograd.grad(y, inputs, dy)] for y in outputs))


def test_a_gradient_can_be_differentiated():
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 6, 5), (4, 3, 3, 3), (4,)]]

    def second(y):
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    assert_close(second(winograd.convolve(*inputs)), second(F.conv2d(*inputs, padding=1)))


def test_a_block_trains_as_before_and_keeps_no_more(calls, monkeypatch):
    block = filled(ResidualStage([CONV, CONV], None, relu=False))
    block.convs[0].bias.data += 10  # rounding must not decide what the ReLU lets through
    x = torch.randn(2, 64, 23, 26).contiguous(memory_format=torch.channels_last)

    def step():
        kept = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()) or t, lambda t: t):
            y = block(x)
        gradients = torch.autograd.grad(y.square().sum(), list(block.parameters()))
        return [y, *gradients], sum(storage.nbytes() for storage in kept)

    ours, our_bytes = step()
    assert len(calls) == 3  # twice forward and once back: the block's input needs no gradient
    assert all(map(torch.equal, ours, step()[0]))
    monkeypatch.setattr(winograd, "is_faster", lambda *_: False)
    plain, plain_bytes = step()
    assert_close(ours, plain)
    assert our_bytes <= plain_bytes


@torch.no_grad()
def test_the_result_follows_the_weights_and_ignores_the_rest_of_the_batch(calls):
    conv, x = filled(Conv(**CONV)), torch.randn(3, 64, 23, 26)
    conv(x)
    conv.weight.data[3, 5] = 1
    x[0] = x[2] = torch.nan
    assert_close([conv(x)[1]], [F.conv2d(x[1], conv.weight, conv.bias, padding=1)])
    assert len(calls) == 2


@pytest.mark.parametrize(
    "change", [{"stride": 2}, {"padding": 0}, {"groups": 2, "shape": [128, 64, 3, 3]}, {"shape": [64, 64, 5, 5]}]
)
def test_other_convolutions_are_left_to_torch(change, calls):
    conv = filled(Conv(**CONV | change))
    conv(torch.randn(1, 64 * conv.groups, 32, 32))
    assert not calls


@pytest.mark.parametrize("device", DEVICES)
def test_it_serves_only_large_inputs_in_float32_on_the_cpu(device, calls):
    conv, x = filled(Conv(**CONV)).to(device), torch.randn(2, 64, 32, 32, device=device)
    conv(x[:, :, :8, :8])
    with torch.autocast(x.device.type, torch.bfloat16):
        conv(x)
    assert not calls
    conv(x)
    assert len(calls) == int(x.is_cpu)


def test_an_exported_graph_has_a_plain_convolution(calls):
    program = torch.export.export(filled(Conv(**CONV)), (torch.randn(2, 64, 32, 32),))
    assert "conv2d" in str(program.graph) and not calls
