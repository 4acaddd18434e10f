"""That the benchmark runs and adds up. Nothing here asserts a speed."""

import dataclasses
import itertools
import json
import os
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

import reference
import tilewright as tw
from bench import ceilings, loading, model, prompts, report
from bench.__main__ import OPS, main, measure, parse_arguments
from bench.ceilings import Ceilings
from bench.gemm import driver, linear, matrices
from bench.harness import OURS, Contender, Result, Settings, race
from bench.moe import cpu_workload, split
from bench.peers import ggml, llama
from bench.race import files, generation, models, perplexity, program, step
from bench.race.generation import Case
from reference.isas import capabilities
from reference.weights import GGUF, Stored, import_gguf
from tests.support import built, gpu_context, run


def test_speedup_is_the_median_of_ratios_within_rounds():
    seconds = {OURS: [1, 10, 2, 4, 1], "peer": [2, 30, 8, 20, 6]}
    assert Result("op", "case", "avx2", 1, 1, 1, seconds).speedup("peer") == (3, 4, 5)


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_wrong_contender_is_not_timed(error):
    with pytest.raises(RuntimeError, match="peer is wrong"):
        race([Contender("peer", pytest.fail, error)], rounds=2, bound=0.1)


def settings(*only, peers=()):
    return Settings([tw.default_context().info.isa], [1], list(peers), 2, list(only), ["cpu"])


def test_only_takes_regular_expressions():
    wants = settings("glu q4_k .* T=1$").wants
    assert wants("glu q4_k 1024x3584 T=1") and not wants("glu q4_k 1024x3584 T=128")


def test_a_run_that_is_cut_short_keeps_its_results(tmp_path, monkeypatch):
    def results(_):
        yield Result("op", "case", "avx2", 1, 1, 1, {OURS: [1, 1]})
        raise TimeoutError

    monkeypatch.setattr("bench.__main__.reuse_heap", lambda: None)
    with pytest.raises(TimeoutError):
        measure(SimpleNamespace(results=results), settings(), tmp_path / "record.json")
    assert len(json.loads((tmp_path / "record.json").read_text())["results"]) == 1


@pytest.mark.parametrize("format", ["bf16", "block_fp8", "nvfp4"])
def test_the_quick_reference_matches_the_repeated_weights(format):
    made, x = matrices.Matrices(format, 768, 256), np.arange(256.0)
    stack = made.copies(3)
    assert stack.data.ctypes.data % 64 == 0
    gate, up, third = stack.values()
    assert np.array_equal(made.values(), [gate, up]) and np.array_equal(third, gate)
    np.testing.assert_allclose(made.expected("linear", x), gate @ x)
    np.testing.assert_allclose(made.expected("glu", x), reference.silu(gate @ x) * (up @ x))


@pytest.mark.parametrize("format", matrices.INT4_GROUPS)
def test_ggml_gets_the_same_int4_weights(format):
    made = matrices.Matrices(format, 8, 256)
    assert np.array_equal(Stored(ggml.as_q4_0(made.originals), "q4_0").values(), made.values())


def test_no_expert_returns_within_a_round_of_calls(monkeypatch):
    monkeypatch.setattr(driver, "COLD_BYTES", 16 << 20)
    routing = cpu_workload.Layers("bf16", 16, 2, 128).route(tokens=3)
    used = [(layer, e) for layer, ids in routing.turns for e in np.unique(ids)]
    assert len(set(used)) == len(used) == routing.distinct * len(routing.turns) > 16


@pytest.mark.toolchain
@pytest.mark.parametrize("format", ["bf16", "q4_k", "w8a8"])
def test_the_cpu_gemms_pass_their_checks(format, monkeypatch):
    built("bench/libceilings.so")
    if format in GGUF:
        import_gguf()
    monkeypatch.setattr(driver, "COLD_BYTES", 1)
    monkeypatch.setattr(OPS["moe_cpu"], "SHAPES", [(8, 2, 256)])
    peers = ["gemv", "tiles", "repacked"]
    chosen = settings(f"{format} (1024x3584|8/2/256) T=2$", peers=peers)
    results = [*linear.results(chosen), *OPS["moe_cpu"].results(chosen)]
    assert [result.op for result in results] == ["linear", "glu", "moe"]
    assert all(list(result.seconds) == [OURS, *peers] for result in results)


