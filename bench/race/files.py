"""Writes GGUF files of real shapes with random weights, and counts what a token reads of them.

The blocks are drawn directly, in the types that llama-quantize would choose. The projections are
not fused, since that is the one layout that llama.cpp, ik_llama.cpp and hf.patch all load."""

import dataclasses
import functools
import math
import os
import tempfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from bench.harness import COLD_BYTES, progress
from reference.weights import GGUF_BLOCKS, K_MULTIPLE

MIXES = ["Q4_K_M", "Q8_0", "BF16"]
HEAD_DIM, ROTARY_DIM, KV_BYTES = 256, 64, 2
GDN_DIM, CONV_WIDTH = 128, 4
GROUP = 4  # Three GDN layers, then one of attention.
EPS, ROPE_BASE, ROPE_SECTIONS, POSITIONS = 1e-6, 1e7, [11, 11, 10], 262144
EMBEDDING = "token_embd.weight"
# The embedding outweighs what the layers add to it, so each token routes independently.
_EMBEDDING_RMS = 8
_CENTRED_Q4_K_RMS = 168  # Of s (q - 7.5), if the bits are random.
_POOL_WEIGHTS = 1 << 25
_REVISION = 2  # It is part of a file's name. Raise it when the contents change.


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    vocabulary: int
    hidden: int
    intermediate: int  # Of the MLP, or of each expert and the shared one.
    heads: int
    kv_heads: int
    gdn_key_heads: int
    gdn_value_heads: int
    experts: int = 0
    top_k: int = 0
    tied: bool = False

    @property
    def is_llama(self) -> bool:
        """Llama has no GDN layers. Any other shape is Qwen3.5's."""
        return not self.gdn_value_heads

    @property
    def head_dim(self) -> int:
        return self.hidden // self.heads if self.is_llama else HEAD_DIM

    def cut(self, layers: int) -> "Shape":
        """The vocabulary shrinks with the layers, so the head keeps its share of a token."""
        vocabulary = self.vocabulary * layers // self.layers
        name = f"{self.name}-L{layers}"
        return dataclasses.replace(self, name=name, layers=layers, vocabulary=vocabulary)


WHOLE = Shape("0.8B", 24, 248320, 1024, 3584, 8, 2, 16, 16, tied=True)
LARGE = [
    Shape("9B", 32, 248320, 4096, 12288, 16, 4, 16, 32),
    Shape("35B-A3B", 40, 248320, 2048, 512, 16, 2, 16, 32, experts=256, top_k=8),
    Shape("Llama-8B", 32, 128256, 4096, 14336, 32, 8, 0, 0),
]


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    format: str

    def bytes(self) -> int:
        if block := GGUF_BLOCKS.get(self.format):
            return math.prod(self.shape) // block.weights * block.size
        return math.prod(self.shape) * {"fp32": 4, "bf16": 2}[self.format]


def _layer(s: Shape, attends: bool) -> dict[str, tuple[int, ...]]:
    """The shapes of a layer's tensors."""
    hidden, inner = s.hidden, s.intermediate
    found: dict[str, tuple[int, ...]] = {"attn_norm": (hidden,)}
    found["ffn_norm" if s.is_llama else "post_attention_norm"] = (hidden,)
    if s.is_llama:
        found["attn_q"] = found["attn_output"] = hidden, hidden
        found["attn_k"] = found["attn_v"] = s.kv_heads * s.head_dim, hidden
    elif attends:
        found["attn_q"] = 2 * s.heads * HEAD_DIM, hidden  # Each head is followed by its gate.
        found["attn_k"] = found["attn_v"] = s.kv_heads * HEAD_DIM, hidden
        found["attn_q_norm"] = found["attn_k_norm"] = (HEAD_DIM,)
        found["attn_output"] = hidden, s.heads * HEAD_DIM
    else:
        values = s.gdn_value_heads * GDN_DIM
        channels = 2 * s.gdn_key_heads * GDN_DIM + values
        found |= {"attn_qkv": (channels, hidden), "attn_gate": (values, hidden)}
        found["ssm_alpha"] = found["ssm_beta"] = s.gdn_value_heads, hidden
        found["ssm_a"] = found["ssm_dt"] = (s.gdn_value_heads,)
        found |= {"ssm_conv1d": (channels, CONV_WIDTH), "ssm_norm": (GDN_DIM,)}
        found["ssm_out"] = hidden, values
    mlp = {"ffn_gate": (inner, hidden), "ffn_up": (inner, hidden), "ffn_down": (hidden, inner)}
    if not s.experts:
        return found | mlp
    found |= {"ffn_gate_inp": (s.experts, hidden), "ffn_gate_inp_shexp": (hidden,)}
    found |= {f"{name}_exps": (s.experts, *shape) for name, shape in mlp.items()}
    return found | {f"{name}_shexp": shape for name, shape in mlp.items()}


