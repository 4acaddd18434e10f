"""GGUF files of tiny random models, in which each character is a token, and one of SmolLM2."""

import itertools
import json
import re
from pathlib import Path

import numpy as np

from reference.weights import GGUF_NAMES, import_gguf, random_weights

LETTERS = "".join(map(chr, range(ord("!"), ord("~"))))
TOKENS = [*LETTERS, "~", "~~", "Ġ", "Ċ", "<end>"]  # BPE needs a merge, a space and a newline.
END = len(TOKENS) - 1
HYBRIDS = ["qwen35", "qwen35moe"]
HIDDEN = INNER = 256  # One block of the K types.
LAYERS, HEADS, KV_HEADS, HEAD_DIM = 4, 4, 2, 64
KEY_HEADS, VALUE_HEADS, GDN_DIM, CONV_WIDTH = 2, 4, 64, 4
EXPERTS, TOP_K, WINDOW = 4, 2, 12
LATENT, SHARED_KEY = 128, 32  # MLA's cache holds both.
MAMBA_HEADS, MAMBA_DIM, MAMBA_GROUPS, MAMBA_STATE = 8, 32, 2, 64
KIMI, NEMOTRON = "kimi-linear", "nemotron_h_moe"
MERGES = {
    "attn_qkv": ["attn_q", "attn_k", "attn_v"],
    "attn_qkv_gate": ["attn_qkv", "attn_gate"],
    "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
    "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
}
TYPE_NAMES = GGUF_NAMES | {"fp32": "F32", "fp16": "F16", "bf16": "BF16"}


def text(seed, length):
    return "".join(np.random.default_rng(seed).choice(list(LETTERS), length))


def has_experts(architecture):
    return architecture.endswith(("moe", "oss", KIMI))


def _experts(*matrices):
    """With DeepSeek-V3's router and a shared expert."""
    shapes = {"ffn_gate_inp": (EXPERTS, HIDDEN), "exp_probs_b.bias": (EXPERTS,)}
    for name in matrices:
        shape = (HIDDEN, INNER) if name == "down" else (INNER, HIDDEN)
        shapes |= {f"ffn_{name}_exps": (EXPERTS, *shape), f"ffn_{name}_shexp": shape}
    return shapes


def _kimi_layer(number):
    """KDA and MLA by turns."""
    width = HEADS * HEAD_DIM
    shapes = {"attn_norm": (HIDDEN,), "ffn_norm": (HIDDEN,), "attn_output": (HIDDEN, width)}
    if number % 2:
        shapes["attn_q"] = HEADS * (HEAD_DIM + SHARED_KEY), HIDDEN
        shapes |= {"attn_kv_a_mqa": (LATENT + SHARED_KEY, HIDDEN), "attn_kv_a_norm": (LATENT,)}
        shapes |= {"attn_k_b": (HEADS, LATENT, HEAD_DIM), "attn_v_b": (HEADS, HEAD_DIM, LATENT)}
    else:
        for name in "qkv":
            shapes[f"attn_{name}"] = width, HIDDEN
            shapes[f"ssm_conv1d_{name}"] = width, 1, CONV_WIDTH
        for name in "fg":
            shapes |= {f"ssm_{name}_a": (HEAD_DIM, HIDDEN), f"ssm_{name}_b": (width, HEAD_DIM)}
        shapes |= {"ssm_beta": (HEADS, HIDDEN), "ssm_a": (HEADS, 1), "ssm_dt.bias": (width,)}
        shapes["ssm_norm"] = (HEAD_DIM,)
    return shapes | _experts("gate", "up", "down")


def _nemotron_layer(number):
    """Mamba-2, experts, Mamba-2 and attention."""
    shapes, width = {"attn_norm": (HIDDEN,)}, MAMBA_HEADS * MAMBA_DIM
    if number % 4 == 1:
        return shapes | _experts("up", "down")
    if number % 4 == 3:
        shapes["attn_k"] = shapes["attn_v"] = KV_HEADS * HEAD_DIM, HIDDEN
        shapes["attn_q"] = HEADS * HEAD_DIM, HIDDEN
        return shapes | {"attn_output": (HIDDEN, HEADS * HEAD_DIM)}
    channels = width + 2 * MAMBA_GROUPS * MAMBA_STATE
    shapes |= {"ssm_in": (width + channels + MAMBA_HEADS, HIDDEN), "ssm_out": (HIDDEN, width)}
    shapes |= {"ssm_conv1d": (channels, CONV_WIDTH), "ssm_conv1d.bias": (channels,)}
    shapes["ssm_a"] = shapes["ssm_d"] = MAMBA_HEADS, 1
    shapes["ssm_norm"] = MAMBA_GROUPS, width // MAMBA_GROUPS
    return shapes | {"ssm_dt.bias": (MAMBA_HEADS,)}


