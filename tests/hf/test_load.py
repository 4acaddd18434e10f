"""hf.load and hf.load_tokenizer: their sources, the memory that they take, and their progress."""

import mmap
import os
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.hf.gguf_support import (
    TOKENS,
    described,
    lettered,
    model_of,
    refuses,
    vocabulary,
    whole_gguf,
    write_folder,
    write_parts,
)
from tests.hf.safetensors.support import assert_same_weights, dense_model, write
from tests.hf.support import distance, generate, hf, logits_of, torch, typical_distance, write_gguf

hub = pytest.importorskip("huggingface_hub")
IDS = torch.tensor([[3, 27, 4]])


@pytest.fixture(scope="module")
def model():
    return lettered()


@pytest.fixture(scope="module")
def path(model, tmp_path_factory):
    return whole_gguf(model, tmp_path_factory.mktemp("load") / "m.gguf")


def assert_is(loaded, model):
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_a_loaded_model_is_patched_and_generates(tmp_path, model, path, kind):
    source = path if kind == "file" else write_folder(model, tmp_path)
    loaded = hf.load(source, dtype=torch.float32, context=tw.Context(threads=1))
    ids = hf.load_tokenizer(source)("cabd", return_tensors="pt")
    assert ids.input_ids.equal(IDS) and not loaded.training
    assert not loaded(IDS).logits.requires_grad
    assert loaded.generate(**ids, max_new_tokens=4).equal(model.generate(IDS, max_new_tokens=4))
    assert hf.report_of(loaded).looped == 3
    assert hf.load(source, weights="q8_0").lm_head.weight.format == "q8_0"
    hf.unpatch(loaded)
    with pytest.raises(ValueError, match=r"^model: has not been patched"):
        hf.report_of(loaded)


