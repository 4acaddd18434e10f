"""Ops have no derivatives, and autograd must never act as if they had."""

import pytest

import tilewright as tw
from tests.binding.support import OPS, arguments_of, results, tensors_of, torch, written_by

NO_BACKWARD, OVERWRITTEN = "has no backward pass", "modified by an inplace operation"


def bound(op):
    return lambda *args, **kwargs: op.bind(*args, **kwargs)()


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


FORMS = pytest.mark.parametrize("form", [lambda op: op, bound], ids=["eager", "bound"])


@pytest.mark.parametrize("gradients", [False, True])
def test_an_interrupted_call_cannot_hide_its_write(device, monkeypatch, gradients):
    function = tw._library.library.tw_softmax

    def tw_softmax(*arguments):
        function(*arguments)
        raise KeyboardInterrupt  # Python raises it when the C function has returned.

    monkeypatch.setattr(tw._library.library, "tw_softmax", tw_softmax)
    for form in tw.softmax, bound(tw.softmax):
        x, out = torch.ones(4, requires_grad=gradients), torch.ones(4)
        saved = (torch.ones(4, requires_grad=True) * out).sum()
        with pytest.raises(KeyboardInterrupt):
            form(x, out=out)
        assert (out == 0.25).all() and out.requires_grad == gradients
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            saved.backward()


@FORMS
@pytest.mark.parametrize("op", sorted({*OPS} - {"sample"}))  # Its result is not a float.
def test_no_gradient_passes_from_any_result_to_any_input(device, op, form):
    run, plain = form(getattr(tw, op)), tensors_of(op)
    expected = results(op, plain, run(**arguments_of(op, plain)))
    assert not any(result.requires_grad for result in expected)
    for name in plain:
        tensors = tensors_of(op)
        leaf = tensors[name].requires_grad_()
        tensors[name] = leaf.clone()
        ours = results(op, tensors, run(**arguments_of(op, tensors)))
        for result, right in zip(ours, expected, strict=True):
            assert result.equal(right)
            with pytest.raises(RuntimeError, match=f"^{op}: {NO_BACKWARD}"):
                torch.autograd.grad(result.sum() + leaf.sum(), leaf, retain_graph=True)
        with torch.no_grad():
            out = run(**arguments_of(op, tensors))
        assert out is None or not results(op, tensors, out)[0].requires_grad


@FORMS
@pytest.mark.parametrize("op", OPS)
def test_a_backward_pass_notices_what_was_overwritten(device, op, form):
    tensors, factor = tensors_of(op), torch.ones((), requires_grad=True)
    arguments = arguments_of(op, tensors)
    out = getattr(tw, op)(**arguments)
    losses = [(result * factor).sum() for result in results(op, tensors, out)]
    read = sum((tensors[name] * factor).sum() for name in tensors.keys() - written_by(op, tensors))
    with torch.no_grad():
        form(getattr(tw, op))(**arguments, **({} if out is None else {"out": out}))
    for loss in losses:
        with pytest.raises(RuntimeError, match=OVERWRITTEN):
            loss.backward()
    read.backward()


def test_a_refused_call_counts_as_no_write():
    out = torch.ones(3)
    with pytest.raises(ValueError, match=r"^out: "):
        tw.softmax(torch.ones(4, requires_grad=True), out=out)
    assert out._version == 0 and not out.requires_grad


@pytest.mark.parametrize("op", OPS)
def test_tangents_are_refused(op):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), torch.no_grad():
        getattr(tw, op)(**arguments_of(op, tensors_of(op)))
        for name in tensors_of(op):
            tensors = tensors_of(op)
            tensors[name] = forward_ad.make_dual(tensors[name], torch.ones_like(tensors[name]))
            with pytest.raises(tw.UnsupportedError, match=f"^{op}: has no forward-mode"):
                getattr(tw, op)(**arguments_of(op, tensors))


def test_weights_of_every_kind_carry_their_parameters():
    x, stack = torch.ones(1, 8), torch.nn.Parameter(torch.ones(1, 8, 8))
    for made in tw.Weights(stack), tw.Weights(stack, repack=True):
        experts = tw.Experts(made, made, made)
        for given in experts, tw.SplitExperts(experts, "cpu", resident=[0]):

            def run(x, given=given):
                return tw.moe(x, given, [[0]], x[:, :1])

            for form in run, compiled(run, "eager"):
                with pytest.raises(RuntimeError, match=NO_BACKWARD):
                    form(x).sum().backward()


