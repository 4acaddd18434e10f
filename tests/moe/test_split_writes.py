"""Split experts whose weights change after the copies were made."""

import numpy as np
import pytest

import reference
import tilewright as tw
from tests.binding.support import torch
from tests.support import Exporter, gpu_context


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    if request.param == "cuda":
        gpu_context()
    return request.param


def in_inference(function):
    return torch.inference_mode()(function)


class Layer:
    """Every token takes expert 1, which has a copy, and expert 2."""

    def __init__(self, place, keep=lambda tensor: tensor, show=lambda tensor: tensor, **options):
        torch.manual_seed(0)
        self.gate_up, self.down = torch.randn(3, 16, 8), keep(torch.randn(3, 8, 8))
        self.experts = tw.Experts(tw.Weights(self.gate_up), None, tw.Weights(show(self.down)))
        self.split = tw.SplitExperts(self.experts, place, resident=[1], **options)
        given = torch.randn(2, 8), torch.tensor([[1, 2]] * 2), torch.rand(2, 2)
        self.x, *self.routing = (tensor.to(place) for tensor in given)

    def run(self, split=None):
        return tw.moe(self.x, split or self.split, *self.routing, precise=True)

    def assert_current(self, out):
        gate_up, down = (stack.detach().clone().numpy() for stack in (self.gate_up, self.down))
        x, *routing = (tensor.cpu().numpy() for tensor in (self.x, *self.routing))
        expected = reference.moe(x, (*np.split(gate_up, 2, 1), down), *routing)
        assert reference.relative_error(out.detach().cpu().numpy(), expected) < 1e-5


MEMORIES = {
    "heap": lambda tensor: tensor,
    "parameter": torch.nn.Parameter,
    "inference": in_inference(torch.clone),
    "shared": torch.Tensor.share_memory_,
    "numpy": lambda tensor: torch.from_numpy(tensor.numpy().copy()),
    "strided": lambda tensor: torch.from_numpy(tensor.numpy().T.copy()).permute(2, 1, 0),
}
WRITES = [
    in_inference(lambda tensor: tensor.detach()[1, 7, 7].add_(5)),
    in_inference(lambda tensor: tensor.data[1, 0].neg_()),
    lambda tensor: tensor.detach().numpy()[1, 3, 2:3].fill(9),
    in_inference(lambda tensor: tw.softmax(tensor.data[1], out=tensor.data[1])),
]


@pytest.mark.parametrize("memory", MEMORIES)
def test_every_write_reaches_the_copies(place, memory):
    layer = Layer(place, MEMORIES[memory])
    bound = tw.moe.bind(layer.x, layer.split, *layer.routing, precise=True)
    for run in layer.run, bound:
        for write in WRITES:
            write(layer.down)
            layer.assert_current(run())
    assert layer.split.resident == [1] and layer.split.counts.tolist() == [0, 16, 16]


@pytest.mark.parametrize("show", [lambda tensor: tensor, torch.Tensor.numpy, Exporter])
@pytest.mark.parametrize("early", [False, True])
def test_writes_through_a_numpy_view_that_stays(place, early, show):
    views = []
    layer = Layer(place, lambda tensor: (early and views.append(tensor.numpy())) or tensor, show)
    view = views[0] if early else layer.down.numpy()
    for value in 3, 4:
        layer.assert_current(layer.run())
        view[1, 5, 5] = value
    layer.split.place([2])
    for value in 5, 6:
        layer.assert_current(layer.run())
        view[2, 5, 5] = value


@pytest.mark.parametrize("memory", ["heap", "parameter", "inference"])
@pytest.mark.parametrize("part", [lambda x: x, torch.Tensor.detach, lambda x: x.data[:]])
@pytest.mark.parametrize("early", [False, True])
def test_writes_through_a_dlpack_view_that_stays(place, memory, part, early):
    def export(tensor):
        return torch.from_dlpack(torch.to_dlpack(part(tensor)))

    views = []

    def keep(tensor):
        tensor = MEMORIES[memory](tensor)
        views.extend([export(tensor)] if early else [])
        return tensor

    layer = Layer(place, keep)
    view = views.pop() if early else export(layer.down)
    for value in 3, 4, 5:
        view[1, 5, 5] = value
        layer.assert_current(layer.run())


@pytest.mark.parametrize("memory", ["heap", "parameter", "inference"])
def test_torchs_own_views_and_past_exports_cost_no_comparisons(monkeypatch, memory):
    views = []

    def keep(tensor):
        tensor = MEMORIES[memory](tensor)
        views.extend([tensor.detach(), tensor[1], tensor.data[1][2], torch.to_dlpack(tensor)])
        return tensor

    layer = Layer("cpu", keep)
    views.pop()
    layer.run()
    monkeypatch.setattr(np, "ascontiguousarray", None)
    layer.assert_current(layer.run())


def test_two_splits_of_the_same_weights(place):
    layer = Layer(place)
    other = tw.SplitExperts(layer.experts, place, resident=[2])
    layer.down.data.neg_()
    for split in layer.split, other:
        layer.assert_current(layer.run(split))


def test_a_scale_that_the_experts_share_is_watched():
    data, scale = np.ones((2, 8, 8), np.int8), np.array(1, np.float32)
    made, x = tw.Weights(data, tensor_scale=scale), np.ones((1, 8), np.float32)
    split = tw.SplitExperts(tw.Experts(made, made, made), "cpu", resident=[1])
    scale[...] = 2
    np.testing.assert_allclose(tw.moe(x, split, [[1]], x[:, :1]), 16**3, rtol=1e-6)


def test_unchanged_weights_are_neither_copied_nor_compared(monkeypatch):
    layer, frozen = Layer("cpu"), Layer("cpu", MEMORIES["numpy"], frozen=True)
    constant = tw.Weights(bytes(3 * 8 * 8 * 4), "fp32", shape=(3, 8, 8))
    mapped = tw.SplitExperts(tw.Experts(constant, constant, constant), "cpu", resident=[1])
    monkeypatch.setattr(tw._library.library, "tw_split_place", None)
    monkeypatch.setattr(np, "ascontiguousarray", None)
    assert layer.run().allclose(layer.run(layer.experts)) and (layer.down @ layer.down).any()
    assert layer.run().equal(frozen.run()) and not layer.run(mapped).any()


@pytest.mark.parametrize(
    "move", [torch.Tensor.share_memory_, lambda tensor: setattr(tensor, "data", -tensor)]
)
def test_weights_that_have_moved_are_refused(place, move):
    layer = Layer(place)
    bound = tw.moe.bind(layer.x, layer.split, *layer.routing)
    move(layer.down)
    for use in layer.run, bound, layer.split.place:
        with pytest.raises(ValueError, match=r"^experts: their weights have been given other"):
            use()
    layer.assert_current(layer.run(tw.SplitExperts(layer.experts, place, resident=[1])))


@pytest.mark.parametrize("keep", [lambda tensor: tensor, torch.Tensor.pin_memory])
def test_a_graph_sees_the_new_copies_after_place(keep):
    gpu_context()
    layer = Layer("cuda", keep)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer.run()
    layer.down.data.neg_()
    layer.split.place([1])
    graph.replay()
    layer.assert_current(out)
