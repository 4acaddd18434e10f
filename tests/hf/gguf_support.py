"""GGUF files with the keys that llama.cpp's converter writes, and folders of the same models."""

import string

import numpy as np
import pytest

from tests.hf.support import ARCHITECTURES, generate, hf, tiny_model, transformers, write_gguf

accelerate, gguf = pytest.importorskip("accelerate"), pytest.importorskip("gguf")
TOKENS = ["<|endoftext|>", *string.ascii_lowercase, "ab", "yz"]


def model_of(family, **changes):
    """With three value heads for each key head, the order of heads is not its own inverse."""
    heads = {"linear_num_value_heads": 6, "linear_value_head_dim": 16}
    return tiny_model(family, **(heads if "next" in family or "3_5" in family else {}) | changes)


def lettered(family="qwen3", **changes):
    return model_of(family, **{"vocab_size": len(TOKENS)} | changes)


def empty_like(config):
    with accelerate.init_empty_weights():
        return transformers.AutoModelForCausalLM.from_config(config).eval()


def vocabulary(tokens=TOKENS, **changes):
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": ["a b", "y z"]}
    keys |= {"token_type": [3] + [1] * (len(tokens) - 1), "eos_token_id": 0}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | changes).items()}


def described(c):
    """A dot stands for the architecture's name."""
    rope = c.rope_parameters
    keys = {
        ".block_count": c.num_hidden_layers,
        ".context_length": c.max_position_embeddings,
        ".embedding_length": c.hidden_size,
        ".feed_forward_length": getattr(c, "intermediate_size", None),
        ".attention.head_count": c.num_attention_heads,
        ".attention.head_count_kv": c.num_key_value_heads,
        ".attention.key_length": c.head_dim,
        ".attention.value_length": c.head_dim,
        ".attention.layer_norm_rms_epsilon": c.rms_norm_eps,
        ".rope.freq_base": float(rope["rope_theta"]),
    }
    if hasattr(c, "num_experts_per_tok"):
        keys |= {".expert_count": c.num_experts, ".expert_used_count": c.num_experts_per_tok}
        keys[".expert_feed_forward_length"] = c.moe_intermediate_size
        keys[".expert_shared_feed_forward_length"] = c.shared_expert_intermediate_size
    if hasattr(c, "linear_key_head_dim"):
        keys |= {
            ".ssm.conv_kernel": c.linear_conv_kernel_dim,
            ".ssm.state_size": c.linear_key_head_dim,
            ".ssm.group_count": c.linear_num_key_heads,
            ".ssm.time_step_rank": c.linear_num_value_heads,
            ".ssm.inner_size": c.linear_num_value_heads * c.linear_value_head_dim,
            ".rope.dimension_count": int(c.head_dim * rope["partial_rotary_factor"]),
        }
    if "3_5" in c.model_type:
        keys[".rope.dimension_sections"] = [*rope.get("mrope_section", [11, 11, 10]), 0]
    return keys


def write_file(path, architecture, keys, tensors):
    """Keys that are None are left out, and bytes that come without their type are Q8_0."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else kind
            writer.add_key_value(architecture * key.startswith(".") + key, value, kind)
    for name, array in tensors.items():
        array, kind = array if isinstance(array, tuple) else (array, None)
        kind = kind or (gguf.GGMLQuantizationType.Q8_0 if array.dtype == np.uint8 else None)
        writer.add_tensor(name, np.ascontiguousarray(array), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tensors_of(model, path, kind="F32"):
    reader = gguf.GGUFReader(write_gguf(model, path, lambda name: kind))
    return {tensor.name: tensor.data.copy() for tensor in reader.tensors}


def whole_gguf(model, path, keys=None, change=lambda tensors: None, kind="F32"):
    """With the config and a tokenizer. `change` edits the arrays by their names in the file."""
    tensors = tensors_of(model, path, kind)
    change(tensors)
    keys = described(model.config) | vocabulary() | (keys or {})
    return write_file(path, ARCHITECTURES[model.config.model_type], keys, tensors)


def config_in(path):
    from tilewright.hf._gguf import _config, _file

    return _config.config_of(_file.read(path))


def header(keys, architecture="llama"):
    """A parsed file with these keys and no tensors."""
    from tilewright.hf._gguf._file import File

    present = {key: value for key, value in keys.items() if value is not None}
    return File("m.gguf", {"general.architecture": architecture} | present, {})


def write_folder(model, path, tokens=TOKENS):
    model.save_pretrained(path)
    numbers = {token: number for number, token in enumerate(tokens)}
    transformers.Qwen2Tokenizer(numbers, [("a", "b")]).save_pretrained(path)
    return path


def write_parts(model, stem, count=4, kind="F32"):
    """A split file, whose first part has the keys and no tensors."""
    paths = [stem.with_name(f"{stem.name}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]
    tensors = [*tensors_of(model, paths[0], kind).items()]
    for number, path in enumerate(paths):
        keys = {"split.no": number, "split.count": count, "split.tensors.count": len(tensors)}
        keys |= {} if number else described(model.config) | vocabulary()
        own = dict(tensors[number - 1 :: count - 1]) if number else {}
        write_file(path, ARCHITECTURES[model.config.model_type], keys, own)
    return paths


def refused(model, path, message, kind=ValueError):
    before = [*map(id, model.parameters())]
    with pytest.raises(kind, match=f"^gguf: {message}"):
        hf.patch(model, gguf=path)
    assert before == [*map(id, model.parameters())]


def refuses(message, *words):
    with pytest.raises(SystemExit, match=f"(?s)^tilewright: {message}"):
        generate(*words)
