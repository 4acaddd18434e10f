"""What tw.kv_append refuses by the values: numbers out of range, and rows written twice."""

import re

import numpy as np
import pytest

import reference
from tests.attention import test_kv_cache
from tests.attention.support import STORED, append, attend

place = test_kv_cache.place
# The error of Gaussian numbers within the range.
ROUNDING = {"fp8": 0.0265, "nvfp4": 0.095, "q8_0": 0.0053}
quantised = pytest.mark.parametrize("format", ["fp8", "nvfp4"])
every_format = pytest.mark.parametrize("format", ROUNDING)


def empty_cache(format, *shape):
    *rows, dim = shape
    columns = {"fp8": [dim], "nvfp4": [dim // 2, dim // 16], "q8_0": [dim // 32 * 34]}[format]
    return {
        name: np.zeros((*rows, n), np.uint8)
        for name, n in zip(STORED, np.repeat(columns, 2), strict=False)
    }


def stored_values(cache, scale=1):
    if cache["v"].shape[-1] % 34 == 0:
        return reference.from_q8_0(cache["v"]) * scale
    if "v_block_scales" not in cache:
        return reference.wide(cache["v"].view("float8_e4m3fn")) * scale
    return reference.from_nvfp4(cache["v"], cache["v_block_scales"].view("float8_e4m3fn")) * scale


def gaussian(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def refusal(context, k, v, cache, **batch):
    """The message, or None. A refused call must have written nothing."""
    before = {name: x.copy() for name, x in cache.items()}
    try:
        append(context, k, v, **cache, **batch)
    except ValueError as problem:
        assert all((cache[name] == x).all() for name, x in before.items())
        return str(problem)
    return None


def advice(message):
    return np.array(message.rpartition(" = ")[2], np.float32)


@pytest.mark.parametrize(
    ("format", "size"),
    [
        (format, size)
        for format in ROUNDING
        for size in (1e-30, 1e30, *((1e-4, 1e7) if format == "q8_0" else (1e-3, 1e4)))
    ],
)
@pytest.mark.parametrize("name", "kv")
def test_the_scale_that_a_refusal_names_makes_attention_right(place, format, size, name):
    new = dict(zip("qkv", gaussian(3, 64, 2, 64), strict=True))
    new[name] *= size
    new["q"] /= size if name == "k" else 1
    cache = empty_cache(format, 64, 2, 64)
    message = refusal(place, new["k"], new["v"], cache)
    cause = "underflow" if size < 1 else "saturate"
    assert re.match(f"{name}_scale: .* would {cause} .* with {name}_scale = ", message)
    cache[f"{name}_scale"] = advice(message)
    append(place, new["k"], new["v"], **cache)
    right, _ = reference.attention(**new)
    assert (
        reference.relative_error(attend(place, new["q"], **cache), right) < 1.6 * ROUNDING[format]
    )


@every_format
@pytest.mark.parametrize("tokens", [1, 50])
@pytest.mark.parametrize("scale", [None, -0.01])
def test_any_magnitude_is_close_or_refused(place, format, tokens, scale):
    scales = {f"{name}_scale": np.array(scale, np.float32) for name in "kv" if scale}
    least, most = (3e-4, 1e6) if format == "q8_0" else (0.03, 100)
    for seed, size in enumerate(np.geomspace(least / 300, most * 1000, 46)):
        new = gaussian(2, tokens, 1, 128, seed=seed) * np.float32(size * (scale or 1))
        cache = empty_cache(format, tokens, 1, 128)
        if refusal(place, *new, cache, **scales):
            assert not least < size < most
        else:
            error = reference.relative_error(stored_values(cache, scale or 1), new[1])
            assert error < 1.7 * ROUNDING[format]


@every_format
def test_a_small_token_or_a_mild_outlier_is_judged_with_the_others(place, format):
    """In a prompt and token by token. Zeros cost nothing, and a key mask may hide the NaNs."""
    new = gaussian(2, 1, 140, 2, 32) * {"fp8": 80, "nvfp4": 500, "q8_0": 1}[format]
    new[:, :, [0, 5, 130, 131]] *= 1e-6
    new[:, :, [1, 132]], new[:, :, [2, 133]], new[:, :, [3, 134]] = 0, np.nan, np.inf
    new[:, :, 136, :, 7] = {"fp8": 540, "nvfp4": 3600, "q8_0": 8.35e6}[format]
    new[:, :, 135] *= 1e-6
    whole, stepped = (empty_cache(format, 1, 140, 2, 32) for _ in range(2))
    append(place, *new, **whole)
    append(place, *new[:, :, :130], **stepped, lengths=[130])
    for key in range(130, 140):
        append(place, *new[:, :, key : key + 1], **stepped, lengths=[key + 1])
    assert all((whole[name] == stepped[name]).all() for name in whole)
    assert np.isnan(stored_values(whole)[0, [2, 3, 133, 134]]).all()


@quantised
def test_a_first_token_may_be_nearly_zero_in_some_heads(place, format):
    """As distilgpt2's values are. A head that stays so small is refused at the second token."""
    new, cache = gaussian(2, 1, 2, 4, 64) / 3, empty_cache(format, 1, 2, 4, 64)
    new[1, :, :, 2] *= 1e-2
    assert not refusal(place, *new[:, :, :1], cache, lengths=[1])
    assert "head 2, would underflow" in refusal(place, *new[:, :, 1:], cache, lengths=[2])


@quantised
def test_the_scale_for_a_small_first_token_leaves_room_for_the_others(place, format):
    new, cache = gaussian(2, 1, 40, 2, 64), empty_cache(format, 1, 40, 2, 64)
    new[1] *= 0.05
    new[1, :, 0] *= 0.02
    cache["v_scale"] = advice(refusal(place, *new[:, :, :1], cache, lengths=[1]))
    append(place, *new[:, :, :1], **cache, lengths=[1])
    append(place, *new[:, :, 1:], **cache)
    stored = stored_values(cache, cache["v_scale"])
    assert reference.relative_error(stored, new[1]) < 1.2 * ROUNDING[format]


@quantised
@pytest.mark.parametrize("cached", [3, 200])
def test_a_token_a_little_past_a_calibrated_scale_passes_early_and_late(place, format, cached):
    """One channel of a model's keys is often far larger than the others."""
    new, cache = gaussian(2, 1, cached + 1, 1, 64), empty_cache(format, 1, cached + 1, 1, 64)
    new[0, ..., 5] = 16
    cache["k_scale"] = np.array(16 / (448 if format == "fp8" else 6 * 448), np.float32)
    append(place, *new[:, :, :cached], **cache, lengths=[cached])
    new[0, 0, cached, 0, 5] = 100
    assert "would saturate" in refusal(place, *new[:, :, cached:], cache)
    new[0, 0, cached, 0, 5] = 20 if format == "fp8" else 28
    assert not refusal(place, *new[:, :, cached:], cache)


@quantised
def test_an_outlier_that_outweighs_the_others_is_refused(place, format):
    new, cache = gaussian(2, 1, 100, 2, 32), empty_cache(format, 1, 100, 2, 32)
    new[1, 0, 99, 1, 3] = 1e4
    append(place, *new[:, :, :99], **cache, lengths=[99])
    for first in 0, 99:
        message = refusal(place, *new[:, :, first:], cache)
        assert "values of sequence 0, head 1, would saturate" in message
    append(place, *new, **cache, v_scale=advice(message))


@quantised
def test_sequences_and_heads_are_judged_apart(place, format):
    """But a first token is judged by the others' magnitudes, and padding not at all."""
    new, cache = gaussian(2, 700, 3, 48), empty_cache(format, 4, 400, 3, 48)
    batch = {"cu_seqlens": [0, 300, 301, 310, 690], "lengths": [300, 1, 0, 380]}
    new[:, 300] *= 1e-4
    new[:, 301:310] = new[:, 690:] = 1e9
    assert not refusal(place, *new, cache, **batch)

    new[1, 310:690, 2] *= 1e-3
    message = refusal(place, *new, cache, **batch)
    assert "values of sequence 3, head 2, would underflow" in message
    assert not refusal(place, *new, cache, **batch, v_scale=advice(message))

    new[1, :301, 2] *= 1e-3
    new[1, :, 2] *= 1e-4
    message = refusal(place, *new, cache, **batch)
    assert "with v_scale[2] = " in message
    scales = np.array([1, 1, advice(message)], np.float32)
    assert not refusal(place, *new, cache, **batch, v_scale=scales)

    new[1, 310:690, 2] *= 1e-6
    assert "no scale holds both" in refusal(place, *new, cache, **batch, v_scale=scales)


def test_a_small_token_does_not_read_pages_that_are_gone(place):
    new, cache = gaussian(2, 1, 1, 32) * 1e-3, empty_cache("fp8", 2, 16, 1, 32)
    assert "underflow" in refusal(place, *new, cache, page_table=[[1 << 30, 1]], lengths=[17])


def append_ones(context, tokens, page, **batch):
    ones = np.ones((sum(tokens), 1, 8), np.float32)
    cache = {name: np.zeros((np.max(batch["page_table"]) + 1, page, 1, 8), "f") for name in "kv"}
    message = refusal(context, ones, ones, cache, cu_seqlens=np.cumsum([0, *tokens]), **batch)
    assert message or cache["v"].sum() == 8 * np.dot(tokens, np.sign(batch["lengths"]))
    return message


@pytest.mark.parametrize(
    ("tokens", "lengths", "table", "message"),
    [
        ([1, 1], [6, 6], [[0, 2], [1, 2]], "sequences 0 and 1 both append to row 1 of page 2"),
        ([7, 2], [7, 4], [[0, 2], [2, 9]], "sequences 0 and 1 both append to row 2 of page 2"),
        ([6], [6], [[3, 3]], "sequence 0 names page 3 twice"),
        ([1], [9], [[3, 1, 3]], "sequence 0 names page 3 twice"),
        ([2], [5], [[3, 3]], "sequence 0 names page 3 twice"),
        ([1, 1], [5, 5], [[0, 1], [0, 2]], None),  # A shared prefix,
        ([5, 1], [5, 5], [[0, 1], [0, 2]], None),  # also one that this call writes.
        ([2, 2], [2, 4], [[0], [0]], None),  # Other rows of one page.
        ([1, 1, 1, 0], [0, 1, 0, 1], [[0]] * 4, None),  # Padding, and no tokens.
        ([1], [9], [[0, 0, 1, 1]], None),  # Pages that are not written, or not used.
    ],
)
def test_rows_that_are_written_twice(place, tokens, lengths, table, message):
    found = append_ones(place, tokens, 4, lengths=lengths, page_table=table)
    assert found.startswith(f"page_table: {message}") if message else not found


@pytest.mark.parametrize("page", [1, 5, 16])
def test_one_collision_is_found_among_many_pages(place, page):
    rng, outcomes = np.random.default_rng(page), set()
    for _ in range(25):
        tokens = rng.choice([0, 1, 1, 3, 70], rng.choice([3, 120]))
        lengths = tokens + rng.integers(10, size=len(tokens))
        table = rng.permutation(len(tokens) * (80 // page)).reshape(len(tokens), -1)
        written = [(i, key) for i, n in enumerate(lengths) for key in range(n - tokens[i], n)]
        for (i, a), (j, b) in rng.choice(written, (rng.integers(2), 2)) if written else []:
            table[i, a // page] = table[j, b // page]
        rows = [(table[i, key // page], key % page) for i, key in written]
        collides = len(set(rows)) < len(rows) or any(
            key % page == 0 and table[i, key // page] in table[i, : key // page]
            for i, key in written
        )
        assert bool(append_ones(place, tokens, page, lengths=lengths, page_table=table)) == collides
        outcomes.add(collides)
    assert outcomes == {False, True}
