"""Putting two runs on one footing, and judging the change against noise."""

import math
from dataclasses import dataclass, field
from typing import Literal

from veloq_mcp.analysis.compare.profile import Cost, Costs, Profile

Verdict = Literal["faster", "slower", "no_change", "incomparable"]
_SIGMAS = 3
_LEAST_CHANGE = 0.01
# Without steps there is no measure of noise, so this stands in for it.
_LEAST_CHANGE_UNMEASURED = 0.02
_LEAST_KERNEL_CHANGE = 0.03
_LEAST_KERNEL_WEIGHT = 0.001


@dataclass
class Comparison:
    before: Costs
    after: Costs
    per: Literal["step", "run"]
    notes: list[str] = field(default_factory=list)

    @property
    def change(self) -> float:
        return self.after.wall.ns / self.before.wall.ns - 1

    @property
    def noise(self) -> float:
        before, after = self.before.wall, self.after.wall
        measured = self.per == "step" and min(before.count, after.count) >= 3
        floor = _LEAST_CHANGE if measured else _LEAST_CHANGE_UNMEASURED
        return max(_SIGMAS * math.hypot(before.error, after.error) / before.ns, floor)


def _length_ratio(before: Profile, after: Profile) -> float | None:
    """How many times more work the second run does, if it launches the same kernels alike."""
    shared = sorted(before.launches.keys() & after.launches.keys())
    ratios = {key: after.launches[key].count / before.launches[key].count for key in shared}
    for key in sorted(shared, key=lambda key: -before.launches[key].ns)[:10]:
        alike = [other for other in shared if abs(ratios[other] / ratios[key] - 1) < 0.1]
        if all(
            sum(side[k].ns for k in alike) >= 0.6 * sum(cost.ns for cost in side.values())
            for side in (before.launches, after.launches)
        ):
            return ratios[key]
    return None


def _same_step(before: Profile, after: Profile, ratio: float | None) -> bool:
    methods = before.step_kind[0], after.step_kind[0]
    if methods == ("ranges", "ranges") and before.step_kind == after.step_kind:
        return True
    in_proportion = abs(after.step_count / before.step_count / (ratio or 1) - 1) < 0.15
    # With other kernels there is no ratio; a period of one may be a chunk of a step.
    rebuilt = ratio is None and "ranges" not in methods and max(before.period, after.period) > 1
    return in_proportion or rebuilt


def _one_repeat(profile: Profile, repeats: float) -> Costs:
    """A run that repeats the other has pauses between the repeats, which the other lacks."""
    wall, parts = profile.run.wall.ns, dict(profile.run.by["part"])
    if repeats == round(repeats):
        for index in range(1, round(repeats)):
            for part, ns in profile.pauses.get(
                profile.op_count * index // round(repeats), {}
            ).items():
                if ns:
                    wall, parts[part] = wall - ns, Cost(parts[part].ns - ns)
    return Costs(Cost(wall, repeats), profile.run.by | {"part": parts}).scaled(1 / repeats)


def compare(before: Profile, after: Profile) -> Comparison | None:
    """None if nothing suggests that the two ran the same program."""
    shared = before.run.by["kernel"].keys() & after.run.by["kernel"].keys()
    same_ranges = before.run.by["range"].keys() & after.run.by["range"].keys()
    if not (shared or same_ranges or before.step_count == after.step_count > 0):
        return None
    ratio = _length_ratio(before, after)
    if before.step and after.step and before.step.wall.ns and _same_step(before, after, ratio):
        notes = [
            f"{side}: {n}." for side, p in (("Before", before), ("After", after)) for n in p.notes
        ]
        return Comparison(before.step, after.step, "step", notes)
    if not before.run.wall.ns:
        return None
    unmeasured = "No common step was found, so noise is not measured"
    if ratio is None or ratio == 1:
        return Comparison(
            before.run, after.run, "run", [f"{unmeasured} and equal work is assumed."]
        )
    note = (
        f"{unmeasured}. After launches {ratio:.3g}x the kernels; times are for the shorter's work."
    )
    return Comparison(
        _one_repeat(before, max(1 / ratio, 1)), _one_repeat(after, max(ratio, 1)), "run", [note]
    )


def judge(comparison: Comparison, communication: set[str]) -> tuple[Verdict, str | None]:
    """The verdict, and the kernel that decided it where wall time was within noise."""
    if abs(comparison.change) > comparison.noise:
        return "slower" if comparison.change > 0 else "faster", None
    before, after = comparison.before.by["kernel"], comparison.after.by["kernel"]
    deltas = {
        name: after.get(name, Cost()).ns - before.get(name, Cost()).ns
        for name in sorted((before.keys() | after.keys()) - communication)
    }
    name = max(deltas, key=lambda name: abs(deltas[name]), default="")
    if name in before and name in after:
        delta, old, new = deltas[name], before[name], after[name]
        clear = abs(delta) > max(
            _SIGMAS * math.hypot(old.error, new.error),
            _LEAST_KERNEL_CHANGE * old.ns,
            _LEAST_KERNEL_WEIGHT * comparison.before.wall.ns,
            # A change of clocks moves all kernels; this one must stand out from the rest.
            2 * abs(sum(deltas.values()) - delta),
        )
        if clear and abs(new.count / old.count - 1) < 0.01:
            return "slower" if delta > 0 else "faster", name
    return "no_change", None
