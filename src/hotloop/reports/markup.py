"""Writing a table as Markdown, CSV or LaTeX, so that every name in it stays text.

The names are `printable` already, so none holds a line break.
"""

import csv
import io
import re

from hotloop.reports.tables import ScoreTable
from hotloop.reports.text import printable

_MARKDOWN_SYNTAX = re.compile(
    r"""[\\`*\[\]<>|&~$@#{}^]     # always
    | (?<![^\W_])_ | _(?![^\W_])  # an underscore, unless it is inside a word
    | :(?=[^\sa-z]|[\w+-]+:)      # what GitHub would make an emoji or a link of, which module:Name is not
    | (?<=www)\.
    """,
    re.VERBOSE | re.IGNORECASE,
)
_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # the \\ that ends the row before would take them for its own
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",  # the default text font has no straight quote
}
_LIGATURE = re.compile(r"([-,])(?=\1)")


def as_markdown(table: ScoreTable, transposed: bool = False) -> str:
    """With its columns lined up, so that it can be read in a terminal too."""
    header, *rows = [[_markdown(text) for text in row] for row in table.texts(transposed)]
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    body = "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
    # A note that began with a metric's name could be taken for an item of a list.
    return f"{body}\nNotes: " + "\n".join(map(_markdown, table.notes)) + "\n"


def as_latex(table: ScoreTable, transposed: bool = False) -> str:
    """A `tabular` that needs no package, with the notes as comments."""
    texts = table.texts(transposed)
    header, *rows = [" & ".join(map(_latex, row)) + r" \\" for row in texts]
    lines = [f"% {note}" for note in table.notes]
    lines += [rf"\begin{{tabular}}{{{'l' * len(texts[0])}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}"]) + "\n"


def as_csv(table: ScoreTable) -> str:
    """One line for each cell, with its figures in columns of their own and in full."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    counts = ["seeds", "failed", "unfinished", "unscored"]
    writer.writerow(["method", "environment", "metric", "iqm", "low", "high", *counts])
    for label, cells in table.rows:
        for environment, cell in cells.items():
            names = map(_no_formula, (label, environment, table.metric))
            figures = [cell.middle, *(cell.interval or (None, None))]
            writer.writerow([*names, *figures, len(cell.scores), *(cell.left_out[reason] for reason in counts[1:])])
    return text.getvalue()


def _markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", text)


def _latex(text: str) -> str:
    return _LIGATURE.sub(r"\1{}", "".join(_LATEX.get(char, char) for char in text))


def _no_formula(text: str) -> str:
    """A spreadsheet takes what follows an apostrophe for text. In some countries, it also splits cells at a `;`."""
    return re.sub(r"""(?:^|(?<=;))(?=[\s"]*[-=+@])""", "'", printable(text))
