"""sample against a float64 reference that sorts, and that against transformers."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import tilewright as tw
from reference.mirror import Mirror
from reference.sample import philox, probabilities, uniform
from tests.support import guarded, on, scattered, untouched_around, zeros

DTYPES = np.float32, np.float16, bfloat16
INF = np.inf
COUNTER_NEAR_ONE = 7113731


def sample(context, logits, **options):
    return on(context, tw.sample, logits, out=np.full(len(logits), -7), **{"seed": 0} | options)


def repeated(row, count):
    return np.broadcast_to(row, (count, len(row)))


def assert_draws_follow(tokens, right, seed=0, counters=None):
    """Each token is kept, and its interval of the running sum holds the row's random number."""
    counters = [0] * len(tokens) if counters is None else counters.tolist()
    numbers = np.array([uniform(seed, *pair) for pair in enumerate(counters)])
    ends = np.cumsum(right)[tokens]
    assert (tokens >= 0).all() and (right[tokens] > 0).all()
    assert (numbers > ends - right[tokens] - 1e-6).all() and (numbers < ends + 1e-6).all()


def top_p_near(row, options, rng):
    """A top_p midway between two running sums, so that rounding cannot change the kept set."""
    left = probabilities(row, options["temperature"], options.get("top_k", 0))
    weights, counts = np.unique(-left, return_counts=True)
    masses = -weights * counts
    last = np.searchsorted(np.cumsum(masses), rng.choice([rng.random(), 0.9, 0.95]))
    last = min(last, np.flatnonzero(masses > 2e-6)[-1])
    return float(masses[:last].sum() + masses[last] / 2)


def draw_case(seed):
    """Flat, peaked, sorted, tied or masked logits, and some of the filters."""
    rng = np.random.default_rng(seed)
    size = int(rng.choice([rng.integers(1, 600), rng.integers(600, 40000), 151936, 262147]))
    row = rng.standard_normal(size) * rng.choice([0.02, 1, 3]) + rng.choice([0, -50, 7])
    match seed % 6:
        case 1:
            row[rng.integers(min(size, 300), size=20)] += 12
        case 2:
            row.sort()
        case 3:
            row = row.round()
        case 4:
            row[1:][rng.random(size - 1) < rng.choice([0.5, 0.999])] = rng.choice([-INF, -6e4])
    row, options = row.astype(DTYPES[rng.integers(3)]), {"temperature": rng.choice([0.5, 1, 1.75])}
    if rng.integers(2):
        options["top_k"] = int(2 ** rng.uniform(0, np.log2(size) + 0.5))
    if rng.integers(3):
        options["top_p"] = top_p_near(row, options, rng)
    if not rng.integers(3):
        options["min_p"] = float(np.float32(rng.random() ** 4))
    return row, options, probabilities(row, **options)


@pytest.fixture(scope="module")
def cases():
    return [draw_case(seed) for seed in range(90)]


def test_random_rows(backend, cases):
    for seed, (row, options, right) in enumerate(cases):
        counters = np.random.default_rng(seed).integers(-(2**63), 2**63, 24)
        options = options | {"seed": seed << 56 | 5, "counters": counters}
        assert_draws_follow(
            sample(backend, repeated(row, 24), **options), right, options["seed"], counters
        )


def last_token(context, row, **options):
    """Draws with a random number within 1e-7 of 1, which gives the last kept token."""
    assert uniform(0, 0, COUNTER_NEAR_ONE) > 1 - 1e-7
    return sample(context, row[None], counters=np.array([COUNTER_NEAR_ONE]), **options)[0]