def test_a_file_gives_bfloat16_and_its_ends(tmp_path, model):
    loaded = hf.load(
        whole_gguf(model, tmp_path / "m", vocabulary(eot_token_id=5, padding_token_id=-1))
    )
    assert loaded.dtype == torch.bfloat16 and loaded.generation_config.eos_token_id == [0, 5]
    assert loaded.generation_config.pad_token_id == 0
    assert loaded.model.rotary_emb.inv_freq.equal(model.model.rotary_emb.inv_freq)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "dtype: expected float32"),
        ({"dtype": "fp16"}, "dtype: expected float32"),
        ({"weights": "q4"}, "weights: "),
        ({"expert_budget": 1}, "expert_budget: "),
        ({}, "there is no file absent.gguf"),
    ],
)
def test_arguments_are_checked_before_any_file(options, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        hf.load("absent.gguf", **options)


def test_only_a_long_load_shows_progress(path, capsys, monkeypatch):
    monkeypatch.setattr(hf._progress, "_QUIET_SECONDS", 1000)
    hf.load(path)
    monkeypatch.setattr(hf._progress, "_QUIET_SECONDS", 0)
    hf.load(path, progress=False)
    assert capsys.readouterr() == ("", "")
    hf.load(path)
    text, notes = capsys.readouterr()
    assert not text and "Loading weights: 100%" in notes


def resident_bytes(first, size):
    with open("/proc/self/pagemap", "rb") as pages:
        pages.seek(first // mmap.PAGESIZE * 8)
        entries = np.frombuffer(pages.read(size // mmap.PAGESIZE * 8), np.uint64)
    return int((entries >> np.uint64(63)).sum()) * mmap.PAGESIZE


def write_described(model, path, kind):
    def describe(writer):
        for key, value in described(model.config).items():
            add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
            if value is not None:
                add[type(value)](writer.arch + key, value)

    return write_gguf(model, path, lambda name: kind, describe)


@pytest.mark.parametrize(
    ("kind", "dtype", "copied"),
    [
        ("Q8_0", "bfloat16", "in_proj"),
        ("BF16", "bfloat16", "in_proj|out_proj"),
        ("BF16", "float32", "in_proj"),
        ("F16", "bfloat16", "proj|embed|head"),
    ],
)
def test_each_weight_is_held_once_and_at_its_size(tmp_path, monkeypatch, kind, dtype, copied):
    """Only rows that are reordered and floats of another dtype leave the file."""
    from tilewright.hf import _packed
    from tilewright.hf._gguf import _weights

    monkeypatch.setattr(_weights, "_PIECE", 50000)
    sizes = {"hidden_size": 512, "linear_value_head_dim": 64, "num_hidden_layers": 2}
    sizes |= {"layer_types": ["linear_attention", "full_attention"], "initializer_range": 0.02}
    model, release, freed = model_of("qwen3_5_moe_text", **sizes), _weights.Stored.release, []
    file = _weights.read(path := write_described(model, tmp_path / "m.gguf", kind))

    def counted(stored, part):
        before = resident_bytes(part.ctypes.data, part.nbytes)
        release(stored, part)
        freed.append(before - resident_bytes(part.ctypes.data, part.nbytes))

    monkeypatch.setattr(_weights.Stored, "release", counted)
    monkeypatch.setattr(_weights, "read", lambda _: file)
    loaded, held, outside = hf.load(path, dtype=dtype), 0, 0
    mapping = np.frombuffer(file.tensors["output.weight"].mapping, np.uint8)
    for name, weight in model.named_parameters():
        parts = _packed.stored(loaded.get_parameter(name))
        held += sum(part.nbytes for part in parts)
        assert distance(loaded.get_parameter(name), weight) < 1e-2, name
        if re.search("proj|embed|head", name):
            is_mapped = 0 <= parts[0].data_ptr() - mapping.ctypes.data < len(mapping)
            assert is_mapped != bool(re.search(copied, name)), name
            outside += 0 if is_mapped else parts[0].nbytes
    assert held < 1.01 * len(mapping) and sum(freed) > 0.8 * outside
    assert typical_distance(logits_of(loaded), logits_of(model)) < 0.05


def test_a_files_tokenizer_serves_transformers(tmp_path, model):
    template = "{% for turn in messages %}{{ turn.content + eos_token }}{% endfor %}"
    keys = vocabulary(add_bos_token=True, bos_token_id=0) | {"tokenizer.chat_template": template}
    tokenizer = pickle.loads(
        pickle.dumps(hf.load_tokenizer(whole_gguf(model, tmp_path / "m", keys)))
    )
    batch = tokenizer(["cabd", "yz"], padding=True, return_special_tokens_mask=True)
    assert batch.input_ids == [[0, 3, 27, 4], [0, 0, 0, 28]]
    assert batch.attention_mask == [[1, 1, 1, 1], [0, 0, 1, 1]]
    assert batch.special_tokens_mask == [[1, 0, 0, 0], [1, 1, 1, 0]]
    assert tokenizer.batch_decode(batch.input_ids, skip_special_tokens=True) == ["cabd", "yz"]
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "ab"}], return_tensors="pt")
    assert tokenizer.decode(chat.input_ids[0]) == "ab<|endoftext|>"
    assert tokenizer.get_vocab() == {token: number for number, token in enumerate(TOKENS)}
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.decode(27)) == (29, 0, "ab")
    with pytest.raises(tw.UnsupportedError, match="takes no new token, as 'new'"):
        tokenizer.add_tokens(["new"])


@pytest.mark.parametrize(
    ("template", "option", "expected"),
    [
        ("{{ 'n' if enable_thinking is false else 'y' }}", None, "y"),
        ("{{ 'n' if enable_thinking is false else 'y' }}", False, "n"),
        ("{{ 'y' if enable_thinking is true else 'n' }}", True, "y"),
        ("<think>{{ '\\n' }}", None, "<think>\n"),
        ("<think>{{ '\\n' }}", False, "<think>\n\n</think>\n\n"),
    ],
)
def test_the_switch_for_thinking(template, option, expected):
    from tilewright.hf._tokenizer import render_chat

    assert render_chat("{{ messages[0].content }}" + template, "a", {}, option) == "a" + expected


