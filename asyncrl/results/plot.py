"""A comparison as a figure: the curves with their bands, and beside them each seed's last value."""

import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from asyncrl.errors import ConfigError
from asyncrl.results.curves import aligned, curves_of
from asyncrl.units import plural

if TYPE_CHECKING:
    from asyncrl.results.comparison import Score

_POINTS = 500
#: Okabe and Ito's, which colour-blind readers can tell apart, and one of Tol's in place of their yellow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#332288", "#000000")
_TITLES = {"return_mean": "mean return", "eval/return_mean": "mean return in evaluation"}


def draw(scores: list[Score], metric: str) -> Figure:
    """The best groups get a colour each. Any others are thin grey lines."""
    scores = [score for score in scores if score.counted]
    named = scores[: len(_COLOURS)]
    labels = [_label(score) for score in named]
    legend_lines = sum(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(8, 4 + 0.2 * legend_lines), layout="constrained")
    curves, ends = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    for score, colour, label in zip(named, _COLOURS, labels, strict=False):
        _draw_curve(curves, score, metric, colour, label)
    for score in scores[len(named) :]:
        _draw_curve(curves, score, metric, "0.8", None)
    for place, (score, colour) in enumerate(zip(named, _COLOURS, strict=False)):
        if score.low is not None and score.high is not None:
            ends.vlines(place, score.low, score.high, color=colour, alpha=0.3, linewidth=7)
        ends.plot([place] * len(score.values), score.values, ".", color=colour)
        ends.plot([place], np.array([score.mean]), "_", color=colour, markersize=13, markeredgewidth=2)

    curves.set_xlabel("env steps")
    curves.set_ylabel(_TITLES.get(metric, metric), parse_math=False)
    curves.set_xlim(left=0)
    curves.xaxis.set_major_formatter(EngFormatter(sep=""))
    curves.ticklabel_format(axis="y", useOffset=False)
    curves.set_title("Mean over seeds, with its 95% confidence interval", loc="left", fontsize="medium")
    ends.set(xticks=[], xlim=(-0.7, len(named) - 0.3))
    ends.set_title("At the end", loc="left", fontsize="medium")
    for axes in (curves, ends):
        axes.grid(axis="y", color="0.9")
        axes.set_axisbelow(True)
        axes.spines[["top", "right"]].set_visible(False)
    if not any(np.size(line.get_xdata()) for line in curves.lines):  # a total, such as restarts, has no curve
        curves.set_visible(False)
        ends.set_subplotspec(curves.get_gridspec()[:])
        ends.set_ylabel(metric, parse_math=False)
        ends.tick_params(labelleft=True)
    if named:
        others = f"In grey: {plural(len(scores) - len(named), 'more group')}" if scores != named else None
        legend = figure.legend(
            *curves.get_legend_handles_labels(), loc="outside lower left", frameon=False, title=others, alignment="left"
        )
        for text in legend.get_texts():
            text.set_parse_math(False)  # a setting may hold dollar signs
    return figure


def save(scores: list[Score], metric: str, path: Path) -> None:
    try:
        draw(scores, metric).savefig(path, dpi=200)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write the plot to {path}: {error}") from None


def _draw_curve(axes: Axes, score: Score, metric: str, colour: str, label: str | None) -> None:
    x, (result,) = aligned([[curves_of(run.folder, _POINTS) for run in score.counted]], metric, _POINTS)
    whole = result.runs == len(score.counted)  # past the shortest run, it would be the mean of the survivors
    width, layer = (1.6, 3) if label else (0.8, 1)
    style = "-" if score.finished else "--"
    axes.plot(x[whole], result.mean[whole], style, color=colour, label=label, linewidth=width, zorder=layer)
    if label:
        axes.fill_between(x[whole], result.low[whole], result.high[whole], color=colour, alpha=0.15, linewidth=0)


def _label(score: Score) -> str:
    facts = "; ".join([plural(len(score.counted), "run"), *score.notes])
    return textwrap.fill(f"{score.group.label}  ({facts})", 95, max_lines=3)
