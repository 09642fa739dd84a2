"""Writes a report's tables as Markdown, LaTeX and CSV. Users' names are escaped, so that they stay text."""

import csv
import html
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from arobust.report import statistics, tables, varied_keys
from arobust.report.captions import bound, method_key
from arobust.report.comparison import Comparison, Member, Row
from arobust.report.paths import without_paths
from arobust.report.tables import Cell, Table
from arobust.runs.records import as_fields

_LATEX_ROWS = 20  # a float cannot break across pages
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}
    | {"±": r"$\pm$", "†": r"\dag{}", "…": r"\dots{}", "\N{EN DASH}": "--"}
)


def markdown_text(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", html.escape(" ".join(without_paths(text).split()), quote=False))
    return re.sub(r"^(\d*)([-+=]|[.)](?= ))", r"\1\\\2", escaped)  # which would start a list


def latex_text(text: str) -> str:
    return re.sub(r"-(?=-)", "-\0", " ".join(without_paths(text).split())).translate(_LATEX).replace("\0", "{}")


def csv_value(value: Any) -> Any:
    """Puts an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    value = without_paths(value)
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value


def markdown(comparisons: Sequence[Comparison]) -> str:
    def line(cells: list[Cell]) -> str:
        parts = [(cell.text, "; ".join(filter(None, cell[1:]))) for cell in cells]
        return "| " + " | ".join(markdown_text(f"{text} ({more})" if more else text) for text, more in parts) + " |"

    blocks = ["# Robustness report"]
    for comparison in comparisons:
        blocks += [f"## {markdown_text(comparison.title)}", markdown_text(tables.finding(comparison))]
        blocks += [f"**Warning.** {markdown_text(warning)}" for warning in tables.warnings(comparison)]
        for table in tables.all_tables(comparison):
            rule = "|" + " --- |" * table.text_columns + " --: |" * (len(table.headers) - table.text_columns)
            blocks += [f"### {table.title}", "\n".join([line(table.headers), rule, *map(line, table.rows)])]
            blocks += map(markdown_text, table.notes)
    return "\n\n".join(blocks) + "\n"


def latex(comparisons: Sequence[Comparison]) -> str:
    lines = [r"% To \input into a document with \usepackage{booktabs,graphicx}."]
    for comparison in comparisons:
        for index, table in enumerate(tables.all_tables(comparison)):
            notes = table.notes + ([] if index else tables.warnings(comparison))
            for start in range(0, len(table.rows), _LATEX_ROWS):
                title = f"{table.title}{', continued' * (start > 0)}. {comparison.title}."
                lines += _latex_table(table._replace(title=title, rows=table.rows[start:][:_LATEX_ROWS], notes=notes))
    return "\n".join(lines) + "\n"


def _latex_table(table: Table) -> Iterator[str]:
    def row(cells: list[Cell]) -> Iterator[str]:
        yield " & ".join(latex_text(cell.text) for cell in cells) + r" \\"
        for small in ([cell.detail for cell in cells], [cell.paper for cell in cells]):
            if any(small):
                yield " & ".join(text and rf"{{\scriptsize {latex_text(text)}}}" for text in small) + r" \\"

    alignment = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    yield from ("", r"\begin{table*}", r"\centering", rf"\caption{{{latex_text(table.title)}}}")
    shrink_to_fit = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield from (shrink_to_fit, rf"\begin{{tabular}}{{{alignment}}}")
    yield from (r"\toprule", *row(table.headers), r"\midrule")
    yield from itertools.chain.from_iterable(map(row, table.rows))
    yield from (r"\bottomrule", r"\end{tabular}}", r"\par\smallskip\footnotesize\raggedright")
    yield from (rf"{latex_text(note)}\par" for note in table.notes)
    yield r"\end{table*}"


def accuracies_csv(comparisons: Sequence[Comparison]) -> str:
    """Returns a CSV line for each accuracy of each row, unrounded, with its data set and radius."""
    header = "table dataset examples suite run model family method seeds best_rank worst_rank column eps accuracy low"
    keys = list(dict.fromkeys(key for comparison in comparisons for key in comparison.keys))
    lines: list[list[Any]] = [[*f"{header} high seed_deviation paper departures warnings at_most".split(), *keys]]
    for number, comparison in enumerate(comparisons, start=1):
        shared = comparison.first_results
        for index, row in enumerate([*comparison.rows, *comparison.earlier]):
            run, ranks = row.run, (index < len(comparison.rows) and comparison.ranks(index)) or (None, None)
            start = [number, shared.dataset, shared.examples, shared.suite, row.label, run.model_name, run.family]
            start += [method_key(run.training) or "untrained here", len(row.members), *ranks]
            remarks = "; ".join(row.departures or row.members[0].results.data_notes), " ".join(row.warnings)
            for column, correct in row.correct.items():
                eps, paper = shared.radius(column), row.published(column)
                figures = [*statistics.accuracy(correct), statistics.seed_deviation(correct)]
                figures += [paper and round(paper / 100, 4)]
                lines.append(
                    [
                        *start,
                        column,
                        eps,
                        *figures,
                        *remarks,
                        bool(bound(column, shared)),
                        *(_csv_cell(row, key) for key in keys),
                    ]
                )
    return as_csv(lines)


def _csv_cell(row: Row, key: str) -> Any:
    """Returns a row's value of a config key, as a number if it is one."""
    is_number = varied_keys.number(row.run, key) is not None
    return row.run.single_values[key] if is_number else varied_keys.text(row.run, key)


def measures_csv(comparisons: Sequence[Comparison]) -> str:
    """Returns a CSV line for each median distance, corruption accuracy and weight measure of each single run."""
    lines: list[list[Any]] = [["table", "run", "seed", "measure", "of", "severity", "source", "value", "step"]]
    for number, comparison in enumerate(comparisons, start=1):
        for member in (member for row in comparison.history for member in row.members):
            start = [number, member.run.name, member.results.seed]
            lines += [[*start, *cells, member.results.step] for cells in _measures(member)]
    return as_csv(lines)


def _measures(member: Member) -> Iterator[list[Any]]:
    for norm, curve in (member.results.curves or {}).items():
        yield from [["median_distance", norm, None, None, curve.median]] * curve.has_distances
    if scores := member.results.corruptions:
        for name, levels in scores.accuracy.items():
            yield from (["accuracy", name, n, scores.source, x] for n, x in enumerate(levels, start=1))
    for kind, summary in member.analysis.summary.items() if member.analysis else ():
        yield from ([measure, kind, None, None, value] for measure, value in as_fields(summary).items())


def tests_csv(comparisons: Sequence[Comparison]) -> str:
    """Returns a CSV line for each pair of rows, with their difference and its adjusted p-value."""
    lines: list[list[Any]] = [["table", "first", "second", "worst_case_difference", "adjusted_p", "significant"]]
    for number, comparison in enumerate(comparisons, start=1):
        for (i, first), (j, second) in itertools.combinations(enumerate(comparison.rows * comparison.is_ranked), 2):
            lead, p = first.worst_case - second.worst_case, float(comparison.p_values[i, j])
            lines.append([number, first.label, second.label, lead, p, p < statistics.LEVEL])
    return as_csv(lines)


def as_csv(lines: list[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows([csv_value(value) for value in line] for line in lines)
    return text.getvalue()
