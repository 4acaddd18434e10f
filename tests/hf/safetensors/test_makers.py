"""Folders that the formats' own packages have packed, against those packages' decoded values."""

import pytest

from tests.hf.safetensors.support import (
    AWQ,
    GPTQ,
    as_published,
    assert_same_weights,
    dense_model,
    formats_of,
    quantised,
    save,
)
from tests.hf.support import hf, torch

_PRESETS = {
    "FP8": "fp8", "FP8_DYNAMIC": "fp8", "FP8_BLOCK": "block_fp8", "W8A8": "w8a8", "W4A16": "int4",
    "W8A16": "q8_0", "W4A16_ASYM": "int4", "NVFP4": "nvfp4", "MXFP4A16": "mxfp4",
    "MXFP8": "mxfp8", "W4A8": "int4", "W4AFP8": "int4", "W8A8 by group": "q8_0",
}  # fmt: skip


def small_model(family="qwen3_moe"):
    sizes = {"moe_intermediate_size": 128} if "moe" in family else {}
    return dense_model(family, hidden_size=256, head_dim=64, intermediate_size=384, **sizes)


def _observe(layer):
    """Sets a layer's scales and zero points from the range of its weights."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight, whole = layer.quantization_scheme.weights, layer.weight, None
    rows, columns = torch.atleast_2d(layer.weight_scale).shape
    blocks = weight.view(rows, len(weight) // rows, columns, -1)
    if hasattr(layer, "weight_global_scale"):
        whole = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, whole)
    for name, value in zip(("weight_scale", "weight_zero_point"), found, strict=True):
        if hasattr(layer, name):
            getattr(layer, name).copy_(value.view_as(getattr(layer, name)))


@pytest.mark.parametrize("preset", [*_PRESETS, "W8A16 by row"])
@torch.no_grad()
def test_compressed_tensors(tmp_path, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model = small_model("qwen3").bfloat16()
    scheme = quantization.preset_name_to_scheme(preset.split()[0], ["Linear"])
    if preset == "W8A16 by row":
        scheme.weights = quantization.QuantizationArgs(strategy="channel")
    if preset == "W8A8 by group":
        scheme.weights = quantization.QuantizationArgs(group_size=64)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for layer in layers.values():
        _observe(layer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    compressor.update_config(save(tmp_path, model.config, as_published(model)))
    loaded = hf.load(tmp_path)
    compressor.decompress_model(model)
    assert [*formats_of(loaded).values()] == [_PRESETS.get(preset, "int8")] * 7
    for name, layer in layers.items():
        assert layer.weight.std() > 0.05
        assert loaded.get_submodule(name).weight.dense().equal(layer.weight), name


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8", "FP8_PB_WO", "MXFP8"])
def test_modelopt(tmp_path, algorithm):
    tensors = pytest.importorskip("modelopt.torch.quantization.qtensor")
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    def draw(rng, shape):
        weight = torch.from_numpy(rng.normal(0, 0.1, shape)).float()
        if algorithm == "NVFP4":
            packed, scale, whole = tensors.NVFP4QTensor.quantize(weight, 16)
            parts = {"weight_scale_2": whole}
            options = {"double_scale": whole, "block_sizes": {-1: 16}}
        elif algorithm == "MXFP8":
            (packed, scale), parts, options = tensors.MXFP8QTensor.quantize(weight), {}, {}
        else:
            parts, options = {}, {} if algorithm == "FP8" else {"block_sizes": {-1: 128, -2: 128}}
            packed, scale = tensors.FP8QTensor.quantize(weight, **options)
        parts |= {"weight": packed._quantized_data, "weight_scale": scale}
        return parts, packed.dequantize(scale=scale, **options)

    model = small_model()
    settings = convert_hf_quant_config_format({"quantization": {"quant_algo": algorithm}})
    save(tmp_path, model.config, quantised(model, draw), settings)
    assert_same_weights(hf.load(tmp_path), model)


def _on_a_grid(rng, shape, group, bits=4):
    """Returns a linear whose weights are exact integers, and its scales and zero points."""
    grid = shape[0], shape[1] // group
    scales = torch.from_numpy(rng.uniform(0.01, 0.02, grid)).half().float()
    zeros, codes = (torch.from_numpy(rng.integers(1, 2**bits, size)) for size in (grid, shape))
    zeros = zeros if bits == 4 else zeros.fill_(128)
    layer = torch.nn.Linear(*shape[::-1], bias=False).requires_grad_(False)
    layer.weight[:] = (codes - zeros.repeat_interleave(group, 1)) * scales.repeat_interleave(
        group, 1
    )
    return layer, scales, zeros


def test_autoawq(tmp_path):
    gemm = pytest.importorskip("awq.modules.linear.gemm")

    def draw(rng, shape):
        layer, scales, zeros = _on_a_grid(rng, shape, 64)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, 64, scales=scales.T, zeros=zeros.T)
        values = gemm.dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, 64)
        assert values.T.equal(layer.weight)
        return packed.state_dict(), values.T

    model = small_model()
    assert_same_weights(hf.load(save(tmp_path, model.config, quantised(model, draw), AWQ)), model)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("module", "format", "packing"),
    [("torch_zp", "gptq", "auto_round:auto_gptq"), ("torch", "gptq_v2", "auto_round")],
)
def test_the_gptq_packers_of_auto_round(tmp_path, module, format, packing, bits):
    kind = pytest.importorskip(f"auto_round_extension.torch.qlinear_{module}").QuantLinear

    def draw(rng, shape):
        layer, scales, zeros = _on_a_grid(rng, shape, 128, bits)
        packed = kind(bits, 128, *shape[::-1], bias=False)
        packed.device = "cpu"
        packed.pack(layer, scales, zeros, None, "cpu")
        return packed.state_dict(), layer.weight

    tensors = quantised(model := small_model(), draw)
    own = {"quant_method": "auto-round", "packing_format": packing}
    for settings in own, {"checkpoint_format": format}:
        save(tmp_path, model.config, tensors, GPTQ | {"bits": bits} | settings)
        assert_same_weights(hf.load(tmp_path), model)
