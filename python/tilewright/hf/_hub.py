"""Finds a model's files in a folder, on the Hugging Face Hub, or without a connection in the Hub
client's cache."""

import re
from pathlib import Path

import huggingface_hub

_USUAL_TYPES = "Q4_K_M", "Q8_0"  # As in llama.cpp.
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
# Vision towers, importance matrices and draft heads lie beside the models.
_OTHERS = re.compile(r"(?i)mmproj|^imatrix|imatrix\.gguf$|^(mtp|dflash|dspark|eagle3)[-_]")
_CHECKPOINT = re.compile(r"\.safetensors$|pytorch_model.*\.bin$")


def without_host(name: str) -> str:
    """Takes a repository as a browser or Ollama writes it."""
    return re.sub(r"^(https://)?(hf|huggingface)\.co/|:latest$", "", name)


def _listing(repo: str) -> list[str]:
    try:
        return list(huggingface_hub.list_repo_files(repo))
    except Exception as cause:  # Each HTTP client has its own errors.
        try:  # Without a pattern, the client refuses a snapshot that lacks some of the files.
            folder = Path(
                huggingface_hub.snapshot_download(repo, local_files_only=True, allow_patterns=[])
            )
        except (OSError, ValueError):
            raise ValueError(
                f"{repo} is no file or folder, and cannot be read from the Hub: {cause}"
            ) from cause
        return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _models(files: list[str]) -> dict[str, list[str]]:
    """Returns the files of each GGUF model, by its name without the parts' numbers."""
    found: dict[str, list[str]] = {}
    for file in sorted(files):
        if file.lower().endswith(".gguf") and not _OTHERS.search(Path(file).name):
            found.setdefault(_PART.sub("", file), []).append(file)
    # Some repositories have a model both whole and in parts.
    return {name: [name] if name in parts else parts for name, parts in found.items()}


def _matching(names: list[str], tag: str) -> list[str]:
    """The tag is a file's name or a whole word of it, so F16 is not BF16 and Q2_K not Q2_K_L."""
    word = re.compile(rf"(^|[-.]|(?<![0-9k])_){re.escape(tag)}(?=[-.]|$)", re.IGNORECASE)
    exact = [name for name in names if _PART.sub("", tag) in (name, Path(name).name)]
    found = exact or [name for name in names if word.search(Path(name).name)]
    # unsloth's UD-Q2_K is another file than its Q2_K.
    return [name for name in found if f"ud-{tag}".lower() not in name.lower()] or found


def gguf_of(name: str) -> str | None:
    """Downloads the GGUF model that `repo:QUANT` or `repo` names, and returns its first file.
    Returns None for a repository that has a checkpoint for transformers."""
    repo, _, tag = name.partition(":")
    files = _listing(repo)
    models = _models(files)
    if not tag and (not models or any(map(_CHECKPOINT.search, files))):
        return None
    choices = (_matching([*models], wanted) for wanted in ([tag] if tag else _USUAL_TYPES))
    found = next(filter(None, choices), [] if tag else [*models])
    if len(found) != 1:
        raise ValueError(
            f"{repo} has {len(found) or 'no'} GGUF models{f' for {tag}' * bool(tag)}"
            + f"; put one of these after the colon: {', '.join(found or models)}" * bool(models)
        )
    first, *_ = (huggingface_hub.hf_hub_download(repo, file) for file in models[found[0]])
    return str(first)


def gguf_in(folder: Path) -> str | None:
    """Returns the first file of a folder's one GGUF model, or None if the folder has none or is a
    checkpoint."""
    files = [path.name for path in folder.glob("[!.]*")]
    if any(map(_CHECKPOINT.search, files)):
        return None
    models = _models([*files, *(str(p.relative_to(folder)) for p in folder.glob("[!.]*/[!.]*"))])
    firsts = [str(folder / parts[0]) for parts in models.values()]
    if firsts[1:]:
        raise ValueError(f"{folder} has {len(firsts)} GGUF models; name one: {', '.join(firsts)}")
    return next(iter(firsts), None)


def folder_of(name: str, patterns: list[str]) -> Path:
    """Returns a checkpoint's folder. From the Hub it first downloads the files that match."""
    if Path(name).is_dir():
        return Path(name)
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