def tensors(shape: Shape, mix: str) -> Iterator[Tensor]:
    """Q4_K_M has Q6_K for the head, and for the value and down projections of half the layers:
    the first and last eighths, and every third in between."""
    usual, finer = ("q4_k", "q6_k") if mix == "Q4_K_M" else (mix.lower(), mix.lower())
    table = shape.vocabulary, shape.hidden
    yield Tensor(EMBEDDING, table, finer if shape.tied else usual)
    eighth = shape.layers // 8
    for layer in range(shape.layers):
        is_finer = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
        for name, sizes in _layer(shape, attends=layer % GROUP == GROUP - 1).items():
            if len(sizes) == 1 or name in ("ssm_conv1d", "ffn_gate_inp"):
                format = "fp32"
            elif is_finer and name.startswith(("attn_v", "attn_qkv", "ffn_down")):
                format = finer
            else:
                format = usual
            suffix = {"ssm_a": "", "ssm_dt": ".bias"}.get(name, ".weight")
            yield Tensor(f"blk.{layer}.{name}{suffix}", sizes, format)
    yield Tensor("output_norm.weight", (shape.hidden,), "fp32")
    if not shape.tied:
        yield Tensor("output.weight", table, finer)


def step_bytes(shape: Shape, mix: str, batch: int = 1, cached: int = 0) -> float:
    """What one decode step reads: the weights, each distinct expert once, and every sequence's
    GDN states and KV cache. Routing is uniform, so the number of distinct experts is its mean.
    The model holds the file's float32 tensors, such as the router, in bfloat16."""
    routed = 1 - (1 - shape.top_k / shape.experts) ** batch if shape.experts else 0
    weights = sum(
        tensor.bytes()
        / (2 if tensor.format == "fp32" else 1)
        * (routed if "_exps" in tensor.name else 1)
        for tensor in tensors(shape, mix)
        if tensor.name != EMBEDDING or shape.tied
    )
    states = (GROUP - 1) * shape.gdn_value_heads * GDN_DIM**2 * 4
    cache = 2 * cached * shape.kv_heads * shape.head_dim * KV_BYTES
    cache *= GROUP if shape.is_llama else 1
    return weights + batch * shape.layers // GROUP * (states + cache)


def layer_flops(shape: Shape) -> float:
    """The arithmetic of one token's products with the layers' weights."""
    return sum(
        2 * math.prod(t.shape) * (shape.top_k / shape.experts if "_exps" in t.name else 1)
        for t in tensors(shape, "BF16")
        if t.name.startswith("blk.")
    )


def _last_cache_bytes() -> int:
    """The sum over the machine's last-level caches, of which AMD's have one for each die."""
    sizes = {
        (cache / "shared_cpu_list").read_text(): int((cache / "size").read_text().strip("K\n"))
        for cache in Path("/sys/devices/system/cpu").glob("cpu*/cache/index3")
    }
    return 1024 * sum(sizes.values()) or COLD_BYTES


