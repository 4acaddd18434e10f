"""The reader of GGUF headers, against the gguf package's and on damaged files."""

import struct
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tests.hf.gguf_support import described, gguf, lettered, vocabulary, whole_gguf, write_file
from tests.hf.support import hf, write_gguf
from tilewright.hf._gguf._file import read
from tilewright.hf._gguf._header import Strings


@pytest.fixture(scope="module")
def model():
    return lettered("qwen3_5_moe_text")


def test_the_header_is_parsed_as_the_gguf_package_does(tmp_path, model):
    def describe(writer):
        for kind in ("uint8", "int8", "uint16", "int16", "int32", "uint64", "int64", "float64"):
            getattr(writer, f"add_{kind}")(kind, -100 if kind[0] != "u" else 200)
        writer.add_array("words", ["", "größer", "a"])
        writer.add_custom_alignment(256)

    path = write_gguf(model, tmp_path / "m.gguf", lambda name: "Q8_0", describe)
    ours, theirs = read(path), gguf.GGUFReader(path)
    keys = {k: [*v] if isinstance(v, Strings) else v for k, v in ours.metadata.items()}
    assert keys == {k: v.contents() for k, v in theirs.fields.items() if "GGUF." not in k}
    assert ours.metadata["words"][-2] == "größer" and ours.metadata["words"][::2] == ["", "a"]
    assert [(t.name, t.type, t.shape, t.data.tobytes()) for t in ours.tensors.values()] == [
        (t.name, t.tensor_type, tuple(t.shape[::-1]), t.data.tobytes()) for t in theirs.tensors
    ]


def start(tensors=0, keys=1):
    return struct.pack("<4sIQQQ1s", b"GGUF", 3, tensors, keys, 1, b"k")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (start(tensors=2**40), "claims 1099511627776 tensors"),
        (start(keys=2**63), r"claims \d+ keys"),
        (start()[:-9] + struct.pack("<Q", 2**27), "claims 134217728 bytes in a name"),
        (start() + struct.pack("<IIQ", 9, 0, 2**28), "with k it claims more than 8388608 values"),
        (start() + struct.pack("<IQ", 8, 2**29), "its header is longer than 268435456 bytes"),
        (start() + struct.pack("<IQ", 8, 2**64 - 1), "it ends within its header"),
        (start() + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 5000, "too many lists within"),
        (start(1, 0) + struct.pack("<I", 2**26), "claims 67108864 axes for k"),
        (start(1, 0) + struct.pack("<IQIQ", 1, 8, 0, 2), "k starts at byte 66, which is not align"),
    ],
    ids=range(9),
)
def test_counts_that_a_large_file_would_have_room_for(tmp_path, data, message):
    with open(tmp_path / "m", "wb") as file:
        file.write(data)
        file.truncate(1 << 30)  # The rest is a hole.
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"^gguf: .*{message}"):
            read(tmp_path / "m")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_tensors_that_overlap(tmp_path):
    tensors = {name: np.ones((2, 8), np.float32) for name in ("a.weight", "b.weight")}
    data = (path := write_file(tmp_path / "m.gguf", "llama", {}, tensors)).read_bytes()
    at = data.index(b"b.weight") + 8 + 4 + 16 + 4  # Its offset follows its rank, sizes and type.
    path.write_bytes(data[:at] + bytes(8) + data[at + 8 :])
    with pytest.raises(ValueError, match=r"is damaged: a.weight overlaps b.weight"):
        read(path)


def is_refused(path, load):
    """Any other error than a message about the file fails the test."""
    try:
        load(path)
    except (ValueError, tw.UnsupportedError) as cause:
        if not str(cause).startswith(("gguf: ", "prompt: ")):
            raise
        return True
    return False


def load_all(path):
    hf.load_tokenizer(path)("cabd")
    hf.load(path)


def damaged(random, data, end):
    """Changes a byte, writes an extreme number, or cuts or repeats a stretch of the header."""
    at, length = random.integers(end), random.integers(1, 40)
    extreme = struct.pack("<Q", 2 ** int(random.integers(64)) - int(random.integers(2)))
    return [
        data[:at] + random.bytes(1) + data[at + 1 :],
        data[:at] + extreme + data[at + 8 :],
        data[:at] + data[at + length :],
        data[: at + length] + data[at:],
        data[:at],
    ][random.choice(5, p=[0.6, 0.25, 0.05, 0.05, 0.05])]


@pytest.mark.parametrize(("load", "rounds"), [(read, 1000), (load_all, 100)], ids=["read", "load"])
def test_random_damage_is_followed_or_named(tmp_path, model, load, rounds):
    path, random = whole_gguf(model, tmp_path / "m"), np.random.default_rng(0)
    data, end, refusals = path.read_bytes(), gguf.GGUFReader(path).data_offset, 0
    for _ in range(rounds):
        path.unlink()  # The last file may still be mapped.
        path.write_bytes(damaged(random, data, end))
        refusals += is_refused(path, load)
    assert rounds / 2 < refusals < rounds


ODD_VALUES = [
    0,
    1,
    -1,
    7,
    2**31,
    0.5,
    -2.5,
    1e38,
    float("nan"),
    True,
    "",
    "x",
    [1, 2],
    ["a"],
    [0.5],
]
OTHER_KEYS = """general.type tokenizer.chat_template split.count .nextn_predict_layers
    .rope.scaling.type .rope.scaling.factor .rope.scaling.original_context_length
    .rope.scaling.yarn_beta_fast .attention.sliding_window .ssm.v_head_reordered
    tokenizer.ggml.bos_token_id tokenizer.ggml.padding_token_id tokenizer.ggml.eos_token_ids
    tokenizer.ggml.add_bos_token tokenizer.ggml.scores"""


def test_keys_of_any_type_and_value_are_followed_or_named(tmp_path, model, rounds=150):
    random, refusals = np.random.default_rng(0), 0
    tensors = {t.name: t.data for t in gguf.GGUFReader(write_gguf(model, tmp_path / "t")).tensors}
    keys = described(model.config) | vocabulary()
    yarn = {".rope.scaling.type": "yarn", ".rope.scaling.factor": 2.0}
    for number in range(rounds):
        key = random.choice([*keys, *OTHER_KEYS.split()])
        changes = (yarn if number % 2 else {}) | {key: ODD_VALUES[random.integers(len(ODD_VALUES))]}
        (tmp_path / "m").unlink(missing_ok=True)
        path = write_file(tmp_path / "m", "qwen35moe", keys | changes, tensors)
        refusals += is_refused(path, load_all)
    assert rounds / 2 < refusals < rounds
