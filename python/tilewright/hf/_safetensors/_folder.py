"""Makes a model from a folder of safetensors, whose quantised weights stay quantised.

Every parameter is matched with its tensors by the headers alone, before any is read. Bytes that the
kernels can read as they are stay mapped. The others are read a piece at a time, without a mapping,
into their final place. So the model takes about the size of its files, also while it is loaded."""

import copy
import ctypes
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import is_peft_available

from ..._library import UnsupportedError
from .. import _checkpoint, _hub, _progress
from .._calls import DTYPES, Module, Tensor
from .._packed import Packed, replace
from .._recorded._families import FAMILIES
from ._file import DTYPES as STORED_DTYPES
from ._file import Stored, require_known_dtype, tensors_in, weight_patterns
from ._layouts import FLOATS, Layout, Parts, Shape, Wanted
from ._schemes import NoLayoutError, scheme_of

Advance = Callable[[int], object]  # Counts the bytes that have been loaded.
_LIBC = ctypes.CDLL(None)
_CODES = "weight", "weight_packed", "weight_blocks", "qweight"
# A stack's halves, under the two sets of names that checkpoints give each expert's matrices.
_EXPERT_NAMES = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}
# Activations and the KV cache are not quantised, and the model makes its own masks and frequencies.
_NEEDLESS = re.compile(
    r"[._]((input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)"
    r"|[kv]_proj\.[kv]_bias|inv_freq|masked_bias)$|\.(attn|attention)\.bias$"
)


@dataclass(frozen=True)
class _Source:
    """The tensors of one matrix, or of any parameter in floats, which has no layout."""

    layout: Layout | None
    parts: Parts
    shape: Shape

    @property
    def first(self) -> Stored:
        return next(iter(self.parts.values()))

    @property
    def format(self) -> str:
        return self.layout.format if self.layout else "floats"

    @property
    def is_packed(self) -> bool:
        return self.layout is not None and not self.layout.is_widened

    def read_into(self, out: Tensor) -> Tensor:
        """Gives the values of a source that is not packed."""
        if self.layout:
            return out.copy_(self.layout.convert(self.parts, self.shape)["values"])
        self.first.read_into(out)
        return out

    @property
    def kind(self) -> object:
        """What the matrices of a stack must have in common."""
        scales = self.parts.get("scales") or self.parts.get("weight_scale")
        return self.layout and (self.format, scales and (scales.dtype, scales.shape))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())


@dataclass(frozen=True)
class _Plan:
    """A parameter's one source, or for each half of a stack those of its experts."""

    halves: list[list[_Source]]
    is_stacked_here: bool = False

    @property
    def nbytes(self) -> int:
        return sum(source.nbytes for half in self.halves for source in half)