def shapes(mix: str) -> list[Shape]:
    """The 0.8B model, and of each larger one as many layers as make a token read twice the last
    cache."""
    least, found = 2 * _last_cache_bytes(), [WHOLE]
    for shape in LARGE:
        cuts = map(shape.cut, range(GROUP, shape.layers, GROUP))
        found.append(next((cut for cut in cuts if step_bytes(cut, mix) >= least), shape))
    return found


def mixes_and_shapes() -> list[tuple[str, Shape]]:
    return [(mix, shape) for mix in MIXES for shape in shapes(mix)]


def config(shape: Shape) -> Any:
    """The model's config for transformers."""
    from transformers import AutoConfig

    sizes = {
        "num_hidden_layers": shape.layers,
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "tie_word_embeddings": shape.tied,
        "max_position_embeddings": POSITIONS,
    }
    rope = {"rope_type": "default", "rope_theta": ROPE_BASE}
    mlp = {"intermediate_size": shape.intermediate}
    if shape.is_llama:
        return AutoConfig.for_model("llama", rms_norm_eps=EPS, rope_parameters=rope, **sizes, **mlp)
    if shape.experts:
        mlp = {"num_experts": shape.experts, "num_experts_per_tok": shape.top_k}
        mlp["moe_intermediate_size"] = mlp["shared_expert_intermediate_size"] = shape.intermediate
    rope |= {"mrope_section": ROPE_SECTIONS, "mrope_interleaved": True}
    rope["partial_rotary_factor"] = ROTARY_DIM / HEAD_DIM
    return AutoConfig.for_model(
        "qwen3_5_moe_text" if shape.experts else "qwen3_5_text",
        linear_num_key_heads=shape.gdn_key_heads,
        linear_num_value_heads=shape.gdn_value_heads,
        rope_parameters=rope,
        **sizes,
        **mlp,
    )


def _add_metadata(writer: Any, shape: Shape) -> None:
    writer.add_name(f"Random {shape.name}")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_block_count(shape.layers)
    writer.add_context_length(POSITIONS)
    writer.add_embedding_length(shape.hidden)
    writer.add_layer_norm_rms_eps(EPS)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_freq_base(ROPE_BASE)
    if not shape.experts:
        writer.add_feed_forward_length(shape.intermediate)
    if shape.is_llama:
        return
    writer.add_full_attention_interval(GROUP)
    writer.add_rope_dimension_count(ROTARY_DIM)
    writer.add_rope_dimension_sections([*ROPE_SECTIONS, 0])
    writer.add_ssm_conv_kernel(CONV_WIDTH)
    writer.add_ssm_state_size(GDN_DIM)
    writer.add_ssm_group_count(shape.gdn_key_heads)
    writer.add_ssm_time_step_rank(shape.gdn_value_heads)
    writer.add_ssm_inner_size(shape.gdn_value_heads * GDN_DIM)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_expert_feed_forward_length(shape.intermediate)
        writer.add_expert_shared_feed_forward_length(shape.intermediate)


def _add_tokenizer(writer: Any, vocabulary: int) -> None:
    """llama-server turns each token into text. BPE needs a merge, a space and a newline."""
    tokens = ["<end>", "~", "~~", "Ġ", "Ċ"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens + [f"Ġ{n}" for n in range(len(tokens), vocabulary)])
    writer.add_token_merges(["~ ~"])
    writer.add_token_types([3] + [1] * (vocabulary - 1))  # The first is a control token.
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(0)


def _random_blocks(rng: Any, format: str, count: int, rms: float) -> Any:
    """Returns the bytes of blocks whose weights are centred and equally large. Otherwise the head
    would favour its longest rows, and greedy decoding would circle among a few tokens."""
    if format == "bf16":
        values = rng.standard_normal((count, 1), np.float32) * rms
        return values.astype(ml_dtypes.bfloat16).view(np.uint8)
    block = GGUF_BLOCKS[format]
    data = rng.integers(256, size=(count, block.size), dtype=np.uint8)
    factors = [rms / block.rms]
    if format == "q4_k":  # With each min equal to its scale s, a weight is d s (q - 7.5).
        data[:, 8:12] = data[:, 4:8]
        data[:, 12:16] = (data[:, 12:16] & 15) * 17
        factors = [rms / _CENTRED_Q4_K_RMS * factor for factor in (1, 7.5)]
    data[:, block.d_at :][:, : 2 * len(factors)] = np.array(factors, np.float16).view(np.uint8)
    return data


