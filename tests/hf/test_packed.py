"""What torch and its modules may do to quantised and split weights."""

import copy
import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.hf.support import distance, hf, logits_of, tiny_model, torch, transformers, write_gguf
from tests.support import gpu_context

MOE = "qwen3_5_moe_text"


@pytest.fixture
def weight(device):
    torch.manual_seed(0)
    return torch.nn.Parameter(hf._packed.quantise(torch.randn(8, 64), "int8"), False)


@pytest.mark.parametrize("budget", [None, 20000])
@pytest.mark.parametrize("source", ["dense", "weights", "gguf"])
def test_a_patched_model_moves_to_shared_memory(tmp_path, source, budget):
    model, options = tiny_model(MOE), {"weights": "int8"} if source == "weights" else {}
    if source == "gguf":
        options = {"gguf": write_gguf(model, tmp_path / "model.gguf", lambda name: "Q8_0")}
    hf.patch(model, **options, device="cpu", expert_budget=budget)
    expected = logits_of(model)
    model.share_memory()
    assert logits_of(model).equal(expected)
    assert all(weight.is_shared() for weight in model.parameters())


def in_inference(function):
    return torch.inference_mode()(function)


@pytest.mark.parametrize("mode", [lambda function: function, in_inference], ids=["", "inference"])
def test_reading_gives_the_dense_values(weight, mode):
    for read in [
        lambda w: w.detach(),
        lambda w: copy.deepcopy(w),
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: w.double(),
        lambda w: w.cpu().numpy().copy(),
        lambda w: w.tolist(),
        lambda w: w.T.T,
        lambda w: w.reshape(-1).view(8, 64).tolist(),
        lambda w: w[:].clone().mul_(1),
        lambda w: pickle.loads(pickle.dumps(w[:])).mul_(1),
        lambda w: w.cpu().pin_memory() if w.is_cuda else w,
        lambda w: tw.linear(torch.eye(64), tw.Weights(w[:]), precise=True).T,
    ]:
        assert torch.as_tensor(mode(read)(weight)).to(weight.device).float().equal(weight.dense())
    assert isinstance(pickle.loads(pickle.dumps(weight)), torch.nn.Parameter)


@pytest.mark.parametrize("mode", [lambda function: function, in_inference], ids=["", "inference"])
def test_no_write_is_lost(weight, mode):
    for write in [
        lambda w: w.data[0].zero_(),
        lambda w: w.T.mul_(2),
        lambda w: w.view(-1).chunk(2)[1].__setitem__(0, 1),
        lambda w: torch._foreach_mul_([w], 2.0),
        lambda w: torch.aminmax(w.dense()[None], dim=0, out=(w.dense(), w)),
    ]:
        with pytest.raises(RuntimeError, match="quantised weights cannot be written"):
            mode(write)(weight)
    with pytest.raises(ValueError, match="read-only"):
        weight.cpu().numpy()[0] = 0


def test_nothing_reads_through_a_null_pointer(weight):
    other = torch.nn.Parameter(weight.dense())
    other.data = weight.data
    for use in [
        weight.data_ptr,
        weight.cpu().untyped_storage().share_memory_,
        lambda: np.from_dlpack(weight.cpu()),
        lambda: torch.utils.dlpack.to_dlpack(weight),
        lambda: other + 1,
    ]:
        with pytest.raises(RuntimeError, match="quantised weights have no dense memory"):
            use()
    for use in tw.softmax, tw.Weights:
        with pytest.raises(TypeError, match="storage of its own, got a Packed"):
            use(weight)


def test_an_embedding_refuses_a_negative_id():
    with pytest.raises(IndexError):
        torch.embedding(hf._packed.quantise(torch.ones(8, 64), "int8"), torch.tensor([-1]))


@torch.no_grad()
def test_a_repeated_call_refuses_weights_that_were_freed():
    model = tiny_model("llama")
    hf.patch(model)
    logits_of(model)
    model.lm_head.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage has been freed"):
        logits_of(model)


def test_a_backward_pass_notices_that_a_layer_overwrote_its_cache():
    model, factor = tiny_model("qwen3_5_text"), torch.ones((), requires_grad=True)
    hf.patch(model)
    with torch.no_grad():
        cache = model(torch.tensor([[5, 6]])).past_key_values
    own = cache.layers[0]
    losses = [(state * factor).sum() for state in (own.conv_states[0], own.recurrent_states[0])]
    with torch.no_grad():
        model(torch.tensor([[7]]), past_key_values=cache)
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.parametrize("made", ["plain", "inference", "mapped"])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_split_experts_follow_writes_that_have_no_version(tmp_path, place, made):
    if place == "cuda":
        gpu_context()
    with torch.inference_mode(made == "inference"):
        whole, split = tiny_model(MOE), tiny_model(MOE)
        if made == "mapped":
            whole.save_pretrained(tmp_path, save_original_format=False)
            split = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        hf.patch(split, device=place, expert_budget=3 * 2 * 12288)
    layer = split.model.layers[0].mlp.experts
    for write in [
        in_inference(lambda weight: weight.data.neg_()),
        lambda weight: weight.detach().numpy()[0].fill(0.1),
        lambda weight: setattr(weight, "data", weight.data.flip(0)),
    ]:
        for model in whole, split:
            with torch.inference_mode(made == "inference"):
                write(model.model.layers[0].mlp.experts.down_proj)
        assert distance(logits_of(split), logits_of(whole)) < 2e-5
        assert not any(
            w._snapshot for w in hf._layers._split.split_of(layer).experts._handle._watches
        )