def test_the_command_turns_thinking_off(tmp_path, model):
    template = "{{ messages[0].content }}{{ 'bd' if enable_thinking is false }}"
    folder, words = write_folder(model, tmp_path), ("--dtype", "float32", "--max-new-tokens", 8)
    (folder / "chat_template.jinja").write_text(template)
    expected = generate(folder, "cabd", "--raw", *words)[0]
    for source in folder, whole_gguf(model, tmp_path / "m", {"tokenizer.chat_template": template}):
        assert generate(source, "ca", "--no-think", *words)[0] == expected
    assert generate(folder, "ca", *words)[0] != expected


REPOSITORY = """config.json imatrix.gguf mmproj-F16.gguf m-BF16.gguf m-F16.gguf m.Q8_0.gguf
    m-Q2_K.gguf m-Q2_K_L.gguf m-UD-Q2_K.gguf m-UD-Q4_K_XL.gguf m-IQ4_K_M.gguf m-q4_k_m.gguf
    m-q4_k_m-00001-of-00002.gguf m-q4_k_m-00002-of-00002.gguf a-Q5_0.gguf b-Q5_0.gguf
    Q6_K/m-Q6_K-00002-of-00002.gguf Q6_K/m-Q6_K-00001-of-00002.gguf"""


def downloads(name, files):
    with (
        mock.patch("huggingface_hub.list_repo_files", return_value=files.split()) as listed,
        mock.patch("huggingface_hub.hf_hub_download", side_effect=lambda *names: names[1]) as got,
    ):
        first = hf._hub.gguf_of(name)
    listed.assert_called_once_with("owner/m")
    fetched = [call.args[1] for call in got.call_args_list]
    assert first == next(iter(fetched), None)
    return " ".join(fetched)


@pytest.mark.parametrize(
    ("tag", "files", "expected"),
    [
        (":F16", REPOSITORY, "m-F16.gguf"),
        (":q8_0", REPOSITORY, "m.Q8_0.gguf"),
        (":Q2_K", REPOSITORY, "m-Q2_K.gguf"),
        (":UD-Q2_K", REPOSITORY, "m-UD-Q2_K.gguf"),
        (":Q4_K_XL", REPOSITORY, "m-UD-Q4_K_XL.gguf"),
        (":Q6_K", REPOSITORY, "Q6_K/m-Q6_K-00001-of-00002.gguf Q6_K/m-Q6_K-00002-of-00002.gguf"),
        (":b-Q5_0.gguf", REPOSITORY, "b-Q5_0.gguf"),
        ("", REPOSITORY, "m-q4_k_m.gguf"),
        ("", "only.gguf mmproj.gguf", "only.gguf"),
        ("", "model.safetensors m-Q4_K_M.gguf", ""),
        ("", "training_args.bin imatrix_m.gguf dflash-m-Q8_0.gguf m-Q8_0.gguf", "m-Q8_0.gguf"),
    ],
    ids=range(11),
)
def test_the_files_that_a_tag_selects(tag, files, expected):
    assert downloads(f"owner/m{tag}", files) == expected


@pytest.mark.parametrize(
    ("tag", "files", "message"),
    [
        (":Q5_0", REPOSITORY, "has 2 GGUF models for Q5_0; .* colon: a-Q5_0.gguf, b-Q5_0.gguf$"),
        (":K_M", REPOSITORY, "has no GGUF models for K_M; .* m-BF16.gguf, "),
        (":Q4_0", "model.safetensors", "has no GGUF models for Q4_0$"),
        ("", "a.gguf b.gguf", "has 2 GGUF models; "),
    ],
    ids=range(4),
)
def test_a_tag_that_selects_no_one_model(tag, files, message):
    with pytest.raises(ValueError, match=f"^owner/m {message}"):
        downloads(f"owner/m{tag}", files)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of owner/m in a cache of the Hub's client, which is offline."""
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--owner--m", "0" * 40
    for folder in "refs", "blobs", f"snapshots/{commit}":
        (repository / folder).mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    return repository / "snapshots" / commit


