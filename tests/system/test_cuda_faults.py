"""Wrong indices and values on a GPU, in a process that has never asked for them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.mirror import Mirror
from tests.attention.support import STORED
from tests.recurrent.support import inputs
from tests.support import gpu_context, run_python


def wrong_calls():
    """Each returns a new output, beside the argument to blame."""
    mirror = Mirror(tw.Context("cuda"))
    rule = {name: mirror(x) for name, x in inputs(40, pool=2).items()}
    past_the_end, no_slot = mirror((np.array([0, 41]), np.array([7])))

    def ones(*shape):
        return mirror(np.ones(shape, bfloat16))

    conv = ones(40, 24), ones(24, 4), ones(2, 24, 3)
    layer = ones(3, 128), ones(3, 64), ones(3, 2), ones(3, 2), ones(2, 128, 3), ones(2, 2, 32, 32)
    weights = {"conv_weight": ones(128, 4), "a_log": ones(2), "norm_weight": ones(32)}
    packed, padded, cache = ones(40, 4, 64), ones(1, 3, 4, 64), ones(1, 5, 2, 64)
    rope = ones(3, 4, 64), ones(3, 2, 64), mirror(np.arange(3)), ones(32)
    appended = {"v": ones(3, 2, 64), "k_cache": ones(1, 5, 2, 64), "v_cache": cache}
    pair = ones(3, 4, 64), ones(3, 2, 64)
    own_v = rule | dict.fromkeys(["v", "out"], rule["v"].clone())
    return [
        ("cu_seqlens", lambda: tw.gdn_prefill(**rule, cu_seqlens=past_the_end)),
        ("cu_seqlens", lambda: tw.gdn_decode(**rule, cu_seqlens=past_the_end)),
        ("slots", lambda: tw.causal_conv1d(*conv, slots=no_slot)),
        ("slots", lambda: tw.gdn_layer(*layer, **weights, slots=no_slot)),
        ("cu_seqlens", lambda: tw.attention(packed, cache, cache, cu_seqlens=past_the_end)),
        ("lengths", lambda: tw.attention(padded, cache, cache, lengths=no_slot)),
        ("lengths", lambda: tw.qk_rope(*rope, **appended, lengths=no_slot)[0]),
        ("cu_seqlens", lambda: tw.gdn_prefill(**own_v, cu_seqlens=past_the_end)),
        ("lengths", lambda: tw.qk_rope(*pair, *rope[2:], **appended, lengths=no_slot, out=pair)[0]),
        ("ids", lambda: tw.embedding(no_slot, tw.Weights(ones(7, 64)))),
    ]


def go_wrong_unasked():
    import torch

    x, calls = torch.zeros(4, device="cuda"), wrong_calls()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # The first use of the record.
        replayed = calls[0][1]()
    for name, call in [*calls, ("cu_seqlens", lambda: graph.replay() or replayed)]:
        out = call()
        torch.cuda.synchronize()
        with pytest.raises(ValueError, match=f"^{name}: expected .* an earlier op"):
            tw.softmax(x, out=x)
        assert not x.any() and out.isnan().all(), name
        assert (tw.softmax(x) == 0.25).all()

    assert tw.sample(torch.tensor([[0.0], [torch.nan]], device="cuda"), seed=0).tolist() == [-1, -1]
    with pytest.raises(ValueError, match=r"^logits: .* at \[1, 0\].* an earlier op"):
        tw.softmax(x)

    context = tw.Context("cuda")
    with pytest.raises(ValueError, match=r"^cu_seqlens: .* got 41$"):
        context.check_batches()
    calls[2][1]()
    torch.cuda.synchronize()
    assert (tw.softmax(x) == 0.25).all()
    with pytest.raises(ValueError, match=r"^slots: "):
        context.check_batches()
    context.check_batches()


def replay_an_append_out_of_range():
    import torch

    q, new = torch.ones(2, 2, 1, 2, 64, dtype=torch.bfloat16, device="cuda")
    tw.softmax(q)  # Makes the context.
    for columns in [64] * 2, [32, 32, 4, 4]:  # FP8 and NVFP4.
        stored = [torch.zeros(2, 1, 2, n, dtype=torch.uint8, device="cuda") for n in columns]
        cache = dict(zip(STORED, stored, strict=False))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tw.kv_append(q, new, **cache)
            out = tw.attention(q, **cache)
        new[0] = 1e5
        graph.replay()
        assert out.isnan().all()
        with pytest.raises(ValueError, match=r"^v_scale: .* would saturate .* an earlier op"):
            tw.softmax(q)
        new.fill_(3)
        graph.replay()
        assert (out == 3).all()


def replay_an_append_to_one_row_twice():
    import torch

    new = torch.ones(2, 1, 2, 64, dtype=torch.bfloat16, device="cuda")
    tw.softmax(new)  # Makes the context.
    for dtype in torch.bfloat16, torch.float32, torch.float8_e4m3fn:
        k, v = torch.zeros(2, 3, 4, 2, 64, device="cuda").to(dtype)
        table, lengths = torch.tensor([[0], [1]], device="cuda"), torch.tensor([1, 1]).cuda()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tw.kv_append(new, new, k, v, page_table=table, lengths=lengths)
            out = tw.attention(new, k, v, page_table=table, lengths=lengths)
        table[1] = 0
        graph.replay()
        assert out.isnan().all() and not k.float()[1:].any() and not k.float()[0, 1:].any()
        with pytest.raises(ValueError, match=r"^page_table: .* both append .* an earlier op"):
            tw.softmax(new)
        table[1] = 1
        graph.replay()
        assert (out == 1).all()
        table[1] = 0  # Outside a graph the next op fails, so nothing needs to be written.
        tw.kv_append(2 * new, 2 * new, k, v, page_table=table, lengths=lengths)
        assert (k.float()[:2, 0] == 1).all() and (v.float()[:2, 0] == 1).all()
        with pytest.raises(ValueError, match=r"^page_table: .* both append .* an earlier op"):
            tw.softmax(new)


def go_wrong_in_a_program():
    import torch

    x, ids = torch.ones(4, device="cuda"), torch.tensor([9], device="cuda")
    lookup = tw.embedding.bind(ids, tw.Weights(torch.ones(7, 64, device="cuda")))
    program, other = tw.Program([tw.softmax.bind(x), lookup]), tw.Program([tw.softmax.bind(x)])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        program()
    for run, later in (program, program), (program, other), (graph.replay, tw.softmax.bind(x)):
        run()
        torch.cuda.synchronize()
        with pytest.raises(ValueError, match=r"^op 1 \(embedding\): ids: .* an earlier op"):
            later()
    context = tw.Context("cuda")
    for run, start in (None, r"op 1 \(embedding\): "), (lookup, ""), (program.profile, "op 1 .*"):
        if run:
            run()
        with pytest.raises(ValueError, match=f"^{start}ids: expected one of the 7 rows"):
            context.check_batches()


def test_a_fault_in_a_program_names_its_op():
    gpu_context()
    run_python("import tests.system.test_cuda_faults as own; own.go_wrong_in_a_program()")


def test_a_replayed_append_that_collides_leaves_no_stale_rows():
    gpu_context()
    run_python("import tests.system.test_cuda_faults as f; f.replay_an_append_to_one_row_twice()")


def test_a_replayed_append_that_is_refused_leaves_no_stale_rows():
    gpu_context()
    run_python("import tests.system.test_cuda_faults as own; own.replay_an_append_out_of_range()")


def test_the_output_is_nan_and_the_next_op_fails_until_the_program_asks():
    gpu_context()
    run_python("from tests.system.test_cuda_faults import go_wrong_unasked; go_wrong_unasked()")
