"""Results as a bar chart, in the terminal or as SVG. Each case is scaled to its slowest engine."""

from collections.abc import Iterator
from dataclasses import dataclass
from xml.etree.ElementTree import Element, SubElement, tostring

from rich.bar import Bar
from rich.console import Console
from rich.table import Table

from benchmarks.report import label, milliseconds, provenance
from benchmarks.results import Results

_TITLE = "Time per call; shorter is better"
_COLOURS = {
    "baseline": "#e0b48c",
    "float32": "#f0a878",
    "graphkiln": "#d9480f",
    "onnxruntime": "#4c78a8",
    "openvino": "#9aa5b1",
}


@dataclass(frozen=True)
class _Bar:
    """`case` is empty on all but the first bar of a case."""

    case: str
    engine: str
    fraction: float
    text: str


def _bars(results: Results) -> Iterator[_Bar]:
    for case in results.cases:
        slowest = max(each.seconds for each in case.engines.values())
        for index, (engine, each) in enumerate(case.engines.items()):
            text = f"{milliseconds(each.seconds)} ms"
            yield _Bar("" if index else case.name, engine, each.seconds / slowest, text)


def print_chart(results: Results, console: Console) -> None:
    grid = Table.grid(padding=(0, 2))
    for bar in _bars(results):
        drawn = Bar(1, 0, bar.fraction, width=36, color=_COLOURS[bar.engine])
        grid.add_row(bar.case, label(bar.engine), drawn, bar.text)
    console.print(f"\n{_TITLE}\n", style="bold")
    console.print(grid)


def as_svg(results: Results) -> str:
    labels = 16 + max([100, *(8 * len(case.name) for case in results.cases)])
    width, left, longest, pitch, gap = labels + 604, labels + 94, 420, 17, 11
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif"})
    SubElement(svg, "desc").text = provenance(results)
    SubElement(svg, "rect", width="100%", height="100%", fill="white")

    def write(text: str, x: float, y: float, weight: str = "normal") -> None:
        style = f"font-size:12px;font-weight:{weight};fill:#222"
        SubElement(svg, "text", x=f"{x:.0f}", y=str(y), style=style).text = text

    y = 24
    write(_TITLE, 16, y, "bold")
    for bar in _bars(results):
        y += pitch + (gap if bar.case else 0)
        length = bar.fraction * longest
        write(bar.case, 16, y, "bold")
        write(label(bar.engine), labels, y)
        box = {"x": str(left), "y": str(y - 11), "width": f"{length:.1f}", "height": "14"}
        SubElement(svg, "rect", box, fill=_COLOURS[bar.engine])
        write(bar.text, left + length + 6, y)
    svg.attrib |= {"width": str(width), "height": str(y + pitch)}
    svg.set("viewBox", f"0 0 {width} {y + pitch}")
    return tostring(svg, encoding="unicode") + "\n"