def _layer(architecture, number):
    """The shapes of a layer's tensors. A hybrid's layers are GDN and attention by turns."""
    if architecture in (KIMI, NEMOTRON):
        return (_kimi_layer if architecture == KIMI else _nemotron_layer)(number)
    is_hybrid = architecture in HYBRIDS
    second_norm = "post_attention_norm" if is_hybrid or architecture == "gpt-oss" else "ffn_norm"
    shapes = {"attn_norm": (HIDDEN,), second_norm: (HIDDEN,)}
    if is_hybrid and number % 2 == 0:
        values = VALUE_HEADS * GDN_DIM
        channels = 2 * KEY_HEADS * GDN_DIM + values
        shapes |= {"attn_qkv": (channels, HIDDEN), "attn_gate": (values, HIDDEN)}
        shapes["ssm_alpha"] = shapes["ssm_beta"] = VALUE_HEADS, HIDDEN
        shapes["ssm_a"] = shapes["ssm_dt.bias"] = (VALUE_HEADS,)
        shapes |= {"ssm_conv1d": (channels, CONV_WIDTH), "ssm_norm": (GDN_DIM,)}
        shapes["ssm_out"] = HIDDEN, values
    else:
        shapes["attn_q"] = (1 + is_hybrid) * HEADS * HEAD_DIM, HIDDEN
        shapes["attn_k"] = shapes["attn_v"] = KV_HEADS * HEAD_DIM, HIDDEN
        shapes["attn_output"] = HIDDEN, HEADS * HEAD_DIM
        if architecture == "qwen2":
            shapes |= {f"attn_{name}.bias": shapes[f"attn_{name}"][:1] for name in "qkv"}
        if architecture.startswith(("qwen3", "gemma3")):
            shapes["attn_q_norm"] = shapes["attn_k_norm"] = (HEAD_DIM,)
    mlp = {"ffn_gate": (INNER, HIDDEN), "ffn_up": (INNER, HIDDEN), "ffn_down": (HIDDEN, INNER)}
    if architecture.startswith("gemma"):
        shapes["post_attention_norm"] = shapes["post_ffw_norm"] = (HIDDEN,)
    if not has_experts(architecture):
        return shapes | mlp
    shapes["ffn_gate_inp"] = EXPERTS, HIDDEN
    shapes |= {f"{name}_exps": (EXPERTS, *shape) for name, shape in mlp.items()}
    if architecture == "gpt-oss":
        shapes |= {f"{name}_exps.bias": (EXPERTS, shape[0]) for name, shape in mlp.items()}
        shapes |= {"ffn_gate_inp.bias": (EXPERTS,), "attn_output.bias": (HIDDEN,)}
        shapes["attn_sinks"] = (HEADS,)
    if is_hybrid:
        shapes |= {f"{name}_shexp": shape for name, shape in mlp.items()}
        shapes["ffn_gate_inp_shexp"] = (HIDDEN,)
    return shapes


def _shapes(architecture):
    shapes = {"token_embd.weight": (len(TOKENS), HIDDEN), "output.weight": (len(TOKENS), HIDDEN)}
    shapes["output_norm.weight"] = (HIDDEN,)
    if architecture == "gemma2":
        del shapes["output.weight"]
    for number in range(LAYERS):
        for name, shape in _layer(architecture, number).items():
            suffix = "" if name in ("ssm_a", "ssm_d") or name.endswith(".bias") else ".weight"
            shapes[f"blk.{number}.{name}{suffix}"] = shape
    return shapes