@pytest.mark.skipif(not find_spec("kt_kernel"), reason="kt-kernel is not installed")
@pytest.mark.parametrize("format", ["bf16", "int4_g32", "q4_k"])
def test_kt_kernel_passes_its_checks(format, monkeypatch):
    monkeypatch.setattr(ceilings, "best_rate", lambda *_: 1e9)
    for name in "measure", "from_l2":
        monkeypatch.setattr(ceilings, name, getattr(ceilings, name).__wrapped__)
    monkeypatch.setattr(driver, "COLD_BYTES", 1)
    monkeypatch.setattr(OPS["moe_cpu"], "SHAPES", [(8, 2, 256)])
    results = OPS["moe_cpu"].results(settings(f"{format} .* T=(1|32)$", peers=["kt_kernel"]))
    assert [[*result.seconds] for result in results] == [[OURS, "kt_kernel"]] * 2


def test_a_matrix_units_gemms_are_held_against_the_l2_loop_too(monkeypatch):
    rates = {"compute": 8e9, "l2_bfloat16": 4e9, "l2_int8": 6e9, "read": 1e9}
    monkeypatch.setattr(ceilings, "best_rate", lambda loop, *_: rates[loop])
    monkeypatch.setattr(ceilings, "capabilities", lambda isa: capabilities("amx"))
    for name in "measure", "from_l2":
        monkeypatch.setattr(ceilings, name, getattr(ceilings, name).__wrapped__)
    monkeypatch.setattr(driver, "COLD_BYTES", 1)
    monkeypatch.setattr(driver, "race", lambda *_, **__: {OURS: [2**16 / 1e9] * 2})
    monkeypatch.setattr(linear, "SHAPES", [(64, 64)])
    rows = report.table([*linear.results(settings("linear bf16 .* T=(1|16)$"))]).split("\n")
    del rows[1]
    shares = [[cell.strip() for cell in row.split("|")[5:7]] for row in rows]
    assert shares == [["Of ceiling", "Of L2 loop"], ["12%", "12%"], ["25%", "50%"]]
    assert [value for _, value in ceilings.figures(settings())] == [8, 1, 4, 6]


@pytest.mark.toolchain
def test_attention_passes_its_checks(monkeypatch):
    built("bench/libceilings.so")
    monkeypatch.setattr(pytest.importorskip("torch"), "set_num_threads", lambda threads: None)
    monkeypatch.setattr("bench.attention.workload.COLD_BYTES", 1)
    for name, value in {"PROMPTS": [40], "CACHES": [(2, 99)]}.items():
        monkeypatch.setattr(OPS["attention"], name, value)
    results = list(OPS["attention"].results(settings("(bf16|nvfp4) 16/2/256", peers=["torch"])))
    assert [sorted(r.seconds) for r in results] == [
        [OURS, "torch"],
        [OURS, "torch"],
        ["bf16", OURS],
    ]


@pytest.mark.toolchain
def test_models_and_split_experts_pass_their_checks(monkeypatch):
    built("bench/libceilings.so")
    pytest.importorskip("transformers")
    monkeypatch.setattr(pytest.importorskip("torch"), "set_num_threads", lambda threads: None)
    small = {"hidden_size": 64, "num_experts": 8, "vocab_size": 99, "num_attention_heads": 2}
    small |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "moe_intermediate_size": 32}
    monkeypatch.setattr(model, "MODELS", {"small": model.MODELS["35B-A3B/10"] | small})
    for name in "PROMPT", "CACHED", "RANDOM_TOKENS":
        monkeypatch.setattr(model, name, 40)
    for name, value in {"EXPERTS": 16, "INNER": 32, "HIDDEN": 64, "BATCHES": [2]}.items():
        monkeypatch.setattr(split, name, value)
    results = [*model.results(settings("float32", peers=["transformers"]))]
    results += split.results(settings(peers=["copy_pageable"]))
    peers = [sorted(result.seconds.keys() - {OURS}) for result in results]
    assert peers == [["transformers"]] * 2 + [["copy_pageable"]] * 3
    figures = dict(model.figures(settings("random accuracy")))
    assert 0 < figures["small patched: error of logits"] < 1e-4