@pytest.mark.parametrize("layout", ["random", "large ones sampled", "small ones sampled"])
def test_the_threshold_of_a_long_row_is_exact(backend, layout):
    """The row ends with the least logit that is kept, and then the largest that is not. In two of
    the layouts, a strided sample of the row misleads."""
    rng, size = np.random.default_rng(0), 70000
    ranked = np.linspace(1, -1, size, dtype=np.float32)
    places = rng.permutation(size)
    if layout != "random":
        places = places[np.argsort((places % 17 == 0) == ("small" in layout), kind="stable")]
    sums = np.cumsum(np.exp(ranked, dtype=float))
    for kept in 1, 2, 50, 274, 275, 1024, 1025, 9000, 50000, size - 1:
        row = np.empty(size, np.float32)
        row[places] = ranked
        for rank, place in (kept - 1, size - 2), (kept, size - 1):
            swapped = [np.flatnonzero(row == ranked[rank])[0], place]
            row[swapped] = row[swapped[::-1]]
        mass = sums[kept - 1] - np.exp(ranked[kept - 1]) / 2
        for options in (
            {"top_k": kept},
            {"top_p": mass / sums[-1]},
            {"top_k": (kept + size) // 2, "top_p": mass / sums[(kept + size) // 2 - 1]},
            {"min_p": np.exp(ranked[kept - 1 : kept + 1].mean(dtype=float) - 1)},
        ):
            assert last_token(backend, row, **options) == size - 2, options


@pytest.mark.parametrize(
    ("row", "options", "kept"),
    [
        ([1, 3, 2, 2, 0], {"top_k": 2}, {1, 2, 3}),
        ([1, 3, 2, 2, 0], {"top_k": 3}, {1, 2, 3}),
        ([1, 3, 2, 2, 0], {"top_p": 0.6}, {1, 2, 3}),
        ([1, 3, 2, 2, 0], {"top_p": 0.5}, {1}),
        ([1, 3, 2, 2, 0], {"top_k": 3, "top_p": 0.55}, {1}),  # Top-p sees only what top-k left,
        ([1, 3, 2, 2, 0], {"top_p": 0.55, "min_p": 0.3}, {1, 2, 3}),  # and comes before min-p.
        ([1, 3, 2, 2, 0], {"top_p": 0.5, "temperature": 2}, {1, 2, 3}),
        ([3, 1, 3], {"top_p": 0}, {0, 2}),
        ([3, 1, 3], {"min_p": 1}, {0, 2}),
        ([0.0, -1, -0.0], {"top_k": 1}, {0, 2}),
        ([-INF, 0, -INF, 1, -INF], {}, {1, 3}),
        ([-INF, 0, -INF, 1, -INF], {"top_k": 4, "temperature": 1e30}, {1, 3}),
        ([-3e38, 3e38, 3e38], {"top_p": 0.9}, {1, 2}),
        ([-3.4e38, -INF, -3.4e38], {"top_k": 2}, {0, 2}),
        ([1, 1.000001, 1], {"temperature": 1e-30}, {1}),
        ([5], {"top_k": 9, "top_p": 0.1}, {0}),
    ],
)
def test_the_kept_set(backend, row, options, kept):
    row = np.float32(row)
    assert set(np.flatnonzero(probabilities(row, **options))) == kept
    assert set(sample(backend, repeated(row, 200), **options)) == kept


@pytest.mark.parametrize("vary", ["row", "counter", "seed"])
def test_chi_square(vary):
    row = np.random.default_rng(0).standard_normal(1000).astype(bfloat16)
    options, count = {"temperature": 0.8, "top_k": 60, "top_p": 0.9}, 8000
    if vary == "row":
        tokens = tw.sample(repeated(row, count), seed=0, **options)
    else:
        changes = [{"seed": i} if vary == "seed" else {"counters": [i]} for i in range(count)]
        tokens = np.concatenate([tw.sample(row[None], **options, **change) for change in changes])
    expected, seen = count * probabilities(row, **options), np.bincount(tokens, minlength=len(row))
    kept = expected > 0
    statistic, freedom = ((seen - expected)[kept] ** 2 / expected[kept]).sum(), kept.sum() - 1
    assert not seen[~kept].any() and abs(statistic - freedom) < 3.5 * np.sqrt(2 * freedom)


@pytest.mark.parametrize("dtype", DTYPES)
def test_greedy_takes_the_first_of_the_largest(backend, dtype):
    rng = np.random.default_rng(0)
    for size in 1, 17, 256, 1025, 40000:
        logits = (rng.standard_normal((5, size)).round() - 9).astype(dtype)
        logits[0, -1], logits[1, :-1] = 0, -INF
        assert (sample(backend, logits, temperature=0, top_k=3) == logits.argmax(1)).all()


def test_layouts_give_the_same_tokens(backend):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        logits = rng.standard_normal((7, 700)).astype(DTYPES[seed % 3])
        counters, options = rng.integers(-9, 9, 7), {"top_k": 300, "top_p": 0.9}
        right = sample(backend, logits.astype(np.float32), counters=counters, **options)
        out, counters = (scattered(counters.astype(f"i{4 << seed % 2}"), rng) for _ in range(2))
        on(backend, tw.sample, scattered(logits, rng), counters=counters, out=out, **options)
        assert (out == right).all() and untouched_around(out)


@pytest.mark.parametrize("side", ["start", "end"])
def test_nothing_outside_the_row_is_read(context, side):
    for size in 255, 256, 20481:
        row = np.random.default_rng(size).standard_normal(size).astype(bfloat16)
        tokens = tw.sample(guarded(row[None], side), top_k=200, seed=0, context=context)
        assert_draws_follow(tokens, probabilities(row, top_k=200))


def test_threads_give_the_same_tokens():
    logits = np.random.default_rng(0).standard_normal((9, 70001), np.float32)
    for options in {"seed": 0}, {"seed": 0, "top_k": 5000}, {"seed": 0, "top_p": 0.9}:
        one, three = (tw.sample(logits, **options, context=tw.Context(threads=n)) for n in (1, 3))
        assert (one == three).all()


def test_a_program_reads_the_counters_at_each_replay(backend):
    row, mirror = np.random.default_rng(0).standard_normal(70000, np.float32), Mirror(backend)
    tokens, counters = np.zeros(3, int), mirror(np.zeros(3, int))
    options = {"top_k": 900, "seed": -2, "counters": counters, "context": backend}
    program = tw.Program([tw.sample.bind(mirror(repeated(row, 3)), out=mirror(tokens), **options)])
    for counters[:] in range(5):
        program()
        mirror.fetch(tokens)
        assert_draws_follow(tokens, probabilities(row, top_k=900), -2, counters)


@pytest.mark.parametrize("options", [{"temperature": 0}, {}, {"top_k": 2, "top_p": 0.5}])
def test_rows_without_an_answer_are_refused(backend, options):
    for dtype, column, value in zip(
        DTYPES * 2, [0, 255, 256, 39999, 33000, 7], [np.nan, -np.nan, INF] * 2, strict=True
    ):
        logits, out = zeros(3, 40000, dtype=dtype), np.full(3, 7)
        logits[1:, column] = value
        with pytest.raises(ValueError, match=rf"^logits: .* NaN or \+inf at \[1, {column}\]"):
            on(backend, tw.sample, logits, out=out, seed=0, **options)
        logits[1] = -INF
        with pytest.raises(ValueError, match=r"^logits: row 1 is all -inf"):
            on(backend, tw.sample, logits, out=out, seed=0, **options)
        assert (out == 7).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"logits": zeros(4)},
        {"logits": zeros(2, 0)},
        {"logits": np.broadcast_to(zeros(1), (2, 2**24 + 1))},
        {"out": zeros(2)},
        {"counters": [1]},
        {"temperature": -1},
        {"temperature": np.nan},
        {"top_k": -1},
        {"top_p": 1.5},
        {"top_p": -0.1},
        {"min_p": 2},
        {"seed": 2**64},
    ],
)
def test_refusals(changes):
    with pytest.raises(ValueError, match=f"^{next(iter(changes))}: "):
        tw.sample(**{"logits": zeros(2, 4), "seed": 0} | changes)


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p"])
def test_none_is_not_taken_for_zero(name):
    with pytest.raises(TypeError, match=f"^{name}: .* got NoneType"):
        tw.sample(zeros(2, 4), **{name: None})


def test_a_draw_that_would_repeat_unasked_is_refused():
    for draw in tw.sample, tw.sample.bind:
        with pytest.raises(ValueError, match=r"^counters: expected the positions, or else a seed"):
            draw(zeros(2, 4))
    assert tw.sample(zeros(2, 4), temperature=0).tolist() == [0, 0]


def test_no_rows():
    assert tw.sample(zeros(0, 4), seed=0).shape == (0,)


def test_the_reference_generator_gives_the_published_answers():
    assert philox([0] * 4, [0] * 2) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert philox([2**32 - 1] * 4, [2**32 - 1] * 2) == [
        0x408F276D,
        0x41C83B0E,
        0xA20BC7C6,
        0x6D5451FD,
    ]


def test_the_reference_filters_as_transformers_does():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    rng = np.random.default_rng(0)
    for _ in range(50):
        row = rng.standard_normal(300) * 2
        options = rng.uniform(0.3, 2), int(rng.integers(1, 400)), rng.random(), rng.random() ** 4
        scores = torch.tensor(row[None])
        for name, value in zip(["Temperature", "TopK", "TopP", "MinP"], options, strict=True):
            scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
        np.testing.assert_allclose(probabilities(row, *options), scores.softmax(1)[0], rtol=1e-12)