def _floats(rng, name, shape):
    """The decay is slow, so that a wrong state shows for many tokens. Routers read a few channels
    in which the embedding leaves no near ties, so that rounding never changes a token's experts."""
    if name == "token_embd.weight":
        table = rng.standard_normal(shape)
        table[:, :EXPERTS] = rng.permuted(np.tile([-9, -7, 7, 9], (len(table), 1)), axis=1)
        return table
    if name.endswith("ffn_gate_inp.weight"):
        return 0.2 * rng.permutation(np.eye(*shape))
    if name.endswith(("ffn_gate_inp.bias", "exp_probs_b.bias")):
        return rng.uniform(-0.01, 0.01, shape)
    if name.endswith("norm.weight"):
        return rng.uniform(0.5, 1.5, shape)
    if name.endswith("conv1d_k.weight"):  # Keys so short that their norm's epsilon shows.
        return 1e-3 * rng.standard_normal(shape)
    if name.endswith(("gate_exps.bias", "up_exps.bias")):  # One channel is past gpt-oss's limit.
        return 0.5 * rng.standard_normal(shape) + 9 * (np.arange(shape[-1]) == ("gate" in name))
    if name.endswith("sinks.weight"):
        return rng.uniform(0, 3, shape)
    if name.endswith("ssm_a"):
        return -rng.uniform(0.05, 0.5, shape)
    if name.endswith("ssm_dt.bias"):
        return rng.uniform(-3, -1, shape)
    return rng.standard_normal(shape) * (0.5 if name.endswith("bias") else shape[-1] ** -0.5)


def _add_tokenizer(writer, pre, tokens, merges, controls):
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_token_types([3 if number in controls else 1 for number in range(len(tokens))])
    writer.add_bos_token_id(controls[0])
    writer.add_eos_token_id(controls[0])
    writer.add_add_bos_token(False)


def _add_sizes(writer, layers, hidden, inner, heads, kv_heads, eps, rope_base):
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(eps)
    writer.add_rope_freq_base(rope_base)


def _add_kimi_sizes(writer):
    writer.add_key_length(LATENT + SHARED_KEY)
    writer.add_value_length(LATENT)
    writer.add_key_length_mla(HEAD_DIM + SHARED_KEY)
    writer.add_value_length_mla(HEAD_DIM)
    writer.add_kv_lora_rank(LATENT)
    writer.add_rope_dimension_count(SHARED_KEY)
    writer.add_ssm_conv_kernel(CONV_WIDTH)
    writer.add_uint32(f"{KIMI}.kda.head_dim", HEAD_DIM)
    writer.add_uint32(f"{KIMI}.expert_gating_func", 2)  # Sigmoid
    writer.add_expert_shared_count(1)


def _add_nemotron_sizes(writer):
    writer.add_layer_norm_eps(1e-5)
    writer.add_ssm_conv_kernel(CONV_WIDTH)
    writer.add_ssm_state_size(MAMBA_STATE)
    writer.add_ssm_group_count(MAMBA_GROUPS)
    writer.add_ssm_time_step_rank(MAMBA_HEADS)
    writer.add_ssm_inner_size(MAMBA_HEADS * MAMBA_DIM)
    writer.add_expert_weights_norm(True)


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _merge(floats, whole):
    """Stacks the rows of the tensor's parts, in each layer that has them."""
    for number, (suffix, axis) in itertools.product(range(LAYERS), [("weight", -2), ("bias", -1)]):
        parts = [f"blk.{number}.{part}.{suffix}" for part in MERGES[whole]]
        if parts[-1] in floats:
            floats[f"blk.{number}.{whole}.{suffix}"] = np.concatenate(
                [*map(floats.pop, parts)], axis
            )


