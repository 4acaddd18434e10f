"""qk_rope against its float64 definition, and its cache write against kv_append."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo

import tilewright as tw
from reference.mirror import Mirror
from reference.ops import wide
from reference.rope import rope
from tests.attention.support import FLOATS, FORMATS, LAYOUTS, STORED, append, make_cache, poison
from tests.support import guarded, same_bits, scattered, untouched_around, zeros

NAMES = {"k": "k_cache", "v": "v_cache"}


def qk_rope(context, q, k, positions, inv_freq, out=None, **options):
    """tw.qk_rope on NumPy arrays, wherever the context is. It fetches even what was refused."""
    out, mirror = out or (poison(q.shape, q.dtype), poison(k.shape, k.dtype)), Mirror(context)
    placed = {name: mirror(value) for name, value in options.items()}
    tw.qk_rope(*mirror((q, k, positions, inv_freq)), out=mirror(out), context=context, **placed)
    for array in (*out, *(options.get(NAMES.get(name, name)) for name in STORED)):
        if array is not None:
            mirror.fetch(array)
    context.check_batches()
    return out


def assert_rounded_once(out, right):
    """The float32 arithmetic may be off by a few roundings of the head's largest column."""
    slack = 8e-7 * np.abs(right).max(-1, keepdims=True) + 3e-8 * (out.dtype == np.float16)
    assert (
        np.abs(wide(out) - right) <= slack + np.abs(right) * float(finfo(out.dtype).eps) / 2
    ).all()


def draw_options(rng, pairs):
    options = {
        "interleaved": bool(rng.integers(2)),
        "attention_factor": float(rng.choice([1, 1.375])),
        "eps": float(rng.choice([1e-6, 0.25])),
        "weight_offset": float(rng.integers(2)),
    }
    if count := rng.choice([0, 0, 1, 3, 4]):
        options["sections"] = rng.multinomial(pairs, [1 / count] * count).tolist()
        options["interleaved_sections"] = bool(rng.integers(2))
    return options


