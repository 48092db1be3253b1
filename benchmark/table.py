"""The results as Markdown: the targets, then every figure, then the machine."""

from collections.abc import Iterable, Iterator, Sequence

from benchmark.results import Record
from benchmark.targets import Records, Verdict, verdicts

_ANSWERS = {True: "yes", False: "**no**", None: "not measured"}


def markdown(records: Records) -> str:
    targets = laid_out(
        ["Case", "Contender", "Measure", "Result", "Target", "Met"],
        (_verdict_row(verdict, records) for verdict in verdicts(records)),
    )
    return f"{targets}\n\n{figures(records)}"


def figures(records: Records) -> str:
    times = laid_out(
        ["Case", "Contender", "Timed as", "Median (s)", "Range (s)", "Runs", "Ratio", "Notes"],
        (row for record in records.values() for row in _figure_rows(record)),
    )
    machines = dict.fromkeys(
        ", ".join(f"{key} {value}" for key, value in record.machine.items())
        for record in records.values()
    )
    legend = "The ratio is a contender's median over pbsreset's."
    return "\n\n".join([times, legend, *(f"Measured with: {m}." for m in machines)])


def figure(value: float) -> str:
    """Three significant digits, and never an exponent."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def laid_out(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.replace("|", r"\|").split()) for c in cells) + " |"

    return "\n".join([line(heads), "|---" * len(heads) + "|", *map(line, rows)])


def _verdict_row(verdict: Verdict, records: Records) -> list[str]:
    case, contender = verdict.subject
    compared = [(name, who) for name, who in (verdict.subject, *verdict.others) if name in records]
    sittings = {run.sitting for name, who in compared for run in records[name].of(who)}
    caveats = ["scaled load"] if "scale" in records[case].machine else []
    if len(sittings) > 1:
        caveats.append("from separate runs")
    answer = _ANSWERS[verdict.met(records)] + (f" ({', '.join(caveats)})" if caveats else "")
    value = "" if verdict.value is None else figure(verdict.value)
    target = f"{verdict.relation} {verdict.bound:g}"
    return [records[case].title, contender, verdict.measure, value, target, answer]


def _figure_rows(record: Record) -> Iterator[list[str]]:
    names = sorted(record.contenders(), key=lambda name: (not name.startswith("pbsreset"), name))
    ours = record.seconds(names[0]) if names and names[0].startswith("pbsreset") else None
    title = record.title
    for name in names:
        cells = ["never clean", "", "0", ""]
        if time := record.seconds(name):
            spread = f"{figure(time.low)} to {figure(time.high)}" if time.count > 1 else ""
            ratio = figure(time.median / ours.median) if ours else ""
            cells = [figure(time.median), spread, str(time.count), ratio]
        yield [title, name, record.of(name)[0].how, *cells, "; ".join(_notes(record, name))]
        title = ""
    for name, reason in record.skipped.items():
        yield [title, name, "", "skipped", "", "0", "", reason]
        title = ""


def _notes(record: Record, name: str) -> Iterator[str]:
    runs = record.of(name)
    routes = sorted({str(run.notes["strategy"]) for run in runs if "strategy" in run.notes})
    if routes and name != f"pbsreset-{routes[0]}":
        yield f"by {' or '.join(routes)}"
    for note, unit in (("connections", "connections"), ("megabytes", "MB")):
        if noted := record.noted(name, note):
            yield f"{unit}: {figure(noted.high)}"
    if failures := [run.failure for run in runs if run.failure]:
        yield f"{len(failures)} of {len(runs)} failed: {failures[0]}"