def write_model(path, architecture, format="fp32", dequantised=False, seed=0, extra=(), merged=()):
    """With `dequantised` it holds the same weights in float32. `extra` are float32 tensors that are
    added, or that replace the random ones. `merged` are keys of MERGES, and imply `dequantised`,
    except that they stay in "fp16"."""
    gguf, rng = import_gguf(), np.random.default_rng(seed)
    writer = gguf.GGUFWriter(path, architecture)
    _add_tokenizer(writer, "gpt-2", TOKENS, ["~ ~"], [END])
    inner, kv_heads, eps = INNER, KV_HEADS, 1e-6
    if architecture == KIMI:
        kv_heads, eps = [number % 2 for number in range(LAYERS)], 1e-5
        _add_kimi_sizes(writer)
    else:
        writer.add_key_length(HEAD_DIM)
        writer.add_value_length(HEAD_DIM)
    if architecture == NEMOTRON:  # These say what each layer is.
        inner = [INNER * (number % 4 == 1) for number in range(LAYERS)]
        kv_heads = [KV_HEADS * (number % 4 == 3) for number in range(LAYERS)]
        _add_nemotron_sizes(writer)
    _add_sizes(writer, LAYERS, HIDDEN, inner, HEADS, kv_heads, eps, 1e4)
    if architecture == "gemma2":
        writer.add_attn_logit_softcapping(1.5)
    if architecture in HYBRIDS:
        writer.add_full_attention_interval(2)
        writer.add_rope_dimension_count(HEAD_DIM // 2)
        writer.add_rope_dimension_sections([6, 5, 5, 0])
        writer.add_ssm_conv_kernel(CONV_WIDTH)
        writer.add_ssm_state_size(GDN_DIM)
        writer.add_ssm_group_count(KEY_HEADS)
        writer.add_ssm_time_step_rank(VALUE_HEADS)
        writer.add_ssm_inner_size(VALUE_HEADS * GDN_DIM)
    if architecture in ("gemma2", "gemma3", "gpt-oss"):
        writer.add_sliding_window(WINDOW)
        writer.add_sliding_window_pattern(2)
    if has_experts(architecture):
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(TOP_K)
        writer.add_expert_feed_forward_length(INNER)
        writer.add_expert_shared_feed_forward_length(INNER)
    floats = dict(extra)
    for name, shape in _shapes(architecture).items():
        if len(shape) == 1 or re.search(r"embd|conv1d|gate_inp|bias|norm|ssm_[ad]$", name):
            floats.setdefault(name, _floats(rng, name, shape))
            continue
        stored = random_weights(rng, format, shape)
        if dequantised or merged:
            floats[name] = stored.values()
        else:
            kind = gguf.GGMLQuantizationType[TYPE_NAMES[format]]
            writer.add_tensor(name, stored.data.view(np.uint8), raw_dtype=kind)
    for whole in merged:
        _merge(floats, whole)
    for name, values in floats.items():
        is_half = format == "fp16" and name.split(".")[-2] in merged
        writer.add_tensor(name, values.astype(np.float16 if is_half else np.float32))
    _finish(writer)
    return path


def write_lora(path, architecture, rank=8):
    """An adapter for each of the layers' projections."""
    rng, writer = np.random.default_rng(1), import_gguf().GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank / 2)
    for name, (*stack, columns) in _shapes(architecture).items():
        if name.startswith("blk") and stack and columns == HIDDEN and "gate_inp" not in name:
            *experts, rows = stack
            for half, shape in {"a": (rank, columns), "b": (rows, rank)}.items():
                values = _floats(rng, name, (*experts, *shape))
                writer.add_tensor(f"{name}.lora_{half}", values.astype(np.float32))
    _finish(writer)
    return path


def write_smollm2(path, checkpoint):
    """A conda package has no converter. ggml's RoPE pairs neighbours in a Llama, so the halves of
    each head of q and k are interleaved."""
    from safetensors.numpy import load_file

    gguf = import_gguf()
    config = json.loads(Path(checkpoint, "config.json").read_text())
    tokenizer = json.loads(Path(checkpoint, "tokenizer.json").read_text())
    vocabulary, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    writer = gguf.GGUFWriter(path, "llama")
    controls = [token["id"] for token in tokenizer["added_tokens"]]
    _add_tokenizer(writer, "smollm", sorted(vocabulary, key=vocabulary.get), merges, controls)
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
    sizes = [config[key] for key in keys.split()]
    _add_sizes(writer, *sizes, config["rms_norm_eps"], config["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, sizes[0])
    for key, values in load_file(Path(checkpoint, "model.safetensors")).items():
        name = names.get_name(key, try_suffixes=[".weight"])
        if name.endswith(("attn_q.weight", "attn_k.weight")):
            halves = values.reshape(-1, 2, sizes[1] // sizes[3] // 2, sizes[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if values.ndim == 1:
            writer.add_tensor(name, values.astype(np.float32))
        else:
            writer.add_tensor(name, values.view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16)
    _finish(writer)
    return path
