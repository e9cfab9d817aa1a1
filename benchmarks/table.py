"""Rows as text, for the terminal and for the report."""

from typing import Any

from benchmarks.results import Row, best

COLUMNS = ("ours", "floor", "eager", "compiled", "/floor", "gain")
WALL_COLUMNS = ("wall", "peer wall")
LINE_LENGTH = 129


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def headings(gpu: bool) -> tuple[str, ...]:
    return COLUMNS + WALL_COLUMNS if gpu else COLUMNS


def cells(row: Row, gpu: bool) -> list[str]:
    """The figures under `headings`. A tiny case shows one native operator as its floor."""
    ours = row.values.get("ours")
    floor = row.values.get("floor", row.values.get("native"))
    figures = [ours, floor, best(row.values, "eager"), best(row.values, "compiled")]
    figures += [ours / floor if ours and floor else None, row.gain()]
    if gpu:
        figures += [row.wall.get("ours"), row.wall.get("native", best(row.wall, "peer"))]
    return [number(figure) for figure in figures]


def describe(machine: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    return f"{machine['hardware']}; {versions}"


def _line(label: str, quantity: str, figures: list[str], verdict: str) -> str:
    line = f"{label:<34} {quantity:<9}{''.join(f' {cell:>7}' for cell in figures)}  {verdict}"
    return line[:LINE_LENGTH].rstrip()


def heading_line(operator: str, gpu: bool) -> str:
    short = {"compiled": "compile", "peer wall": "peer"}
    return _line(operator, "(us)", [short.get(name, name) for name in headings(gpu)], "target")


def row_lines(row: Row, gpu: bool) -> list[str]:
    """The row's line, and one more for each failure in it."""
    failures = [f"    {name}: {error}"[:LINE_LENGTH] for name, error in row.errors.items()]
    return [_line(f" {row.label}", row.quantity, cells(row, gpu), row.verdict()), *failures]