def test_random_calls(backend):
    for seed in range(60):
        rng = np.random.default_rng(seed)

        def floats(*shape, rng=rng):
            dtype = list(FLOATS.values())[rng.integers(3)]
            return scattered(rng.standard_normal(shape).astype(dtype), rng)

        tokens, dim = rng.integers(1, 9), rng.choice([rng.integers(1, 100), 64, 128, 256, 512])
        pairs = int(rng.choice([rng.integers(dim // 2 + 1), dim // 2, dim // 8]))
        given = [floats(tokens, rng.integers(1, 19), dim) for _ in "qk"]
        weights = [floats(dim) if rng.integers(3) else None for _ in "qk"]
        options, inv_freq = draw_options(rng, pairs), floats(pairs)
        rows = [len(options["sections"])] if "sections" in options and seed % 5 else []
        positions = rng.integers(-100, 1 << 22, (*rows, tokens), [np.int32, np.int64][seed % 2])
        positions = scattered(positions, rng)
        right = [
            rope(x, positions, inv_freq, w, **options) for x, w in zip(given, weights, strict=True)
        ]
        out = tuple(x if rng.integers(2) else floats(*x.shape) for x in given)
        options |= {"q_weight": weights[0], "k_weight": weights[1]}
        qk_rope(backend, *given, positions, inv_freq, out, **options)
        for ours, exact in zip(out, right, strict=True):
            assert_rounded_once(ours, exact)
            assert untouched_around(ours)


def test_angles_stay_accurate_at_large_positions(backend):
    positions = np.concatenate([np.arange(300) + first for first in (-150, 10**6, 2**28 - 300)])
    inv_freq, _ = tw.rope_frequencies(128, 1e4)
    x = np.tile(np.repeat(np.float32([1, 0]), 64), (len(positions), 1, 1))
    out, _ = qk_rope(backend, x, x, positions, inv_freq)
    angles = positions[:, None] * wide(inv_freq)
    assert np.abs(out[:, 0] - np.hstack([np.cos(angles), np.sin(angles)])).max() <= 2e-7


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_nan_spoils_only_its_pair(backend, interleaved):
    for column in range(22):
        x = np.ones((1, 2, 22), np.float32)
        x[0, 0, column] = np.nan
        arguments = np.array([3]), np.full(7, 0.5, np.float32)
        out, _ = qk_rope(backend, x, x, *arguments, interleaved=interleaved)
        assert (np.isnan(out) == np.isnan(rope(x, *arguments, interleaved=interleaved))).all()


@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_outside_the_arrays_is_touched(context, side):
    shapes = (3, 5, 38), (3, 1, 38), 19, 38
    q, k, inv_freq, weight = (guarded(np.ones(shape, bfloat16), side) for shape in shapes)
    positions = guarded(np.arange(3, dtype=np.int32), side)
    right = rope(q, positions, inv_freq, weight)
    tw.qk_rope(q, k, positions, inv_freq, q_weight=weight, out=(q, k), context=context)
    assert_rounded_once(q, right)


def layer(format, layout, tokens=(3, 0, 1, 37)):
    """A packed projection with two spare rows, qk_rope's arguments on it, and the cache's."""
    rng = np.random.default_rng(1)
    qkv = rng.standard_normal((sum(tokens) + 2, 9, 64)).astype(bfloat16)
    cache = make_cache([20, 5, 0, 37], 2, 64, format, layout).args
    cache["cu_seqlens"] = np.cumsum([0, *tokens])
    arguments = (
        qkv[:, :5],
        qkv[:, 5:7],
        rng.integers(999, size=len(qkv)),
        rng.random(24, np.float32),
    )
    return qkv, arguments, cache


def in_place_with(context, qkv, arguments, cache):
    renamed = {NAMES.get(name, name): value for name, value in cache.items()}
    qk_rope(context, *arguments, arguments[:2], v=qkv[:, 7:], **renamed)


@pytest.mark.parametrize("format", FORMATS)
def test_the_cache_gets_the_bits_of_kv_append(backend, format):
    for layout in LAYOUTS:
        qkv, arguments, cache = layer(format, layout)
        separate = {name: value.copy() for name, value in cache.items()}
        q, k = qk_rope(backend, *arguments)
        append(backend, k, qkv[:, 7:], **separate)
        assert not same_bits(cache["k"], separate["k"])
        in_place_with(backend, qkv, arguments, cache)
        assert same_bits(arguments[0], q) and same_bits(arguments[1], k)
        assert all(same_bits(cache[name], separate[name]) for name in cache)


SPOILT = {
    "lengths": ("bf16", "lengths", 3, 36),
    "cu_seqlens": ("bf16", "cu_seqlens", 4, 99),
    "page_table": ("fp8", "page_table", (3, 2), 99),
    "a page written twice": ("fp16", "page_table", 3, 0),
    "a scale of zero": ("fp8", "v_scale", 1, 0),
    "keys that saturate": ("fp8", "k_scale", 1, 1e-6),
    "keys that underflow": ("nvfp4", "k_scale", 0, 1e6),
    "values that saturate": ("nvfp4", "v_scale", 0, 1e-7),
    "a d that overflows": ("q8_0", "k_scale", 1, 1e-8),
}


@pytest.mark.parametrize(("format", "name", "index", "value"), SPOILT.values(), ids=SPOILT)
def test_a_refused_append_writes_nothing_in_place(backend, format, name, index, value):
    qkv, arguments, cache = layer(format, "paged")
    cache[name][index] = value
    before = [array.copy() for array in (qkv, *cache.values())]
    with pytest.raises(ValueError, match=name) as separate:
        append(backend, qk_rope(backend, *arguments)[1], qkv[:, 7:], **cache)
    with pytest.raises(ValueError, match=name) as fused:
        in_place_with(backend, qkv, arguments, cache)
    assert str(fused.value) == str(separate.value)
    assert all(map(same_bits, before, (qkv, *cache.values())))


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_threads_give_the_same_bits(format):
    results = []
    for threads in 1, 3:
        qkv = np.random.default_rng(0).standard_normal((300, 9, 64)).astype(bfloat16)
        cache = make_cache([300], 2, 64, format, "paged").args
        arguments = qkv[:, :5], qkv[:, 5:7], np.arange(300), tw.rope_frequencies(64, 1e4)[0]
        right = rope(arguments[0], *arguments[2:])
        in_place_with(tw.Context(threads=threads), qkv, arguments, cache)
        assert_rounded_once(arguments[0], right)
        results.append((qkv, cache["k"], cache["v"]))
    assert all(map(same_bits, *results))


@pytest.mark.parametrize("format", ["bf16", "nvfp4", "q8_0"])
def test_a_program_reads_positions_and_lengths_at_each_replay(backend, format):
    qkv, arguments, cache = layer(format, "paged")
    mirror, out = Mirror(backend), tuple(poison(x.shape, x.dtype) for x in arguments[:2])
    placed = {NAMES.get(name, name): mirror(value) for name, value in cache.items()}
    placed |= {"v": mirror(qkv[:, 7:]), "out": mirror(out), "context": backend}
    program = tw.Program([tw.qk_rope.bind(*mirror(arguments), **placed)])
    for _ in range(3):
        mirror(arguments[2])[:] += 1
        placed["lengths"][0] += 1
        mirror.fetch(arguments[2])
        mirror.fetch(cache["lengths"])
        separate = {name: value.copy() for name, value in cache.items()}
        q, k = qk_rope(backend, *arguments)
        append(backend, k, qkv[:, 7:], **separate)
        program()
        for array in (*out, *cache.values()):
            mirror.fetch(array)
        assert all(map(same_bits, (q, k, *separate.values()), (*out, *cache.values())))


Q, K, CACHE = zeros(3, 4, 8), zeros(3, 2, 8), zeros(2, 1, 3, 2, 8)
CACHED = {"v": K, "k_cache": CACHE[0], "v_cache": CACHE[1]}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": zeros(3, 2, 4)}, "k: expected shape"),
        ({"q": zeros(3, 1, 514), "k": zeros(3, 1, 514)}, "q: .*512"),
        ({"inv_freq": zeros(5)}, "inv_freq: expected at most D / 2 = 4"),
        ({"positions": [0, 1]}, "positions: expected shape"),
        ({"positions": zeros(3)}, "positions: expected dtype"),
        ({"positions": [[0, 1, 2]] * 3}, "sections: is needed"),
        ({"positions": [[0, 1, 2]] * 3, "sections": [2, 2]}, "positions: expected shape"),
        ({"interleaved_sections": True}, "sections: is needed"),
        ({"sections": [2, 1]}, "sections: expected a sum of R / 2 = 4"),
        ({"sections": [5, -1]}, "sections: .* not negative"),
        ({"sections": [1, 1, 1, 1, 0]}, "sections: expected at most 4"),
        ({"q_weight": zeros(4)}, "q_weight: expected shape"),
        ({"eps": -1}, "eps: "),
        ({"attention_factor": 0}, "attention_factor: "),
        ({"out": (Q, Q[:, :2])}, "q_out: is written, but its memory overlaps k_out"),
        ({"v": K}, "v: needs k_cache"),
        ({"lengths": [3]}, "lengths: needs k_cache"),
        (CACHED | {"v": None}, "v: expected dtype"),
        (CACHED | {"v_cache": None}, "v_cache: expected dtype"),
        (CACHED | {"k_cache": zeros(1, 3, 1, 8)}, "k_cache: expected Hkv = 2"),
        (CACHED | {"out": (Q, K)}, "k_out: is written, but its memory overlaps v"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        tw.qk_rope(**{"q": Q, "k": K, "positions": [0, 1, 2], "inv_freq": zeros(4)} | changes)


def test_no_tokens():
    q, k = tw.qk_rope(Q[:0], K[:0], [], zeros(4), **CACHED | {"v": K[:0]})
    assert (q.shape, k.shape) == ((0, 4, 8), (0, 2, 8))