def test_a_split_file_in_the_hubs_cache(snapshot, model, path):
    for number, part in enumerate(parts := write_parts(model, snapshot / "m-F32")):
        part.symlink_to(shutil.move(part, snapshot / f"../../blobs/{number}"))
    assert_is(hf.load("owner/m:F32", dtype="float32"), model)
    words = "cabd", "--max-new-tokens", 4
    assert generate("owner/m:f32", *words)[0] == generate(path, *words)[0]
    for name in "hf.co/owner/m:latest", "https://huggingface.co/owner/m:F32":
        assert_is(hf.load(name, dtype="float32"), model)
    refuses("owner/m has no GGUF models for Q8_0; .* m-F32.gguf", "owner/m:Q8_0", "a")
    refuses("owner/n is no file or folder, and cannot be read from the Hub", "owner/n:F32", "a")
    parts[2].unlink()
    refuses("gguf: part 3 of 4 is missing", "owner/m:F32", "a")


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_download_has_the_files_that_the_checkpoint_names(tmp_path, snapshot, is_sharded):
    remote = write(tmp_path / "remote", model := dense_model(), "gptq", shards=1 + is_sharded)
    index, names = remote / "model.safetensors.index.json", ["layers-[0]", "outside"]
    for file, name in zip(sorted(remote.glob("*.safetensors")), names, strict=False):
        file.rename(remote / f"{name}.safetensors")
        if is_sharded:
            index.write_text(index.read_text().replace(file.stem, name))
    if is_sharded:
        (remote / "consolidated.safetensors").touch()

    def download(name, allow_patterns, **_):
        for file in hub.utils.filter_repo_objects(
            os.listdir(remote), allow_patterns=allow_patterns
        ):
            shutil.copy(remote / file, snapshot)
        return snapshot

    shutil.copy(remote / "config.json", snapshot)
    with mock.patch("huggingface_hub.snapshot_download", download):
        assert_same_weights(hf.load("owner/m"), model)
    assert not (snapshot / "consolidated.safetensors").exists()


def test_a_folder_with_one_gguf_model_stands_for_it(tmp_path, model):
    """Repositories of GGUF files often have a config too."""
    (folder := tmp_path / "repository/F32").mkdir(parents=True)
    write_parts(model, folder / "m")
    (folder.parent / "mmproj-F16.gguf").touch()
    (folder.parent / "config.json").write_text('{"model_type": "llama"}')
    for name in folder, folder.parent:
        assert_is(hf.load(name, dtype="float32"), model)
    (write_folder(model, folder.parent) / "model.safetensors").unlink()
    words = "cabd", "--max-new-tokens", 4
    assert generate(folder.parent, "--gguf", folder, *words)[0] == generate(folder, *words)[0]
    (folder / "other.GGUF").touch()
    refuses(".* has 2 GGUF models; name one: .*m-00001-of-00004.gguf, .*other.GGUF", folder, "a")


@pytest.mark.parametrize(
    ("name", "part", "advice"),
    [
        ("m.gguf.part1of2", slice(9000), "join the pieces with cat"),
        ("m.gguf-split-b", slice(9000, None), "join the pieces with cat"),
        ("model.safetensors", slice(8, None), "name its folder"),
    ],
)
def test_a_file_that_is_only_a_part_says_what_to_do(tmp_path, path, name, part, advice):
    (tmp_path / name).write_bytes(path.read_bytes()[part])
    refuses(f"gguf: .*{name} is .*{advice}", tmp_path / name, "a")


def test_a_file_that_exceeds_the_memory_is_mapped(tmp_path, model):
    if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
        pytest.skip("this system reserves memory for every private mapping")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    os.truncate(path := whole_gguf(model, tmp_path / "sparse.gguf"), 3 * memory)
    assert_is(hf.load(path, dtype="float32"), model)
    path.unlink()


def test_a_checkpoint_in_the_hubs_cache(snapshot, model):
    write_folder(model, snapshot)
    assert_is(hf.load("owner/m"), model)