def _random_rows(rng: Any, weights: int, format: str, columns: int, rms: float) -> Any:
    """Returns the bytes of rows. They are windows on a pool of this many weights, since drawing
    every weight of a model would take minutes."""
    each = K_MULTIPLE[format]
    pool = _random_blocks(rng, format, weights // each, rms)
    size = pool.shape[1]
    return np.lib.stride_tricks.sliding_window_view(pool.ravel(), columns // each * size)[::size]


def _random_floats(rng: Any, tensor: Tensor) -> Any:
    if tensor.name.endswith("norm.weight"):
        return rng.uniform(0.8, 1.2, tensor.shape)
    if tensor.name.endswith("ssm_a"):  # The file holds -exp(A_log).
        return -rng.uniform(0.1, 1, tensor.shape)
    if tensor.name.endswith("ssm_dt.bias"):
        return rng.uniform(-3, -1, tensor.shape)
    return rng.standard_normal(tensor.shape) * tensor.shape[-1] ** -0.5


def _write(path: Path, shape: Shape, mix: str, has_tokenizer: bool) -> None:
    import gguf

    architecture = "llama" if shape.is_llama else "qwen35moe" if shape.experts else "qwen35"
    writer = gguf.GGUFWriter(path, architecture)
    _add_metadata(writer, shape)
    if has_tokenizer:
        _add_tokenizer(writer, shape.vocabulary)
    else:
        writer.add_tokenizer_model("no_vocab")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    listed = list(tensors(shape, mix))
    for tensor in listed:
        kind = gguf.GGMLQuantizationType[tensor.format.upper().replace("FP", "F")]
        writer.add_tensor_info(tensor.name, tensor.shape, np.float32, tensor.bytes(), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng = np.random.default_rng(0)
    largest = min(_POOL_WEIGHTS, max(math.prod(tensor.shape) for tensor in listed))
    rows_of = functools.cache(functools.partial(_random_rows, rng, largest))
    for tensor in listed:
        *leading, columns = tensor.shape
        if tensor.format == "fp32":
            writer.write_tensor_data(_random_floats(rng, tensor).astype(np.float32))
            continue
        rms = _EMBEDDING_RMS if tensor.name == EMBEDDING else columns**-0.5
        rows = rows_of(tensor.format, columns, rms)
        writer.write_tensor_data(rows[rng.integers(len(rows), size=math.prod(leading))])
    writer.close()


def _is_whole(path: Path) -> bool:
    """A copy of a file may have been cut short."""
    import gguf

    try:
        gguf.GGUFReader(path)
    except (FileNotFoundError, ValueError, IndexError):
        return False
    return True


def written(folder: Path, shape: Shape, mix: str, has_tokenizer: bool = False) -> Path:
    """Returns the model's file in the folder, and writes it if it is not there. It gets its name
    only when it is complete, and the name has a checksum of the shape."""
    checksum = zlib.crc32(repr((_REVISION, shape)).encode())
    path = folder / f"{shape.name}-{mix}-{checksum:08x}{'-tokenizer' * has_tokenizer}.gguf"
    if not _is_whole(path):
        size = sum(tensor.bytes() for tensor in tensors(shape, mix))
        progress(f"writing {path} ({size / 1e9:.2g} GB)")
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="unfinished-", dir=folder) as scratch:
            unfinished = Path(scratch, "model")
            _write(unfinished, shape, mix, has_tokenizer)
            with unfinished.open("rb") as file:
                os.fsync(file.fileno())  # This also keeps the write-back out of the timings.
            unfinished.replace(path)
    return path