def test_a_bound_call_asks_each_time():
    layer = torch.nn.Linear(8, 8).requires_grad_(False)
    call = tw.linear.bind(torch.ones(8), tw.Weights(layer.weight))
    assert not call().requires_grad
    layer.requires_grad_()
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        call().sum().backward()


def test_a_loop_over_the_same_buffers_does_not_grow_the_graph():
    layer, state, filters = torch.nn.Linear(8, 8), torch.zeros(1, 8, 3), torch.ones(8, 4)
    project = tw.linear.bind(torch.ones(1, 8), tw.Weights(layer.weight))
    convolve = tw.causal_conv1d.bind(project.out, filters, state)

    def nodes_after_a_step():
        project(), convolve()
        return [tensor.grad_fn for tensor in (project.out, state, convolve.out)]

    nodes_after_a_step()
    assert nodes_after_a_step() == nodes_after_a_step()
    filters.requires_grad_()
    nodes_after_a_step()
    for leaf in layer.weight, filters:
        with pytest.raises(RuntimeError, match=NO_BACKWARD):
            torch.autograd.grad(convolve.out.sum() + leaf.sum(), leaf, retain_graph=True)


def test_views_that_torch_would_not_write_in_place():
    leaf = torch.randn(3, 8, requires_grad=True)
    gate, x, weight = (rows := 2 * leaf).unbind()
    expected = tw.gated_rmsnorm(x.detach(), gate.detach(), weight.detach())
    assert tw.gated_rmsnorm(x, gate, weight, out=x).equal(expected)
    k, v = torch.zeros(2, 1, 3, 1, 8).unbind()
    tw.kv_append(leaf[None, :, None], leaf[None, :, None], k, v)
    for result in rows, tw.softmax(x), k, v:
        with pytest.raises(RuntimeError, match=NO_BACKWARD):
            result.sum().backward(retain_graph=True)


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[:2]], ids=["whole", "view"])
def test_a_written_leaf_has_no_gradient_until_it_is_written_again(part):
    leaf = torch.randn(4, requires_grad=True)
    tw.softmax(part(leaf), out=part(leaf))
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        leaf.sum().backward()
    leaf.detach().fill_(3)
    leaf.square().sum().backward()
    assert leaf.grad.tolist() == [6] * 4


def test_inference_tensors_are_written():
    with torch.inference_mode():
        out = torch.zeros(2)
        assert tw.softmax(torch.ones(2), out=out).tolist() == [0.5, 0.5]
    for run in tw.softmax, bound(tw.softmax):
        assert run(torch.ones(2, requires_grad=True), log=True, out=out)[0] < 0
    state = torch.zeros(1, 2, 3)
    tw.causal_conv1d.bind(torch.ones(1, 2), torch.ones(2, 4), state, out=out[None])()
    assert state._version == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_has_no_gradient_through_an_op(device, backend):
    def step(x, state):
        return tw.causal_conv1d(x, filters, state), tw.linear(x.detach(), weights), 2 * x

    filters, weights = torch.randn(8, 4), tw.Weights(torch.randn(4, 8, requires_grad=True))
    x, run = torch.randn(3, 8, requires_grad=True), compiled(step, backend)
    for place in range(3):
        states = torch.zeros(1, 8, 3), torch.zeros(1, 8, 3)
        ours, eager = (states[0], *run(x, states[0])), (states[1], *step(x, states[1]))
        torch.testing.assert_close(ours, eager, atol=0, rtol=0)
        with pytest.raises(RuntimeError, match=NO_BACKWARD):
            ours[place].sum().backward()
    run(x, torch.zeros(1, 8, 3))[2].sum().backward()
    assert (x.grad == 2).all()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_compiled_code_counts_its_writes(backend):
    out = torch.ones(4)
    loss = (out * torch.ones(4, requires_grad=True)).sum()
    compiled(lambda x: tw.softmax(x, out=out), backend)(torch.randn(4))
    with pytest.raises(RuntimeError, match=OVERWRITTEN):
        loss.backward()