class _Checkpoint:
    """The tensors under the model's names. `unused` has those that no parameter has taken yet."""

    def __init__(
        self, folder: Path, tensors: dict[str, Stored], scheme: list[Layout], model: Module
    ) -> None:
        self.folder, self._scheme = folder, scheme
        transforms = get_model_conversion_mapping(model, add_legacy=False)
        renamings = [one for one in transforms if isinstance(one, WeightRenaming)]
        self._converters = [one for one in transforms if isinstance(one, WeightConverter)]
        prefix, inner = model.base_model_prefix, dict(model.base_model.named_children())
        self.unused: dict[str, Stored] = {}
        for key, stored in tensors.items():
            name = rename_source_key(key, renamings, [])[0]
            if model.base_model is not model and name.partition(".")[0] in inner:
                name = f"{prefix}.{name}"  # It is named from the base model.
            if self.unused.setdefault(name, stored) is not stored:
                raise ValueError(f"{stored} and {self.unused[name].name} are both {name}")

    def _key(self, name: str, part: str) -> str:
        """A stack has no `.weight` in its name, so its `weight_scale` is `name_scale`."""
        if name.endswith(".weight"):
            return name.removesuffix("weight") + part
        return name + part.removeprefix("weight") if part.startswith("weight") else f"{name}.{part}"

    def find(self, name: str) -> Stored | None:
        """Returns the tensor with a parameter's values or codes."""
        return next(filter(None, (self.unused.get(self._key(name, part)) for part in _CODES)), None)

    def _faults(self, name: str, wanted: dict[str, Wanted]) -> list[str]:
        faults = []
        for part, one in wanted.items():
            stored = self.unused.get(key := self._key(name, part))
            if stored is None and not one.is_optional:
                faults.append(f"the weights of {self.folder} lack {key}")
            elif stored is not None and not one.fits(stored):
                require_known_dtype(stored)
                faults.append(
                    f"{stored} is {stored.dtype} {[*stored.shape]}, and the config expects "
                    f"{' or '.join(one.dtypes)} {[*one.shape]}"
                )
        return faults

    def _take_floats(self, name: str, shape: Shape) -> _Source:
        stored = self.unused.pop(name)
        if stored.shape != shape:
            raise ValueError(
                f"expected {[*shape]} for {stored.name} by the config, "
                f"got {[*stored.shape]} in {stored.file.path}"
            )
        return _Source(None, {"weight": stored}, shape)

    def _take_quantised(self, name: str, shape: Shape, codes: Stored) -> _Source:
        """Takes the first layout that fits, or else refuses with a fault of the nearest."""
        nearest = []
        for layout in self._scheme:
            wanted = layout.wanted(shape)
            keys = {part: self._key(name, part) for part in wanted}
            own = next(iter(wanted))
            if self.unused.get(keys[own]) is not codes or (shape[2:] and not layout.has_stacks):
                continue
            if shape[-1] % layout.columns:
                cause = f"has {shape[-1]} columns, and {layout.format} needs a multiple of"
                faults = [f"{codes} {cause} {layout.columns}"]
            elif not (faults := self._faults(name, wanted)):
                parts = {p: self.unused.pop(key) for p, key in keys.items() if key in self.unused}
                return _Source(layout, parts, shape)
            nearest.append((not wanted[own].fits(codes), len(faults), faults[0]))
        if nearest:
            raise ValueError(min(nearest, key=lambda found: found[:2])[2])
        raise UnsupportedError(f"{codes} is {codes.dtype}, and the config has no scheme for it")

    def take(self, name: str, like: Tensor, quantised: Shape | None) -> _Source:
        """`quantised` is the shape in which the tensor is quantised, or None if it must not be."""
        if (stored := self.find(name)) is None:
            for key, other in self.unused.items():
                owner, _, part = key.rpartition(".")
                dense = f"{owner}.weight" if part in _CODES else key
                if dense != name == rename_source_key(dense, [], self._converters)[0]:
                    raise UnsupportedError(f"{other} needs a conversion that is not supported")
            raise ValueError(f"the weights of {self.folder} lack {name}")
        require_known_dtype(stored)
        is_plain = stored.dtype in FLOATS or not like.is_floating_point()
        if is_plain and stored is self.unused.get(name):
            return self._take_floats(name, (*like.shape,))
        if quantised is None:
            raise UnsupportedError(f"{stored} is {stored.dtype}, but its layer needs floats")
        return self._take_quantised(name, quantised, stored)

    def _experts(self, stack: str, like: Tensor) -> _Plan:
        owner, _, own_name = stack.rpartition(".")
        choices = _EXPERT_NAMES[own_name]
        found = (n for n in choices if self.find(f"{owner}.0.{n[0]}.weight"))
        names = next(found, choices[0])
        one = like[0, : like.shape[1] // len(names)]
        halves = [
            [self.take(f"{owner}.{e}.{name}.weight", one, (*one.shape,)) for e in range(len(like))]
            for name in names
        ]
        for half in halves:
            for source in half:
                is_mixed = source.is_packed != halves[0][0].is_packed
                if is_mixed or source.kind != half[0].kind:
                    other = (halves[0] if is_mixed else half)[0]
                    raise UnsupportedError(
                        f"{source.first} is in {source.format}, but not as {other.first.name} in "
                        f"{other.format} is; the experts of a layer must be stored alike"
                    )
        return _Plan(halves, is_stacked_here=True)

    def plan(self, name: str, module: Module, like: Tensor) -> _Plan:
        own_name, shape = name.rpartition(".")[2], (*like.shape,)
        quantised: Shape | None = None
        if hasattr(module, "_apply_gate") and own_name in _EXPERT_NAMES:
            if not self.find(name) and module.is_concatenated and not module.is_transposed:
                return self._experts(name, like)
            if not module.is_transposed:
                quantised = shape
            elif f"{name}_blocks" in self.unused:
                quantised = shape[0], shape[2], shape[1]
        elif own_name == "weight" and like.ndim == 2 and _is_a_matrix(module):
            quantised = shape
        source = self.take(name, like, quantised)
        if rename_source_key(name, [], self._converters)[1] is not None:
            raise UnsupportedError(f"{source.first} needs a conversion that is not supported")
        return _Plan([[source]])

    def refuse_the_rest(self, model: Module) -> None:
        modules = _checkpoint.modules_of(model)
        for name, stored in sorted(self.unused.items()):
            # Within a layer, any tensor matters as a weight would.
            matters = any(_checkpoint.matters(modules, key) for key in (name, f"{name}.weight"))
            if matters and not _NEEDLESS.search(name) and not _is_an_empty_bias(stored):
                raise ValueError(
                    f"the config of {self.folder} has no place for {stored.name}, "
                    f"in {stored.file.path.name}"
                )


def _is_an_empty_bias(stored: Stored) -> bool:
    """AutoGPTQ gives every linear a bias."""
    return stored.name.endswith(".bias") and stored.dtype in FLOATS and not stored.read().any()


def _is_a_router(module: Module) -> bool:
    return type(module).__name__.endswith("Router")


def _is_a_matrix(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear | torch.nn.Embedding) or _is_a_router(module)


def _floats(source: _Source, like: Tensor) -> Tensor:
    if STORED_DTYPES[source.first.dtype] == like.dtype:
        return source.first.mapped()
    return source.read_into(torch.empty_like(like, device="cpu"))


def _stacked_floats(plan: _Plan, like: Tensor, advance: Advance) -> Tensor:
    stack = torch.empty_like(like, device="cpu")
    for half, sources in zip(stack.chunk(len(plan.halves), 1), plan.halves, strict=True):
        for matrix, source in zip(half, sources, strict=True):
            source.read_into(matrix)
            advance(source.nbytes)
    return stack


def _fields(source: _Source, get: Callable[[Stored], Tensor]) -> dict[str, Tensor]:
    assert source.layout
    fields = source.layout.convert(source.parts, source.shape)
    fields = {name: get(x) if isinstance(x, Stored) else x for name, x in fields.items()}
    if fields["codes"].dtype == torch.int32:
        fields["codes"] = fields["codes"].view(torch.uint8)
    return fields | {"codes": fields["codes"].view(*source.shape[:-1], -1)}


def _stacked_fields(sources: list[_Source], advance: Advance) -> dict[str, Tensor]:
    """Only some experts may have zero points or a column order. The others get the defaults."""
    stacks: dict[str, Tensor] = {}
    for number, source in enumerate(sources):
        for name, part in _fields(source, Stored.read).items():
            if name not in stacks:
                stacks[name] = part.new_empty(len(sources), *part.shape)
                if name == "zeros":
                    stacks[name].fill_(8)
                elif name == "column_order":
                    stacks[name][:] = torch.arange(len(part), device="cpu")
            stacks[name][number] = part
        advance(source.nbytes)
    return stacks


def _read(plan: _Plan, like: Tensor, module: Module, advance: Advance) -> Tensor:
    first = plan.halves[0][0]
    if not plan.is_stacked_here:
        if not first.is_packed:
            weight = _floats(first, like)
        else:
            transposed = like.ndim == 3 and module.is_transposed
            fields = _fields(first, Stored.mapped)
            weight = Packed(like.shape, like.dtype, first.format, transposed=transposed, **fields)
        advance(first.nbytes)
        return weight
    if not first.is_packed:
        return _stacked_floats(plan, like, advance)
    fields = _stacked_fields(plan.halves[0], advance)
    for up in plan.halves[1:]:  # It stays apart from the gate, since it has scales of its own.
        shape = len(up), *up[0].shape
        fields["tail"] = Packed(shape, like.dtype, up[0].format, **_stacked_fields(up, advance))
    return Packed(like.shape, like.dtype, first.format, **fields)


def _dtype_of(config: Any, tensors: dict[str, Stored]) -> Any:
    """The config's, or else that of the largest tensor of floats."""
    floats = [stored for stored in tensors.values() if stored.dtype in FLOATS]
    largest = max(floats, key=lambda stored: stored.nbytes, default=None)
    stated = config.dtype, config.get_text_config().dtype, largest and STORED_DTYPES[largest.dtype]
    return next((dtype for dtype in stated if dtype in DTYPES), torch.float32)


def _without_weights(name: str, config: Any, dtype: Any) -> Module:
    from accelerate import init_empty_weights

    config = copy.deepcopy(config)
    text = config.get_text_config()
    if getattr(config, "tie_word_embeddings", False):
        text.tie_word_embeddings = True
    for part in config, text:  # The model is saved with dense weights.
        for key in "quantization_config", "compression_config":
            vars(part).pop(key, None)
    with _checkpoint.reading("config", name), torch.device("cpu"), init_empty_weights():
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def _are_equal(first: _Plan, second: _Plan) -> bool:
    one, other = first.halves[0][0], second.halves[0][0]
    if one.layout or other.layout or one.first.dtype != other.first.dtype:
        return False
    pairs = zip(one.first.pieces(), other.first.pieces(), strict=True)
    return all(ours.equal(theirs) for (_, ours), (_, theirs) in pairs)


def _plans(model: Module, checkpoint: _Checkpoint) -> tuple[dict[str, _Plan], dict[str, str]]:
    """Returns a plan for each parameter and persistent buffer, but for those that are tied to
    another. As in transformers, a tie is broken if the files have other values for each."""
    state, plans, ties = model.state_dict(), {}, {}
    for target, source in model.all_tied_weights_keys.items():
        if not checkpoint.find(target):
            ties[target] = source
        elif not checkpoint.find(source):
            ties[source] = target
    for name, like in state.items():
        if name not in ties:
            plans[name] = checkpoint.plan(name, model.get_submodule(name.rpartition(".")[0]), like)
    for target, source in [*model.all_tied_weights_keys.items()]:
        if target in plans and source in plans:
            if _are_equal(plans[target], plans[source]):
                ties[target] = source
                del plans[target]
            else:
                del model.all_tied_weights_keys[target]
                model.config.tie_word_embeddings = False
    checkpoint.refuse_the_rest(model)
    return plans, ties


def _fill(model: Module, checkpoint: _Checkpoint, progress: bool) -> dict[str, str]:
    def place(name: str) -> tuple[Module, str]:
        owner, _, own_name = name.rpartition(".")
        return model.get_submodule(owner), own_name

    plans, ties = _plans(model, checkpoint)
    widened: dict[str, str] = {}
    wider = model._get_dtype_plan(model.dtype)
    with _progress.bar(sum(plan.nbytes for plan in plans.values()), progress) as bar:
        for name, plan in plans.items():
            module, own_name = place(name)
            like = getattr(module, own_name).detach()
            if any(re.search(pattern, name) for pattern in wider) and like.is_floating_point():
                like = like.float()
            weight = _read(plan, like, module, bar.update)
            if layout := plan.halves[0][0].layout:
                _LIBC.malloc_trim(0)  # The holes that temporaries leave would add a tenth.
                widened |= {name: layout.format} if layout.is_widened else {}
            # Routers and the shared expert's gate are small, and are fused only as floats.
            if type(weight) is Packed and (
                _is_a_router(module) or len(weight) == 1 == like.ndim - 1
            ):
                widened[name], weight = weight.format, weight.dense()
            if own_name in module._buffers:
                module._buffers[own_name] = weight
            else:
                replace(
                    [place(name), *(place(tied) for tied in ties if ties[tied] == name)], weight
                )
    return widened


def _by_transformers(name: str, config: Any, dtype: Any, refusal: str) -> Module:
    """transformers may load what is refused here, if the method's package is installed."""
    if not any(hasattr(part, "quantization_config") for part in (config, config.get_text_config())):
        raise UnsupportedError(refusal)
    try:
        return _checkpoint.load(name, config, dtype)
    except ValueError as cause:
        raise UnsupportedError(f"{refusal}. With transformers: {cause}") from cause


def load(name: str, config: Any, *, dtype: Any, progress: bool) -> tuple[Module, dict[str, str]]:
    """Returns the model, which is not patched yet, and the formats of the weights that were widened
    to floats. transformers loads what is not in safetensors, what is quantised in another way,
    what has a PEFT adapter, and the unquantised models of families that have no decode program."""
    with _checkpoint.reading("config", name):
        folder = _hub.folder_of(name, ["*.json"])  # A refusal would waste the weights' download.
    try:
        scheme = scheme_of(folder, config)
    except NoLayoutError as refusal:
        return _by_transformers(name, config, dtype, str(refusal)), {}
    if scheme is None or (is_peft_available() and (folder / "adapter_config.json").exists()):
        return _checkpoint.load(name, config, dtype), {}
    patterns = weight_patterns(folder, bool(scheme))
    with _checkpoint.reading("weights", name):
        folder = _hub.folder_of(name, patterns)
    tensors = tensors_in(folder, bool(scheme))
    if scheme and tensors is None:
        return _by_transformers(name, config, dtype, f"{folder} has no model.safetensors"), {}
    is_known = config.get_text_config().model_type.removesuffix("_text") in FAMILIES
    if tensors is None or not (scheme or is_known):
        return _checkpoint.load(name, config, dtype), {}
    model = _without_weights(name, config, dtype or _dtype_of(config, tensors))
    with torch.inference_mode(False):
        return model, _fill(model, _Checkpoint(folder, tensors, scheme, model), progress)
