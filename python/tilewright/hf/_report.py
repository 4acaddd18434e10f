"""What `patch` returns."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Report:
    """What `patch` did. Its dicts are keyed by the name of a module or a weight.

    `replaced` has the kind of each layer that runs on Tilewright. `left` has the reason for each
    token mixer, linear, MLP, RMS norm, router or set of experts that does not. `widened` has the
    weights that are quantised in the file but held dense, such as those of a type that has no
    kernel.

    `no_program` says why decode steps will run layer by layer, or is None if each will replay one
    program. `replayed` and `declined` go on counting as the model runs: the steps that replayed a
    program, and by reason those that did not. `looped` counts the replayed steps that Tilewright's
    own loop ran for `generate`, and `stock_loops` by reason the calls that took transformers'.

    `prompts` counts the calls with several new tokens that replayed a program, and `pieces` their
    replays. `declined_prompts` counts by reason those that ran layer by layer."""

    replaced: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    widened: dict[str, str] = field(default_factory=dict)
    no_program: str | None = None
    replayed: int = 0
    declined: Counter[str] = field(default_factory=Counter)
    looped: int = 0
    stock_loops: Counter[str] = field(default_factory=Counter)
    prompts: int = 0
    pieces: int = 0
    declined_prompts: Counter[str] = field(default_factory=Counter)

    def _prompt_lines(self) -> list[str]:
        lines = [f"prompts that replayed a program: {self.prompts}, in {self.pieces} pieces"]
        return lines * bool(self.prompts) + [
            f"prompts that ran layer by layer: {n}, as {why}"
            for why, n in self.declined_prompts.items()
        ]

    def decode_steps(self) -> str:
        """Returns the lines of the report that say how decode steps run."""
        if self.replayed or self.declined:
            lines = [f"decode steps that replayed a program: {self.replayed}"]
            lines[0] += f", {self.looped} of them in Tilewright's loop" * bool(self.looped)
        elif self.no_program:
            return f"decode steps run layer by layer: {self.no_program}"
        else:
            lines = ["decode steps replay a program"]
        lines += [f"and that ran layer by layer: {n}, as {why}" for why, n in self.declined.items()]
        for why, n in self.stock_loops.items():
            lines.append(f"calls of generate that ran transformers' loop: {n}, as {why}")
        return "\n".join(lines)

    def __str__(self) -> str:
        def counted(kinds: dict[str, str]) -> str:
            return ", ".join(f"{count} {kind}" for kind, count in Counter(kinds.values()).items())

        lines = [f"replaced {counted(self.replaced) or 'nothing'}"]
        lines += [f"widened weights: {counted(self.widened)}"] * bool(self.widened)
        for why, count in Counter(self.left.values()).items():
            first = next(name for name in self.left if self.left[name] == why)
            lines.append(f"left {first}{f' and {count - 1} more' * (count > 1)}: {why}")
        return "\n".join([*lines, *self._prompt_lines(), self.decode_steps()])