TINY = files.Shape("tiny", 4, 300, 256, 256, 2, 1, 1, 2, tied=True)
TINY_MOE = dataclasses.replace(TINY, name="moe", experts=4, top_k=2, tied=False)
# A peer, but for the flag with which it fills the cache. It is twice as fast with -rtr, slower
# without flash attention, and fails with -muge.
FAKE_PEER = """#!/bin/sh
echo "$*" >> "$0.log"
case "$* " in *--help*) echo "-fa, -rtr, -muge %s"; exit;; *-muge*) echo cannot; exit 1;; esac
ns=8000000 rate=500
case "$* " in *-rtr*) ns=4000000 rate=1000;; esac
case "$* " in *"-fa 0"*|*"-fa off"*) ns=9000000 rate=400;; esac
case "$0" in
*batched*) echo "|PP|TG|B|N_KV|T_PP s|S_PP t/s|T_TG s| S_TG t/s |"; echo "|-|-|-|-|-|-|-|-|"
           echo "|1|2|3|4|5|6|7| $rate |";;
*) echo "[{ \\"avg_ns\\": $ns }]";;
esac
"""


def in_this_process(function, *arguments):
    return function(*arguments)


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    """Settings for the GGUF benchmarks on tiny models."""
    import_gguf()
    pytest.importorskip("transformers")
    monkeypatch.setattr(pytest.importorskip("torch"), "set_num_threads", lambda threads: None)
    monkeypatch.setattr("bench.ceilings.measure", lambda isa, threads: Ceilings(1e12, 1e9))
    monkeypatch.setattr("bench.ceilings.read_meter", lambda isa, threads: lambda: 1e9)
    monkeypatch.setattr("bench.harness._IDLE_SECONDS", 0)
    monkeypatch.setattr(files, "shapes", lambda mix: [TINY, TINY_MOE])
    return lambda *only, **more: dataclasses.replace(settings(*only), models=tmp_path, **more)


def test_the_race_gives_each_peer_its_best_flags(tiny, tmp_path, monkeypatch):
    rates = itertools.cycle([1e9, 4e9])
    monkeypatch.setattr("bench.ceilings.read_meter", lambda isa, threads: rates.__next__)
    monkeypatch.setattr(models, "CASES", [Case(0, 2), Case(9, 2), Case(0, 2, 4), Case(8, 0)])
    peers = {
        name: script(tmp_path / name / "llama-bench", FAKE_PEER % f"-{name}")
        for name in ("d", "gp")
    }
    script(tmp_path / "gp" / llama.BATCHED, FAKE_PEER % "")
    script(tmp_path / "d" / llama.BATCHED, "#!/bin/sh\nexit 1")
    empty, filled, batched, prefill = results = [
        *models.results(tiny("moe Q4_K_M", llama_benches=peers))
    ]
    assert empty.variants == filled.variants == dict.fromkeys(peers, "-fa 1 -rtr 1")
    assert batched.variants == {"gp": "-fa on -rtr"}
    assert [r.tokens / r.median("gp") for r in results] == pytest.approx([500, 500, 1000, 2000])
    assert all(len(r.seconds[OURS]) == 2 for r in results)
    moved = files.step_bytes(TINY_MOE, "Q4_K_M", 1, 1)
    assert empty.floor_seconds == pytest.approx((moved / 1e9 + moved / 4e9) / 2)
    assert empty.floor_seconds < filled.floor_seconds < batched.floor_seconds
    assert "-n 2 -d 9" in (tmp_path / "d/llama-bench.log").read_text()
    assert "-n 0 -gp 9,2" in (tmp_path / "gp/llama-bench.log").read_text()
    assert "| 2000.0 " in report.table([prefill])


