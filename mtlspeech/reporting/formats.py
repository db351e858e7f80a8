"""Sections as terminal output, Markdown, LaTeX and HTML. Each format escapes all text."""

import base64
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape

import numpy as np
from numpy.typing import NDArray
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from mtlspeech.reporting.comparisons import BETTER, WORSE
from mtlspeech.reporting.sections import Report, Section
from mtlspeech.utils.console import build_table, stdout

LATEX_PREAMBLE = r"% To \input. Needs \usepackage{booktabs,graphicx}; for Korean labels, kotex too."
LATEX_SHRINK_TO_FIT = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # `\\` would parse these as options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
    "\n": " ",
}
MAX_CONFUSION_CLASSES = 100
MAX_EXPANDED_CLASSES = 12
HTML_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 68em; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.15em; margin: 2em 0 .6em }
p { margin: .25em 0; color: #4a5566; overflow-wrap: anywhere }
pre { background: #f3f5f8; padding: .7em; white-space: pre-wrap; overflow-wrap: anywhere }
img { max-width: 100% }
.scroll { overflow-x: auto; margin-bottom: .7em }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .7em; text-align: left }
thead th { border-bottom: 1.5px solid; white-space: pre-line; vertical-align: bottom }
.number { text-align: right } td.number { white-space: nowrap }
.better { color: #14703a; font-weight: 600 } .worse { color: #b3261e; font-weight: 600 }
.confusions { display: flex; flex-wrap: wrap; gap: 1em 2.5em; align-items: start }
.confusions details { max-width: 100% }
.confusions th, .confusions td { text-align: center; padding: .2em .45em }
.compact { font-size: 10px } .compact th, .compact td { padding: .1em .25em }
summary { cursor: pointer }
"""


def render_sections(sections: Iterable[Section]) -> Group:
    renderables: list[RenderableType] = []
    for section in (section for section in sections if section.show_in_terminal):
        renderables += ["", Text(section.title, style="bold")]
        if section.header:
            renderables.append(_render_table(section))
            if section.notes:
                renderables.append("")
        renderables += [*section.notes, *section.commands]
    return Group(*renderables)


def _render_table(section: Section) -> Table:
    table = build_table()
    for index, heading in enumerate(section.header):
        if index in section.numeric_columns:
            table.add_column(heading, justify="right", overflow="fold")
        else:
            table.add_column(heading, overflow="fold", no_wrap=heading == "task")
    plus_minus = "+/-" if stdout.options.ascii_only else "±"
    for row in section.rows:
        table.add_row(*(cell.replace("±", plus_minus) for cell in row))
    return table


def format_markdown(sections: Iterable[Section], image_files: Sequence[str]) -> str:
    blocks = [block for section in sections for block in _format_markdown_section(section)]
    return "\n\n".join([*blocks, *(f"![{name}]({name})" for name in image_files)]) + "\n"


def _format_markdown_section(section: Section) -> Iterator[str]:
    yield f"## {_escape_markdown(section.title)}"
    if section.header:
        indices = range(len(section.header))
        delimiters = ["--:" if index in section.numeric_columns else "---" for index in indices]
        rows = section.header, delimiters, *section.rows
        yield "\n".join(f"| {' | '.join(map(_escape_markdown, row))} |" for row in rows)
    yield from map(_escape_markdown, section.notes)
    yield from ("    " + command.replace("\n", "\n    ") for command in section.commands)


def _escape_markdown(text: str) -> str:
    return re.sub(r"[][\\`*_<>|&#~$]", r"\\\g<0>", text).replace("\n", " ")


def format_latex(sections: Iterable[Section]) -> str:
    lines = (line for section in sections for line in _format_latex_section(section))
    return "\n".join([LATEX_PREAMBLE, *lines]) + "\n"


def _format_latex_section(section: Section) -> Iterator[str]:
    def format_row(cells: Iterable[str]) -> str:
        return " & ".join(map(_escape_latex, cells)) + r" \\"

    yield from ("", rf"\subsection*{{{_escape_latex(section.title)}}}")
    if section.header:
        indices = range(len(section.header))
        alignments = "".join("r" if index in section.numeric_columns else "l" for index in indices)
        header_rows = zip(*(text.rpartition("\n")[::2] for text in section.header), strict=True)
        yield from (LATEX_SHRINK_TO_FIT + "{%", rf"\begin{{tabular}}{{{alignments}}}", r"\toprule")
        yield from (format_row(row) for row in header_rows if any(row))
        yield from (r"\midrule", *map(format_row, section.rows), r"\bottomrule", r"\end{tabular}}")
    for note in section.notes:
        yield from ("", rf"\noindent {_escape_latex(note)}")
    for command in section.commands:
        yield from ("", rf"\noindent\texttt{{{_escape_latex(command).replace('--', '-{}-')}}}")


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(LATEX_ESCAPES))


def format_html(report: Report, images: Mapping[str, bytes]) -> str:
    """Return a self-contained page. `images` has SVG by title."""
    elements = [
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>mtlspeech report</title><style>{HTML_STYLE}</style><h1>mtlspeech report</h1>",
        *_format_html_sections(report.summary),
    ]
    for title, svg in images.items():
        source = f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
        elements.append(f'<h2>{title}</h2><img alt="{title}" src="{source}">')
    elements += _format_html_sections(report.details)
    for task in report.tasks:
        matrices = "".join(
            _format_html_confusions(counts, system.get_columns(task), system.name)
            for system in report.systems
            if task in system.tasks and (counts := system.sum_confusions(task)) is not None
        )
        if matrices:
            elements += [
                f"<h2>{escape(task)}: confusions</h2>",
                "<p>A row for each true class, with the % predicted as each class.</p>",
                f'<div class="confusions">{matrices}</div>',
            ]
    return "\n".join([*elements, "</html>\n"])


def _format_html_sections(sections: Iterable[Section]) -> Iterator[str]:
    for section in sections:
        yield f"<h2>{escape(section.title)}</h2>"
        if section.header:
            head = f"<thead>{_format_html_row('th', section.header, section)}</thead>"
            body = "\n".join(_format_html_row("td", row, section) for row in section.rows)
            yield f'<div class="scroll"><table>{head}\n{body}</table></div>'
        yield from (f"<p>{escape(note)}</p>" for note in section.notes)
        yield from (f"<pre>{escape(command)}</pre>" for command in section.commands)


def _format_html_row(tag: str, cells: Sequence[str], section: Section) -> str:
    elements = []
    for index, (heading, cell) in enumerate(zip(section.header, cells, strict=True)):
        css_class = "number" if index in section.numeric_columns else ""
        if heading == "verdict" and cell.startswith((BETTER, WORSE)):
            css_class = cell.partition(",")[0]
        elements.append(f'<{tag} class="{css_class}">{escape(cell)}</{tag}>')
    return f"<tr>{''.join(elements)}</tr>"


def _format_html_confusions(counts: NDArray[np.int64], classes: Sequence[str], title: str) -> str:
    if len(classes) > MAX_CONFUSION_CLASSES:
        return f"<p>{escape(title)}: not shown for more than {MAX_CONFUSION_CLASSES} classes.</p>"
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    headings = [f"<th>{escape(name)}</th>" for name in classes]
    rows = [f"<tr><th></th>{''.join(headings)}</tr>"]
    rows += [
        f"<tr>{heading}{''.join(map(_format_shaded_cell, row))}</tr>"
        for heading, row in zip(headings, fractions.tolist(), strict=True)
    ]
    tag, css_class = "<details open>", ""
    if len(classes) > MAX_EXPANDED_CLASSES:
        tag, css_class = "<details>", "compact"
    table = f'<div class="scroll"><table class="{css_class}">{"".join(rows)}</table></div>'
    return f"{tag}<summary>{escape(title)}</summary>{table}</details>"


def _format_shaded_cell(fraction: float) -> str:
    if fraction < 0.005:
        return "<td></td>"
    color = ";color:#fff" if fraction > 0.55 else ""
    return f'<td style="background:rgba(20,80,160,{fraction:.2f}){color}">{100 * fraction:.0f}</td>'
