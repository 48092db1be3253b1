"""The charts: the README's gains, and time against job count for each route."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from benchmark import table
from benchmark.targets import Records, rungs

# Colours that stay apart for colour-blind readers, and a marker each for those who print.
_LINES = {
    "pbsreset-qdel": ("qdel", "#D55E00", "s"),
    "pbsreset-fast-kill": ("fast-kill", "#0072B2", "^"),
    "pbsreset-restore": ("restore", "#009E73", "D"),
    "pbsreset": ("auto", "#000000", "o"),
}


def draw(records: Records, file: Path) -> None:
    ladders = {kind: found for kind in ("running", "queued") if (found := rungs(records, kind))}
    if not ladders:
        raise ValueError("the chart needs results of the crossover cases; run them first")
    figure = Figure(figsize=(9, 4.2), layout="constrained", facecolor="white")
    figure.suptitle("Time to reset OpenPBS to a baseline, by strategy (lower is better)")
    panels = figure.subplots(1, len(ladders), sharey=True, squeeze=False)[0]
    for panel, (kind, ladder) in zip(panels, ladders.items()):
        for contender, (label, colour, marker) in _LINES.items():
            points = [
                (record.size[kind], time)
                for record in ladder.values()
                if (time := record.seconds(contender))
            ]
            counts = [count for count, _ in points]
            style = {"linestyle": "--", "markersize": 11, "fillstyle": "none"}
            panel.plot(
                counts,
                [time.median for _, time in points],
                label=label,
                color=colour,
                marker=marker,
                **(style if label == "auto" else {}),
            )
            lows, highs = [time.low for _, time in points], [time.high for _, time in points]
            panel.vlines(counts, lows, highs, color=colour)
        panel.set(xscale="log", yscale="log", xlabel=f"{kind.capitalize()} jobs")
        panel.set_xticks([record.size[kind] for record in ladder.values()])
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
            axis.set_minor_formatter(NullFormatter())
        panel.tick_params(which="minor", length=0)
        panel.grid(color="#e4e4e4")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Seconds until clean and healthy")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    _save(figure, file)


def draw_gains(rows: Sequence[tuple[str, str, float, float]], file: Path) -> None:
    """Each row is a title, a rival, our seconds and the rival's. Each has a scale of its own."""
    if not rows:
        raise ValueError("there are no results to draw yet")
    figure = Figure(figsize=(8, 0.5 + 0.78 * len(rows)), layout="constrained", facecolor="white")
    figure.suptitle("Time taken, with each pair to its own scale (shorter is better)", fontsize=11)
    for panel, (title, rival, ours, theirs) in zip(
        figure.subplots(len(rows), squeeze=False).flat, rows
    ):
        bars = panel.barh([1, 0], [ours, theirs], height=0.8, color=["#0072B2", "#b4b4b4"])
        labels = [
            f"{table.figure(ours)} s  pbsreset, {theirs / ours:.1f} times as fast",
            f"{table.figure(theirs)} s  {rival}",
        ]
        panel.bar_label(bars, labels, padding=4, fontsize=9)
        panel.set_title(title, loc="left", fontsize=10, fontweight="bold", pad=3)
        panel.set_xlim(0, 1.7 * max(ours, theirs))
        panel.set_axis_off()
    _save(figure, file)


def _save(figure: Figure, file: Path) -> None:
    # The same results give the same file, and its text stays text.
    with matplotlib.rc_context({"svg.hashsalt": "pbsreset", "svg.fonttype": "none"}):
        figure.savefig(file, dpi=130, metadata={"Date": None, "Creator": None})
