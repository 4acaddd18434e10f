"""Prints results as a Markdown table, and draws them as a chart."""

from pathlib import Path

from bench.harness import OURS, Result


def _peers(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(name for r in results for name in r.seconds if name != OURS))


def _speed(result: Result, name: str, digits: int) -> str:
    """Tokens per second for a whole model, and otherwise milliseconds."""
    if result.tokens:
        return f"{result.tokens / result.median(name):.1f}"
    return f"{result.median(name) * 1e3:.{digits}g}"


def _over_the_best(result: Result) -> str:
    best = min(_peers([result]), key=result.median, default=None)
    return f"{result.speedup(best)[1]:.2f}x" if best else ""


def _share(result: Result, floor: float) -> str:
    return f"{floor / result.median():.0%}" if floor else ""


def cells(result: Result, peers: list[str], with_l2: bool = False) -> list[str]:
    row = [
        result.case,
        result.isa,
        str(result.threads or ""),
        _speed(result, OURS, 3),
        _share(result, result.floor_seconds),
        *[_share(result, result.l2_floor_seconds)] * with_l2,
    ]
    for peer in peers:
        if peer in result.seconds:
            low, middle, high = result.speedup(peer)
            row += [_speed(result, peer, 4), f"{middle:.2f}x ({low:.2f}-{high:.2f})"]
        else:
            row += ["", ""]
    return row


def line(result: Result) -> str:
    """Formats one result for the log, with the name of each peer."""
    parts = ["  ".join(cells(result, [], bool(result.l2_floor_seconds)))]
    for peer in _peers([result]):
        name = " ".join(filter(None, (peer, result.variants.get(peer))))
        parts.append(" ".join([name, *cells(result, [peer])[-2:]]))
    return " | ".join(parts)


def table(results: list[Result]) -> str:
    peers = _peers(results)
    unit = "tokens/s" if results[0].tokens else "ms"
    with_l2 = any(result.l2_floor_seconds for result in results)
    header = ["Case", "ISA", "Threads", unit, "Of ceiling", *["Of L2 loop"] * with_l2]
    header += [title for peer in peers for title in (f"{peer} {unit}", "Speed-up")]
    rows = [header, *(cells(result, peers, with_l2) for result in results)]
    if results[0].tokens and len(peers) > 1:
        last = ["Over the best", *map(_over_the_best, results)]
        rows = [[*row, cell] for row, cell in zip(rows, last, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)


def chart(results: list[Result], title: str, path: Path) -> None:
    """Draws the speed-up over the first peer, as a bar with quartiles per case and thread count."""
    from matplotlib import figure, rc_context

    peer = _peers(results)[0]
    results = [r for r in results if peer in r.seconds]
    cases = list(dict.fromkeys(r.case for r in results))
    series = list(dict.fromkeys((r.isa, r.threads) for r in results))
    canvas = figure.Figure(figsize=(8, 1.3 + 0.17 * len(results)), layout="constrained")
    axes = canvas.subplots()
    height = 0.8 / len(series)
    for number, (isa, threads) in enumerate(series):
        chosen = [r for r in results if (r.isa, r.threads) == (isa, threads)]
        ratios = [r.speedup(peer) for r in chosen]
        bars = axes.barh(
            [cases.index(r.case) - 0.4 + (number + 0.5) * height for r in chosen],
            [middle for _, middle, _ in ratios],
            height,
            xerr=[[m - low for low, m, _ in ratios], [high - m for _, m, high in ratios]],
            error_kw={"linewidth": 0.6},
            label=f"{isa}, {threads} thread{'s' * (threads > 1)}",
        )
        axes.bar_label(bars, fmt="%.1fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), cases)
    axes.set_ylim(len(cases) - 0.4, -0.6)
    axes.set_xlabel(f"times as fast as {peer}")
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    canvas.suptitle(title, fontsize=10)
    canvas.legend(loc="outside lower center", ncols=len(series), frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        canvas.savefig(path)