def test_the_race_times_the_plug_in_only_where_it_has_loaded(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(models, "CASES", [Case(8, 0)])
    loads = """[ "$GGML_BACKEND_PATH" ] && echo "runs the CPU's graphs" >&2 && ns=1000000"""
    host = (FAKE_PEER % "").replace('case "$0" in', f'{loads}\ncase "$0" in')

    def race_in(name, text):
        benches = {"stock": script(tmp_path / name / "llama-bench", text)}
        return [*models.results(tiny("moe Q4_K_M", llama_benches=benches, llama_plugin=tmp_path))]

    patch, plugin = race_in("loads", host)
    assert {*patch.seconds} == {OURS, "stock"}
    assert plugin.speedup("stock")[1] == pytest.approx(4)
    assert plugin.seconds["hf.patch"] == patch.seconds[OURS]
    with pytest.raises(llama.PeerError, match="did not load"):
        race_in("ignores", FAKE_PEER % "")


def test_the_table_compares_with_the_better_peer():
    seconds = {OURS: [1, 1], "slow": [8, 8], "fast": [3, 3]}
    header, _, row = report.table([Result("race", "", "avx2", 1, 1, 1, seconds, tokens=6)]).split(
        "\n"
    )
    cells = dict(zip(*(map(str.strip, line.split("|")) for line in (header, row)), strict=True))
    assert (cells["tokens/s"], cells["fast tokens/s"], cells["Over the best"]) == (
        "6.0",
        "2.0",
        "3.00x",
    )


@pytest.mark.parametrize("text", ["echo unknown model; exit 1", "echo unknown model"])
def test_a_peer_without_a_result_is_an_error(tmp_path, text):
    peer = llama.Peer("peer", script(tmp_path / "bench", f"#!/bin/sh\n{text}"), tmp_path, 1, False)
    with pytest.raises(llama.PeerError, match="unknown model"):
        peer.best(Case(0, 2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--op race --llama-bench absent", "absent is not an executable file"),
        ("--op race --llama-bench a/bin/bench a/build/bench", "a name of its own"),
        ("--op linear --llama-bench a/bin/bench", "needs --op race"),
        ("--op race --models a/bin/bench", "is not a folder"),
        ("--op perplexity", "needs --gguf"),
    ],
)
def test_wrong_peers_and_folders_are_refused(tmp_path, monkeypatch, capsys, arguments, message):
    for folder in "bin", "build":
        script(tmp_path / "a" / folder / "bench", "")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["bench", *arguments.split()])
    with pytest.raises(SystemExit):
        parse_arguments()
    assert message in capsys.readouterr().err


def test_our_contexts_round_activations_as_the_flag_says(monkeypatch, capsys):
    def figures(settings):
        yield from ((str(own.info.round_activations), 0) for own in settings.contexts())

    monkeypatch.setattr(step, "figures", figures)
    monkeypatch.setattr(sys, "argv", ["bench", "--op", "step", "--round-activations", "int8"])
    pytest.importorskip("torch")
    main()
    assert "may be rounded to int8.\n\n('int8',): 0" in capsys.readouterr().out


@pytest.mark.parametrize("mix", files.MIXES)
def test_a_step_reads_the_files_tensors_and_its_states(tmp_path, mix):
    stored = import_gguf().GGUFReader(files.written(tmp_path, TINY_MOE, mix)).tensors
    experts = sum(int(t.n_bytes) for t in stored if "_exps" in t.name)
    others = sum(int(t.n_bytes) for t in stored if t.name != "token_embd.weight") - experts
    others -= sum(int(t.n_bytes) for t in stored if t.tensor_type.name == "F32") / 2
    states, cache = 3 * 2 * 128 * 128 * 4, 2 * 256 * 2
    assert files.step_bytes(TINY_MOE, mix, 1, 10) == others + experts / 2 + states + 10 * cache
    assert files.step_bytes(TINY_MOE, mix, 2) == others + experts * 3 / 4 + 2 * states


def test_a_step_reads_what_the_loaded_model_holds(tiny, tmp_path):
    import torch

    made = generation.random_model(tmp_path, TINY_MOE, "BF16", tw.default_context())
    held = sum(
        weight.nbytes / (2 if ".experts." in name else 1)
        for name, weight in made.named_parameters()
        if "embed_tokens" not in name
    )
    *_, cache = made(torch.arange(10)[None], use_cache=True).values()
    *recurrent, last = cache.layers
    held += sum(layer.recurrent_states[0].nbytes for layer in recurrent)
    assert files.step_bytes(TINY_MOE, "BF16", 1, 10) == held + last.keys.nbytes + last.values.nbytes


