"""Rows as lines for a terminal."""

from benchmarks.results import Row, best

_COLUMNS = ["ours", "floor", "eager", "compile", "/floor", "gain"]
_WALL_COLUMNS = ["wall", "peer"]
LINE_LENGTH = 129


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def legend(gpu: bool) -> str:
    clock = "graph replay; wall and peer: eager calls" if gpu else "wall time"
    return f"Microseconds ({clock}). gain: the best peer over ours."


def _line(label: str, quantity: str, cells: list[str], verdict: str) -> str:
    names = _COLUMNS + _WALL_COLUMNS
    padded = (cell.rjust(max(len(name), 6)) for cell, name in zip(cells, names, strict=False))
    return f"{label:<31} {quantity:<9} {' '.join(padded)}  {verdict}"[:LINE_LENGTH].rstrip()


def heading_line(operator: str, gpu: bool) -> str:
    return _line(operator, "", _COLUMNS + _WALL_COLUMNS if gpu else _COLUMNS, "targets")


def row_lines(row: Row, gpu: bool) -> list[str]:
    """The row's line, and one more for each failure in it."""
    ours, floor = row.values.get("ours"), row.values.get("floor")
    figures = [ours, row.floor, best(row.values, "eager"), best(row.values, "compiled")]
    figures += [ours / floor if ours and floor else None, row.gain]
    if gpu:
        figures += [row.wall.get("ours"), best(row.wall, "peer")]
    line = _line(f" {row.label}", row.quantity, [number(x) for x in figures], row.verdict())
    return [line, *(f"    {name}: {error}"[:LINE_LENGTH] for name, error in row.errors.items())]
