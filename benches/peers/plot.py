#!/usr/bin/env python3
"""Draws chipfork's wins and losses from the JSON of `bench` and of `benches/peers/run`."""

import argparse
import json
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

try:
    import matplotlib as mpl
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
except ImportError:
    sys.exit("plot: matplotlib is missing: pip install matplotlib")

DEFAULT_OUTPUT = Path(__file__).resolve().parents[2] / "docs/images/performance.svg"
# Told apart with any kind of colour vision.
FASTER, SLOWER, FAINT = "#0072b2", "#d55e00", "#555555"
ROW_INCHES = 0.36
TITLE_INCHES = 0.5


@dataclass(frozen=True)
class Bar:
    name: str
    detail: str
    # chipfork's time for the work over the baseline's.
    slowdown: float


def quantity(value: float, unit: str) -> str:
    if unit == "ns" and value >= 1e3:
        value, unit = (value / 1e6, "ms") if value >= 1e6 else (value / 1e3, "µs")
    elif value >= 1e6:
        value, unit = value / 1e6, f"million {unit}"
    return f"{value:.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def read_bars(path: Path) -> list[Bar]:
    """One bar for each row that has a baseline."""
    bars = []
    for row in json.loads(path.read_bytes()):
        if row["baseline"] is None:
            continue
        unit, ratio = row["unit"], row["ratio"]
        if not 0 < ratio < math.inf:
            raise ValueError(f"{row['name']} has the ratio {ratio}")
        ours, theirs = (quantity(row[key], unit) for key in ("value", "baseline_value"))
        detail = f"{ours}, against {theirs} for {row['baseline']}"
        bars.append(Bar(row["name"], detail, 1 / ratio if unit.endswith("/s") else ratio))
    if not bars:
        raise ValueError("no row has a baseline")
    return bars


def draw_panel(axes: Axes, title: str, bars: list[Bar], reach: float) -> None:
    """Bars grow from the middle, on a scale of doublings."""
    for place, bar in enumerate(bars):
        length = -math.log2(bar.slowdown)
        colour, word, side = (FASTER, "faster", 1) if length > 0 else (SLOWER, "slower", -1)
        factor = f"{2 ** abs(length):.1f}"
        axes.barh(place, length, height=0.6, color=colour)
        axes.annotate(
            "level" if factor == "1.0" else f"{factor}× {word}",
            (length, place),
            xytext=(4 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
        )
        margin: dict[str, Any] = {
            "transform": axes.get_yaxis_transform(),
            "ha": "right",
            "parse_math": False,
        }
        axes.text(-0.01, place, bar.name, va="bottom", weight="bold", **margin)
        axes.text(-0.01, place + 0.04, bar.detail, va="top", color=FAINT, size=8, **margin)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlim=(-reach, reach), ylim=(len(bars) - 0.5, -0.5))
    axes.set_title(title, size=11)
    axes.set_axis_off()


def draw(panels: dict[str, list[Bar]], output: Path) -> None:
    # Without a fixed salt and date, the same figures would give a different file each time.
    mpl.rcParams.update({"font.size": 9, "svg.hashsalt": "chipfork"})
    rows = [len(bars) for bars in panels.values()]
    height = ROW_INCHES * sum(rows) + TITLE_INCHES * (len(rows) + 1)
    figure = Figure(figsize=(10, height), layout="constrained")
    longest = max(abs(math.log2(bar.slowdown)) for bars in panels.values() for bar in bars)
    every_axes = figure.subplots(len(rows), height_ratios=rows)
    for axes, (title, bars) in zip(every_axes, panels.items(), strict=True):
        draw_panel(axes, title, bars, reach=1.5 * max(longest, 1))
    note = "Each bar is the median of the turns' ratios, on a logarithmic scale."
    figure.supxlabel(note, color=FAINT, size=8)
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=110, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench", type=Path, help="what `bench --json` printed")
    parser.add_argument("peers", type=Path, help="what `benches/peers/run --json` printed")
    parser.add_argument("-o", "--output", type=Path, default=DEFAULT_OUTPUT, help="SVG or PNG")
    options = parser.parse_args()
    panels = {}
    for title, path in (
        ("chipfork beside its peers", options.peers),
        ("chipfork beside each row's baseline", options.bench),
    ):
        try:
            panels[title] = read_bars(path)
        except KeyError as key:
            sys.exit(f"plot: {path}: a row has no {key}")
        except (OSError, ValueError, TypeError) as error:
            sys.exit(f"plot: {path} is not a benchmark's JSON: {error}")
    try:
        draw(panels, options.output)
    except (OSError, ValueError) as error:
        sys.exit(f"plot: cannot write {options.output}: {error}")


if __name__ == "__main__":
    main()