def test_q4_k_m_has_the_types_that_llama_quantize_chooses():
    finer = [t.name for t in files.tensors(TINY.cut(12), "Q4_K_M") if t.format == "q6_k"]
    names = ["0.attn_qkv", "3.attn_v", "6.attn_qkv", "9.attn_qkv", "10.attn_qkv", "11.attn_v"]
    names += [f"{layer}.ffn_down" for layer in (0, 3, 6, 9, 10, 11)]
    assert set(finer) == {"token_embd.weight", *(f"blk.{name}.weight" for name in names)}


@pytest.mark.parametrize("mix", files.MIXES)
def test_random_rows_are_centred_and_of_one_length(tmp_path, mix):
    gguf = import_gguf()
    stored = gguf.GGUFReader(files.written(tmp_path, TINY_MOE, mix)).tensors
    for tensor in (t for t in stored if t.name.endswith("_exps.weight")):
        rows = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(-1, 256)
        lengths = np.linalg.norm(rows, axis=1)
        assert abs(lengths.mean() - 1) < 0.05 and lengths.std() < 0.2
        assert rows.reshape(-1, 32).mean(1).std() < 1.2 * rows.std() / 32**0.5


def test_only_whole_files_are_reused(tmp_path, monkeypatch):
    def interrupt(rng, tensor):
        raise KeyboardInterrupt

    import_gguf()
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(files, "_random_floats", interrupt)
        files.written(tmp_path, TINY, "Q8_0")
    assert not os.listdir(tmp_path)
    path = files.written(tmp_path, TINY, "Q8_0")
    whole, first = path.read_bytes(), path.stat().st_ino
    assert files.written(tmp_path, TINY, "Q8_0").stat().st_ino == first
    path.write_bytes(whole[:-1])
    assert files.written(tmp_path, TINY, "Q8_0").read_bytes() == whole
    assert files.written(tmp_path, dataclasses.replace(TINY, heads=4), "Q8_0") != path


@pytest.mark.parametrize("case", [Case(0, 2), Case(3, 0)], ids=str)
def test_a_model_with_nan_logits_is_not_timed(tiny, tmp_path, case):
    made = generation.random_model(tmp_path, TINY, "BF16", tw.default_context())
    made.model.norm.weight[0] = float("nan")
    with pytest.raises(RuntimeError, match="logits are not finite"):
        generation.timer(made, case)


def test_perplexity_scores_the_second_half_of_each_window(tiny, tmp_path):
    torch, context = sys.modules["torch"], tw.default_context()
    made = generation.load(
        files.config(TINY_MOE), files.written(tmp_path, TINY_MOE, "BF16"), context, "float32"
    )
    windows = torch.arange(16).view(2, 8)
    labels = windows.where(torch.arange(8) > 4, -100)
    expected = pytest.approx(float(made(windows, labels=labels).loss.exp()), rel=1e-3)
    assert perplexity.of_prefill(made, windows) == expected
    assert perplexity.of_decode(made, windows) == expected
    peer = script(tmp_path / "peer", "#!/bin/sh\necho 'Final estimate: PPL = 12.5 +/- 0.3' >&2")
    assert perplexity.of_peer(peer, tmp_path, "text", 1) == 12.5


def test_perplexity_takes_its_tokens_from_the_file(tiny, tmp_path):
    path = loading.with_vocabulary(tmp_path, dataclasses.replace(loading.SMALLEST, tied=False))
    chosen = dataclasses.replace(settings("float32|prefill"), ggufs=[path], windows=2)
    theirs, ours, above = dict(perplexity.figures(chosen)).values()
    assert above == pytest.approx(100 * (ours / theirs - 1)) and abs(above) < 1


def test_the_figures_of_a_load(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "SHAPE", loading.SMALLEST)
    monkeypatch.setattr(loading, "in_a_new_process", in_this_process)
    chosen = dataclasses.replace(settings(), models=tmp_path)
    own, _, _, size, _, whole, rest = dict(loading.figures(chosen)).values()
    assert whole == pytest.approx(rest + own / size)


