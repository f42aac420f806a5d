"""A table as LaTeX that pdfLaTeX compiles unedited. A label is escaped, unless the user gives its LaTeX."""

import re
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from rayfl.report.table import ResultTable

# About how many characters of \small type fit one column of a paper, and both.
_COLUMN_CHARACTERS, _PAGE_CHARACTERS = 56, 112
_GAP = 2  # between two columns, in characters
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi "
    "chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_SYMBOLS = {
    **{"±": r"\pm", "×": r"\times", "·": r"\cdot", "−": "-", "≤": r"\leq", "≥": r"\geq", "≈": r"\approx"},
    **{"≠": r"\neq", "∞": r"\infty", "→": r"\rightarrow", "←": r"\leftarrow", "↑": r"\uparrow"},
    **{
        "↓": r"\downarrow",
        "∈": r"\in",
        "ℓ": r"\ell",
        "µ": r"\mu",
        "ϵ": r"\epsilon",
        "∆": r"\Delta",
        "⁻": "^-",
    },
    **{digit: f"^{number}" for number, digit in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
    **{digit: f"_{number}" for number, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{
        letter: f"\\{name}"
        for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True)
    },
    "ε": r"\varepsilon",
}
_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # At the start of a row, LaTeX would read these as options of the line break before them.
        **{character: f"{{{character}}}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "|": r"\textbar{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "`": r"\textasciigrave{}",
        **{character: f"${command}$" for character, command in _SYMBOLS.items()},
    }
)


def escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_ESCAPES))  # or two hyphens would become a dash


def latex_table(
    table: ResultTable,
    caption: str,
    label: str | None,
    own_latex: Mapping[str, str],
    notes: Sequence[str] = (),
    cautions: Sequence[str] = (),
) -> str:
    """A float with its caption. Inside a float or a box of the user's own, it is only the tabular."""

    def name(text: str) -> str:
        if text in own_latex:
            return f"{{{own_latex[text]}}}"
        heading, is_comparison, baseline = text.partition(" vs ")
        return (
            f"{name(heading)} vs {name(baseline)}"
            if is_comparison and baseline in own_latex
            else escaped(text)
        )

    widths = [max(map(len, cells)) + _GAP for cells in zip(table.headings, *table.rows, strict=True)]
    blocks = _blocks(table, widths)
    columns = 1 + max(map(len, blocks))
    width = max(widths[0] + sum(widths[position] for position in block) for block in blocks)
    kind = "table" if width <= _COLUMN_CHARACTERS else "table*"
    share = min(0.95, max(0.4, width / (_COLUMN_CHARACTERS if kind == "table" else _PAGE_CHARACTERS) - 0.1))

    def footnote(content: str) -> str:
        """A row, so that the tabular holds it in any box."""
        return rf"\multicolumn{{{columns}}}{{p{{{share:.2f}\linewidth}}}}{{\footnotesize {content}}} \\"

    body = [line for block in blocks for line in (r"\midrule", *_block_lines(table, block, name))]
    if table.best:
        caption += " The best mean of each column is bold."
    lines = [
        r"% Needs \usepackage{booktabs}. Inside a table or a box of your own, this file is only the tabular.",
        r"\let\rayflend\relax",
        r"\ifcsname @captype\endcsname\else\ifinner\else",
        rf"  \begin{{{kind}}}[t]\def\rayflend{{\end{{{kind}}}}}",
        rf"  \caption{{{escaped(caption)}}}" + (rf"\label{{{label}}}" if label else ""),
        r"  \centering\small\setlength{\tabcolsep}{4pt}\smallskip",
        r"\fi\fi",
        rf"\begin{{tabular}}{{l{'r' * (columns - 1)}}}",
        r"\toprule",
        *body[1:],
        r"\bottomrule",
        *(footnote(escaped(note)) for note in notes),
        *(footnote(rf"\textbf{{Caution:}} {escaped(caution)}") for caution in cautions),
        r"\end{tabular}\rayflend",
    ]
    return "\n".join(lines) + "\n"


def _blocks(table: ResultTable, widths: list[int]) -> list[list[int]]:
    """The positions of the columns, in blocks that fit the page. They are set one below the other."""
    positions = range(1, len(table.headings))
    groups = [
        list(own) for _, own in groupby(positions, lambda one: table.groups[one] if table.groups else one)
    ]
    blocks: list[list[int]] = [[]]
    for group in groups:
        if blocks[-1] and widths[0] + sum(widths[one] for one in (*blocks[-1], *group)) > _PAGE_CHARACTERS:
            blocks.append([])
        blocks[-1] += group
    return blocks


def _block_lines(table: ResultTable, block: list[int], name: Callable[[str], str]) -> list[str]:
    lines = []
    if table.groups:
        spans = [
            (group, [place for place, _ in own])
            for group, own in groupby(enumerate(block, 2), lambda one: table.groups[one[1]])
        ]
        lines.append(
            _row(["", *(rf"\multicolumn{{{len(own)}}}{{c}}{{{name(group)}}}" for group, own in spans)])
        )
        lines.append(" ".join(rf"\cmidrule(lr){{{own[0]}-{own[-1]}}}" for _, own in spans))
    lines += [_row([name(table.headings[position]) for position in (0, *block)]), r"\midrule"]
    for number, cells in enumerate(table.rows):
        numbers = (_number(cells[position], (number, position) in table.best) for position in block)
        lines.append(_row([name(cells[0]), *numbers]))
    return lines


def _number(cell: str, is_best: bool) -> str:
    mean, plus_minus, rest = cell.partition(" ±")
    mean, rest = (re.sub(r"(?<!e)-(?=\d)", "$-$", escaped(part)) for part in (mean, plus_minus + rest))
    return rf"\textbf{{{mean}}}{rest}" if is_best else mean + rest


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
