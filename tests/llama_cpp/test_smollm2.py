"""A trained model. It is downloaded from the Hugging Face Hub, and the tests are skipped if that
fails."""

from pydoc_data.topics import topics

import numpy as np
import pytest

from tests.llama_cpp.host import STOCK, assert_ran, errors, execute, program, rules_of, score
from tests.llama_cpp.models import write_smollm2
from tests.llama_cpp.server import OLD_ENDPOINT, serve

pytestmark = [pytest.mark.toolchain, OLD_ENDPOINT]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORPUS = " ".join(topics["execmodel"].split())


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    quantise, hub = program("llama-quantize"), pytest.importorskip("huggingface_hub")
    try:
        checkpoint = hub.snapshot_download(NAME, allow_patterns=["*.json", "*.safetensors"])
    except OSError as problem:
        pytest.skip(f"cannot download {NAME}: {problem}")
    folder = tmp_path_factory.mktemp("SmolLM2")
    paths = {kind: folder / f"{kind}.gguf" for kind in ("BF16", "F32", "Q4_K_M", "Q4_K_M-F32")}
    write_smollm2(paths["BF16"], checkpoint)
    execute(quantise, paths["BF16"], paths["F32"], "F32", 2)
    execute(quantise, paths["BF16"], paths["Q4_K_M"], "Q4_K_M", 2)
    execute(quantise, "--allow-requantize", paths["Q4_K_M"], paths["Q4_K_M-F32"], "F32", 2)
    yield paths
    for path in paths.values():
        path.unlink()


@pytest.mark.parametrize(("kind", "floats"), [("BF16", "F32"), ("Q4_K_M", "Q4_K_M-F32")])
def test_logits_and_perplexity(files, exact, rounded, kind, floats):
    """The reference is stock's run of the same weights in float32. On this Q4_K_M file, ggml's own
    rounding gives the median token an error of 0.08. So short a text then leaves the perplexity
    uncertain by more than 0.5%, and with rounding three standard errors are allowed."""
    size = {"tokens": 256, "corpus": CORPUS}
    expected = score(files[floats], STOCK, **size)
    assert expected.perplexity < 100
    without_bfloat16 = exact | {"TILEWRIGHT_ISA": "avx2"}
    for variables, batch in [(without_bfloat16, 256), (rounded, 256), (rounded, 4)]:
        ours = score(files[kind], variables, "-ub", batch, **size)
        assert_ran(ours.log, *rules_of("llama"), programs=batch == 4)
        each = errors(ours.logprobs, expected.logprobs)
        assert np.median(each) < (0.08 if variables is rounded else 0.005)
        uncertainty = 3 * np.sqrt(np.mean(each**2) / len(each))
        assert abs(ours.perplexity / expected.perplexity - 1) < max(0.005, uncertainty)


def test_resident_memory(files, rounded):
    """A second copy of the weights would add a third."""

    def peak(variables):
        with serve(variables, "-m", files["Q4_K_M"]) as server:
            server.complete(CORPUS[:600], 4)
            return server.peak_memory(), server.log

    (stock, _), (ours, log) = peak(STOCK), peak(rounded)
    assert_ran(log, *rules_of("llama"), programs=True)
    assert ours < 1.05 * stock