def test_a_load_is_compared_with_all_of_its_files(tmp_path, monkeypatch):
    parts = [f"m[1]-0000{n}-of-00002.gguf" for n in (1, 2)]
    for number, name in enumerate([*parts, "m.gguf", "a.safetensors", "b.safetensors"]):
        (tmp_path / name).write_bytes(bytes(2**number))
    sizes = [loading.stored_bytes(tmp_path / name) for name in [*parts, "m.gguf", ""]]
    assert sizes == [3, 3, 4, 24]
    monkeypatch.setattr(sys, "argv", ["bench", "--op", "load", "--gguf", str(tmp_path)])
    assert parse_arguments().gguf == [tmp_path]


def test_the_times_and_the_memory_of_prompts(tiny, monkeypatch):
    changed = {"SHAPES": [TINY], "LENGTHS": [9], "in_a_new_process": in_this_process}
    for name, value in changed.items():
        monkeypatch.setattr(prompts, name, value)
    (result,) = prompts.results(tiny("tiny .* T=16", peers=["layers"]))
    assert {name: len(x) for name, x in result.seconds.items()} == {OURS: 2, "layers": 2}

    status = {"VmRSS": [10e6], "VmHWM": [25e6], "RssFile": [1e6, 4e6]}
    monkeypatch.setattr(prompts, "status_bytes", lambda key: status[key].pop(0))
    states = 3 * (2 * files.GDN_DIM**2 * 4 + 4 * files.GDN_DIM * files.CONV_WIDTH * 2)
    cache = states + 9 * 2 * TINY.kv_heads * TINY.head_dim * files.KV_BYTES
    assert [size for _, size in prompts.figures(tiny())] == [pytest.approx(12 - cache / 1e6)]


def test_the_figures_of_a_step(tiny, monkeypatch):
    changed = {"CASE": Case(0, 3), "DECODES": [Case(5, 3, 2)], "NARROW": TINY, "LAYERS": [4]}
    for name, value in changed.items():
        monkeypatch.setattr(step, name, value)
    python, total, *ops, real, busy = step.figures(tiny("python 4", "moe Q8_0"))
    assert real[0].startswith("python moe") and real[1] > 0
    assert python[0].startswith("python 4 layers") and busy[0].startswith("busy core moe")
    assert total[1] == pytest.approx(sum(us for _, us in ops)) and min(python[1], busy[1]) > 0
    assert any("4 x moe" in label for label, _ in ops)


@pytest.mark.parametrize("format", ["q4_k", "bf16"])
def test_gemvs_in_a_program_pass_their_checks(tiny, monkeypatch, format):
    monkeypatch.setattr(driver, "COLD_BYTES", 5 << 20)
    (result,) = program.results(tiny(format, peers=["separate"]))
    assert result.errors[OURS] == result.errors["separate"]


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("op", "case", "peer"),
    [
        ("attention_gpu", "prefill 32/4/128 T=512", "cudnn"),
        ("gdn_gpu", "prefill 2/8 T=64", None),
        ("glu_gpu", "glu bf16 4096x14336 T=64", "cublas"),
        ("moe", "256/8/512 bf16 T=2", "grouped_mm"),
        ("softmax", "float32 1 x 248320", "torch"),
    ],
)
def test_the_gpu_benchmarks_pass_their_checks(op, case, peer):
    gpu_context()
    built("bench/libunfused.so")
    chosen = settings(f"^{case}$", peers=[peer] if peer else [])
    (result,) = OPS[op].results(dataclasses.replace(chosen, devices=["cuda"]))
    assert result.seconds.keys() >= {OURS, *chosen.peers}


@pytest.mark.toolchain
def test_json_table_and_chart(tmp_path):
    built("bench/libceilings.so")
    bench, record = (sys.executable, "-m", "bench"), tmp_path / "record.json"
    table = run(*bench, "--only", "2/4 T=64", "--threads", 1, "--rounds", 2, "--json", record)
    (result,) = json.loads(record.read_text())["results"]
    assert "| 2/4 T=64 " in table and run(*bench, "--load", record) == table
    assert all(len(seconds) == 2 for seconds in result["seconds"].values())

    if not all(map(find_spec, ["onnxruntime", "transformers", "matplotlib"])):
        pytest.skip("the peers and the chart need `make peers`")
    assert set(result["seconds"]) == {OURS, "onnxruntime", "transformers"}
    run(*bench, "--load", record, "--chart", tmp_path / "chart.svg")
    assert "times as fast as onnxruntime" in (tmp_path / "chart.svg").read_text()
