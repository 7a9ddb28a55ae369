"""A report as one HTML page, which loads nothing from anywhere."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from eggfuse.report.entries import ClassEntry, Fallback, KernelEntry, OperatorEntry

_ROW, _GUTTER = 22, 64  # pixels

_STYLE = """
:root { color-scheme: light dark; --line: #8886; --accent: #2f6fde; --mark: #2f6fde30; }
* { box-sizing: border-box; }
body { margin: 0; font: 13px/1.45 system-ui, sans-serif; height: 100vh; display: grid;
  grid-template: auto minmax(0, 2fr) minmax(0, 3fr) / 27% 33% 40%; }
header { grid-column: 1 / -1; padding: 8px 12px; border-bottom: 1px solid var(--line); }
h1 { font-size: 17px; margin: 0 12px 0 0; display: inline; }
h2 { font-size: 13px; margin: 0; padding: 6px 12px; position: sticky; top: 0; z-index: 1;
  background: Canvas; border-bottom: 1px solid var(--line); }
h3 { font-size: 13px; margin: 12px 0 2px; }
section { overflow: auto; border: solid var(--line); border-width: 0 1px 1px 0; }
#before, #after { grid-row: 2 / 4; }
.graph { position: relative; }
svg { position: absolute; left: 0; top: 0; pointer-events: none; }
path { fill: none; stroke: #888a; }
circle { fill: var(--accent); }
.row { display: block; height: 22px; line-height: 22px; padding-left: 72px; color: inherit;
  white-space: nowrap; overflow: hidden; text-overflow: ellipsis; text-decoration: none; }
.row:hover, tbody tr:hover, .marked { background: var(--mark); }
small { color: #888; font-size: 12px; }
.rewritten b, .chosen { color: var(--accent); }
table { border-collapse: collapse; width: 100%; }
td, th { padding: 1px 12px 1px 0; text-align: left; vertical-align: top; }
td:first-child, th:first-child { padding-left: 12px; }
#times tbody tr { cursor: pointer; }
.number { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
meter { width: 60px; }
article { display: none; padding: 6px 12px; overflow-wrap: anywhere; }
article.marked { display: block; background: none; }
article p, ul { margin: 2px 0; }
ul { padding-left: 20px; }
pre { margin: 2px 0; overflow-x: auto; font-size: 12px; }
@media (max-width: 900px) { body { display: block; } section { max-height: 70vh; } }
"""

_SCRIPT = """
function show(kernel, clicked) {
  document.querySelectorAll(".marked").forEach(each => each.classList.remove("marked"));
  for (const pane of document.querySelectorAll("section")) {
    const found = pane.querySelectorAll(`[data-kernels~="${kernel}"]`);
    found.forEach(each => each.classList.add("marked"));
    if (pane.id === "detail") pane.scrollTop = 0;
    else if (found.length && !pane.contains(clicked))
      pane.scrollTop += found[0].getBoundingClientRect().top
        - pane.getBoundingClientRect().top - pane.clientHeight / 3;
  }
}
document.addEventListener("click", event => {
  const row = event.target.closest("[data-kernels]:not(article)");
  if (!row) return;
  event.preventDefault();
  if (row.dataset.kernels) show(row.dataset.kernels.split(" ")[0], row);
});
const slowest = document.querySelector("#times [data-kernels]");
if (slowest) show(slowest.dataset.kernels, slowest);
"""


def page(
    headline: str,
    operators: Sequence[OperatorEntry],
    kernels: Sequence[KernelEntry],
    fallbacks: Sequence[Fallback],
    reasons: Mapping[str, str],
) -> str:
    details = "".join(_detail(reasons, *each) for each in enumerate(kernels))
    by_pytorch = _list(escape(str(each)) for each in fallbacks)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><title>eggfuse report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>{_STYLE}</style></head><body>
<header><h1>eggfuse report</h1>{escape(headline)}.
<small>Click an operator or a kernel. Kernels in blue rest on a rewrite.</small>
{f"<details><summary>Run by PyTorch</summary>{by_pytorch}</details>" if fallbacks else ""}
</header>
<section id="before"><h2>Before: {len(operators)} operators and inputs</h2>
{_before(operators, kernels)}</section>
<section id="after"><h2>After: {len(kernels)} kernels</h2>{_after(kernels)}</section>
<section id="times"><h2>Kernels by predicted time</h2>{_times(kernels)}</section>
<section id="detail"><h2>Why this kernel</h2>{details}</section>
<script>{_SCRIPT}</script></body></html>
"""


def _list(items: Iterable[str]) -> str:
    listed = "".join(f"<li>{item}</li>" for item in items)
    return listed and f"<ul>{listed}</ul>"


def _lines(lines: Sequence[str]) -> str:
    text = escape("\n".join(lines))
    return text and f"<pre>{text}</pre>"


def _row(kernels: Iterable[int], title: str, note: str, kind: str = "") -> str:
    return (
        f'<a href="#" class="row {kind}" data-kernels="{" ".join(map(str, kernels))}"'
        f' title="{escape(f"{title} {note}")}">'
        f"<b>{escape(title)}</b> <small>{escape(note)}</small></a>"
    )


def _graph(rows: Sequence[str], reads: Sequence[Sequence[int]]) -> str:
    """One node to a line, in the order of execution, and an arc for each edge."""
    x, shapes = _GUTTER, []
    for place, sources in enumerate(reads):
        y = place * _ROW + _ROW // 2
        for source in sources:
            start, bend = (
                source * _ROW + _ROW // 2,
                x - 12 * min((place - source - 1).bit_length(), 6),
            )
            shapes.append(f'<path d="M{x} {start}C{bend} {start} {bend} {y} {x} {y}"/>')
        shapes.append(f'<circle cx="{x}" cy="{y}" r="3"/>')
    drawing = f'<svg width="{x + 6}" height="{len(rows) * _ROW}">{"".join(shapes)}</svg>'
    return f'<div class="graph">{drawing}{"".join(rows)}</div>'


def _before(operators: Sequence[OperatorEntry], kernels: Sequence[KernelEntry]) -> str:
    holders = defaultdict(list)
    for number, kernel in enumerate(kernels):
        for place in kernel.computes:
            holders[place].append(number)
    rows = [
        _row(holders[place], each.name, f"{each.result} {each.module}")
        for place, each in enumerate(operators)
    ]
    return _graph(rows, [each.reads for each in operators])


def _after(kernels: Sequence[KernelEntry]) -> str:
    rows = [
        _row([number], f"{number} {each.summary}", each.result, "rewritten" * bool(each.rewrites))
        for number, each in enumerate(kernels)
    ]
    return _graph(rows, [each.reads for each in kernels])


def _times(kernels: Sequence[KernelEntry]) -> str:
    ranked = sorted(enumerate(kernels), key=lambda each: -each[1].predicted_seconds)
    longest = ranked[0][1].predicted_seconds if ranked else 0
    rows = "".join(
        f'<tr data-kernels="{number}"><td class="number">{each.predicted_seconds * 1e6:,.1f}</td>'
        f'<td><meter value="{each.predicted_seconds / (longest or 1):.3f}"></meter></td>'
        f"<td>{number} {escape(each.summary)} <small>{escape(each.result)}</small></td></tr>"
        for number, each in ranked
    )
    head = '<thead><tr><th class="number">µs</th><th></th><th>Kernel</th></tr></thead>'
    return f"<table>{head}<tbody>{rows}</tbody></table>"


def _detail(reasons: Mapping[str, str], number: int, kernel: KernelEntry) -> str:
    layouts = f"({', '.join(kernel.operand_layouts)}) → {kernel.layout}; {kernel.method}"
    layouts += f"; checks {', '.join(kernel.checks)}" * bool(kernel.checks)
    rules = (
        f"<code>{escape(name)}</code> <small>{escape(reasons.get(name, ''))}</small>"
        for name in kernel.rules
    )
    parts = {
        "Formula": _lines(kernel.formula),
        "Nest": _lines(kernel.nest),
        "Alternatives": _list(escape(str(each)) for each in kernel.alternatives),
        **{f"E-class #{each.number}, {each.result}": _forms(each) for each in kernel.classes},
        "Rules": _list(rules),
    }
    return (
        f'<article data-kernels="{number}"><p><b>{number} {escape(kernel.summary)}</b>'
        f" {escape(kernel.result)}, {kernel.predicted_seconds * 1e6:,.1f} µs</p>"
        f"<p><small>{escape(kernel.module)}</small></p><p>{escape(layouts)}</p>"
        + "".join(f"<h3>{escape(title)}</h3>{body}" for title, body in parts.items() if body)
        + "</article>"
    )


def _forms(eclass: ClassEntry) -> str:
    return _list(
        f'<code class="{"chosen" * form.chosen}">{escape(form.text)}</code>'
        f" <small>{escape(f'by {form.rule}' if form.rule else 'as written')}"
        f"{', chosen' * form.chosen}</small>"
        for form in eclass.forms
    )
