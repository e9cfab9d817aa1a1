"""Measured rows, their targets and their JSON files. Needs no torch."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORWARD = "forward"
BACKWARD = "backward"
WITH_BACKWARD = "fwd+bwd"
GRAD_GRAD = "grad-grad"
SECOND_ORDER = "2nd-order"
PASSES = (FORWARD, BACKWARD, WITH_BACKWARD, GRAD_GRAD, SECOND_ORDER)
PEAK = "peak MB"
SAVED = "saved MB"


def best(values: dict[str, float], against: str) -> float | None:
    """The least of the values that `against` selects.

    Peers are named "mode:formula". "peer" selects them all, and a mode or a formula its own.
    """
    selected = (
        value
        for name, value in values.items()
        if against in name.split(":") or (against == "peer" and ":" in name)
    )
    return min(selected, default=None)


@dataclass(frozen=True)
class Target:
    """A bound on ours: a multiple of "floor", µs above "native", or a gain over some peers."""

    against: str
    bound: float

    def is_met(self, values: dict[str, float]) -> bool | None:
        """None if either side was not measured. Ratios count to two decimals, as printed."""
        ours, other = values.get("ours"), best(values, self.against)
        if ours is None or other is None:
            return None
        if self.against == "native":
            return ours - other <= self.bound
        if self.against == "floor":
            return round(ours / other, 2) <= self.bound
        return ours == 0 or round(other / ours, 2) >= self.bound

    def __str__(self) -> str:
        if self.against == "native":
            return f"native+{self.bound:g}us"
        return f"{self.bound:g}x {self.against}"


@dataclass
class Row:
    """One pass (in µs) or one memory figure (in MB) of one case, for every implementation."""

    family: str
    operator: str
    label: str
    quantity: str
    host_bound: bool = False
    targets: list[Target] = field(default_factory=list)
    # Graph replay on a GPU, wall time on a CPU, or megabytes.
    values: dict[str, float] = field(default_factory=dict)
    # The wall time of eager calls on a GPU.
    wall: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def judged(self) -> dict[str, float]:
        """The figures that the targets apply to."""
        return self.wall if self.host_bound and self.wall else self.values

    @property
    def floor(self) -> float | None:
        """For a tiny case, this is the time of calling one native operator."""
        return self.judged.get("floor", self.judged.get("native"))

    @property
    def gain(self) -> float | None:
        """How many times faster, or smaller, ours is than the best peer."""
        ours, other = self.judged.get("ours"), best(self.judged, "peer")
        return other / ours if ours and other else None

    def verdict(self) -> str:
        if self.errors:
            return "FAILED"
        outcomes = {target: target.is_met(self.judged) for target in self.targets}
        missed = [str(target) for target, met in outcomes.items() if met is False]
        if missed:
            return f"missed {', '.join(missed)}"
        return "met" if any(outcomes.values()) else ""


@dataclass
class Run:
    """What one command measured, and on what."""

    command: str
    machine: dict[str, Any]
    rows: list[Row] = field(default_factory=list)

    @property
    def description(self) -> str:
        versions = (f"{name} {version}" for name, version in self.machine["versions"].items())
        return f"{self.machine['hardware']}; {', '.join(versions)}"

    def save(self, path: Path) -> None:
        """Writes one row a line, through a rename so that a killed run leaves a whole file."""
        rows = ",\n".join(
            json.dumps({key: value for key, value in asdict(row).items() if value})
            for row in self.rows
        )
        head = f'"command": {json.dumps(self.command)},\n"machine": {json.dumps(self.machine)}'
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.part")
        draft.write_text(f'{{{head},\n"rows": [\n{rows}\n]}}\n', encoding="utf-8")
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Run":
        try:
            saved = json.loads(path.read_text(encoding="utf-8-sig"))
            rows = [
                Row(**row | {"targets": [Target(**target) for target in row.get("targets", [])]})
                for row in saved["rows"]
            ]
            return cls(saved["command"], saved["machine"], rows)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a file of benchmark results: {error!r}") from error
