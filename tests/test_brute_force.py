"""Verbs against references that test every nanosecond and every pair, on hostile random traces.

Times come from a small range, so intervals often touch, tie, cross or have no length, and both
processes use the same thread, stream and correlation ids.
"""

import random
import shlex
from collections import Counter
from itertools import pairwise

import pytest

from examples.workload import GpuEvent, HostEvent, Workload, write_nsys
from tests.support import all_rows

HORIZON = 160
PIDS, DEVICES, STREAMS, TIDS = (11, 12), (0, 1), (7, 8), (1, 2)


def hostile(seed: int) -> Workload:
    rng, workload = random.Random(seed), Workload()

    def interval(longest):
        start = rng.randrange(HORIZON)
        return start, start + rng.choice([0, rng.randint(1, longest), rng.randint(1, longest)])

    for pid in PIDS:
        for correlation in range(1, 26):
            kind = rng.choice(["kernel", "kernel", "kernel", "memcpy", "memset"])
            name = rng.choice(["a", "b"]) if kind == "kernel" else "HtoD"
            place = pid, rng.choice(DEVICES), rng.choice(STREAMS)
            workload.ops.append(GpuEvent(kind, name, *interval(9), correlation, *place, bytes=900))
            if seed % 3 or rng.random() < 0.9:
                call = HostEvent(
                    "cudaLaunchKernel", *interval(6), pid, rng.choice(TIDS), correlation
                )
                workload.calls.append(call)
        for _ in range(22):
            start, end = interval(70)
            end = None if rng.random() < 0.08 else end
            closer = 9 if end and rng.random() < 0.08 else None
            where = pid, rng.choice(TIDS)
            workload.ranges.append(HostEvent(rng.choice("pqr"), start, end, *where, None, closer))
    return workload


class Reference:
    def __init__(self, workload: Workload):
        self.ops, self.ranges = workload.ops, workload.ranges
        self._calls = {(call.pid, call.correlation): call for call in workload.calls}
        self._last = max(time for r in self.ranges for time in (r.start, r.end or 0))

    def launcher(self, op):
        return self._calls.get((op.pid, op.correlation))

    def end(self, event):
        return self._last if event.end is None else event.end

    def owners(self, op):
        """Outermost first."""
        call = self.launcher(op)
        around = [
            (r.start, -self.end(r), row)
            for row, r in enumerate(self.ranges)
            if call and not r.closed_by and (r.pid, r.tid) == (call.pid, call.tid)
            if r.start <= call.start and call.end <= self.end(r)
        ]
        return [self.ranges[row] for *_, row in sorted(around)]

    def owned(self, owner, ops):
        return [op for op in ops if any(r is owner for r in self.owners(op))]


def instants(ops) -> Counter:
    return Counter(time for op in ops for time in range(op.start, op.end))


def spent(ops, kind=None) -> int:
    return sum(op.end - op.start for op in ops if kind in (None, op.kind))


def holes(ops) -> list[tuple[int, int]]:
    """An operation of no length still splits a gap."""
    busy, marks = instants(ops), sorted({time for op in ops for time in (op.start, op.end)})
    return [(a, b - a) for a, b in pairwise(marks) if a not in busy]


@pytest.fixture(scope="module", params=range(12))
def case(request, tmp_path_factory):
    workload = hostile(request.param)
    return write_nsys(workload, tmp_path_factory.mktemp("random") / "t.sqlite"), Reference(workload)


def test_gaps(call, case):
    trace, ref = case
    lanes = {
        "trace": lambda op: 0,
        "device": lambda op: op.device,
        "stream": lambda op: (op.pid, op.device, op.stream),
    }
    for scope, lane in lanes.items():
        keys = {lane(op) for op in ref.ops}
        expected = [gap for key in keys for gap in holes([o for o in ref.ops if lane(o) == key])]
        args = {"trace": trace, "device": "all", "scope": scope}
        rows = all_rows(call, "gaps", min_duration=1, **args)
        assert sorted((row["start_ns"], row["duration_ns"]) for row in rows) == sorted(expected)
        windowed = all_rows(call, "gaps", min_duration=2, start=40, end=90, **args)
        assert len(windowed) == sum(n >= 2 and at < 90 and at + n > 40 for at, n in expected)
    for row in rows[:3]:
        sides = call("inspect", trace=trace, row_ids=[row["prev_row_id"], row["next_row_id"]])
        before, after = sides["rows"]
        assert before["start_ns"] + before["duration_ns"] == row["start_ns"]
        assert after["start_ns"] == row["start_ns"] + row["duration_ns"]


def test_concurrency_summary_and_breakdown(call, case):
    trace, ref = case
    answers = (call(tool, trace=trace) for tool in ("concurrency", "summary", "triage"))
    rows = (answer.get("rows") or answer["breakdown"] for answer in answers)
    for device, overlap, summary, breakdown in zip(DEVICES, *rows, strict=True):
        ops = [op for op in ref.ops if op.device == device]
        busy, span = instants(ops), max(op.end for op in ops) - min(op.start for op in ops)
        compute = instants(op for op in ops if op.kind == "kernel").keys()
        copying = instants(op for op in ops if op.kind != "kernel").keys()
        assert (overlap["union_ns"], overlap["sum_ns"]) == (len(busy), spent(ops))
        assert overlap["peak"] == max(busy.values())
        assert overlap["compute_copy_overlap_ns"] == len(compute & copying)
        for stream in overlap["streams"]:
            own = [op for op in ops if (op.pid, op.stream) == (stream["process"], stream["stream"])]
            assert stream["overlap_ns"] == spent(own) - len(instants(own))
        assert (summary["span_ns"], summary["busy_ns"]) == (span, len(busy))
        parts = breakdown["parts"]
        assert (parts["compute"], parts.get("exposed_copy", 0)) == (
            len(compute),
            len(copying - compute),
        )
        assert sum(parts.values()) == span and min(parts.values()) >= 0


@pytest.mark.parametrize(("start", "end"), [(None, None), (33, 101)])
def test_timeline_and_windows(call, case, start, end):
    trace, ref = case
    args = {"trace": trace, "device": 1, "start": start, "end": end}
    window, origin = range(start or 0, end or 2 * HORIZON), start or 0

    def buckets(kind, weight):
        found = Counter()
        ops = [op for op in ref.ops if op.device == 1 and kind in (None, op.kind)]
        for time, count in instants(ops).items():
            found[origin + (time - origin) // 7 * 7] += weight(count) * (time in window)
        return +found

    rows = all_rows(call, "timeline", interval=7, **args)
    busy, kernel = buckets(None, bool), buckets("kernel", int)
    assert {row["start_ns"]: row["busy_ns"] for row in rows} == busy
    assert +Counter({row["start_ns"]: row["kernel_ns"] for row in rows}) == kernel
    assert call("summary", **args)["rows"][0]["busy_ns"] == busy.total()
    stats = all_rows(call, "stats", **args)
    assert sum(row["total_ns"] for row in stats) == kernel.total()
    kernels = [op for op in ref.ops if op.device == 1 and op.kind == "kernel"]
    seen = [op for op in kernels if any(t in window for t in (op.start, *range(op.start, op.end)))]
    assert sum(row["count"] for row in stats) == len(seen)


@pytest.mark.parametrize(
    "narrowing", [{"device": "all"}, {"device": 0}, {"device": "all", "stream": 8}]
)
def test_inclusive_attribution(call, case, narrowing):
    trace, ref = case
    ops = [op for op in ref.ops if narrowing["device"] in ("all", op.device)]
    ops = [op for op in ops if narrowing.get("stream", op.stream) == op.stream]
    expected = []
    for r in ref.ranges:
        own = ref.owned(r, ops)
        span = max(op.end for op in own) - min(op.start for op in own) if own else 0
        others = [
            op
            for op in ops
            if (c := ref.launcher(op)) and c.pid == r.pid and (c.tid != r.tid or r.closed_by)
            if r.start <= c.start <= ref.end(r)
        ]
        totals = spent(own, "kernel"), spent(own, "memcpy"), span, spent(others, "kernel")
        expected.append((r.start, ref.end(r) - r.start, *totals))
    fields = ("start_ns", "duration_ns", "attributed_kernel_ns", "attributed_memcpy_ns")
    fields += ("gpu_span_ns", "other_thread_kernel_ns")
    rows = all_rows(call, "slices", trace=trace, **narrowing)
    assert sorted(tuple(row.get(field, 0) for field in fields) for row in rows) == sorted(expected)


def test_innermost_attribution_and_within(call, case):
    trace, ref = case
    kernels = [op for op in ref.ops if op.kind == "kernel"]
    leaves, paths = Counter(), Counter()
    for op in kernels:
        chain = ref.owners(op)
        # A path holds the ranges that enclose the innermost, not those that merely cross it.
        nested = [
            r for i, r in enumerate(chain) if all(ref.end(r) >= ref.end(x) for x in chain[i:])
        ]
        leaves[chain[-1].name if chain else "(no range)"] += 1
        paths["/".join(r.name for r in nested) or "(no range)"] += 1
    args = {"trace": trace, "device": "all"}
    by_leaf = all_rows(call, "stats", group_by="nvtx-parent", **args)
    assert {row["name"]: row["count"] for row in by_leaf} == leaves
    by_path = all_rows(call, "stats", group_by="nvtx-path", **args)
    assert {row["path"]: row["count"] for row in by_path} == paths
    for name in "pqr":
        under = [op for op in kernels if any(r.name == name for r in ref.owners(op))]
        rows = all_rows(call, "search", type="kernel", within=name, **args)
        assert sorted(row["start_ns"] for row in rows) == sorted(op.start for op in under)


def test_percentiles(call, case):
    trace, ref = case
    for row in all_rows(call, "stats", trace=trace, device="all"):
        times = sorted(op.end - op.start for op in ref.ops if op.name == row["name"])
        nearest_rank = [times[-(-len(times) * percent // 100) - 1] for percent in (50, 99)]
        assert [row["p50_ns"], row["p99_ns"]] == nearest_rank
        slowest = call("inspect", trace=trace, row_ids=row["max_row_id"])["rows"][0]
        assert (row["min_ns"], row["max_ns"], slowest["duration_ns"]) == (
            times[0],
            times[-1],
            times[-1],
        )


def test_launch_skip(call, case):
    trace, ref = case
    kernels = sorted((op for op in ref.ops if op.kind == "kernel"), key=lambda op: op.start)
    for number, op in list(enumerate(kernels))[::4]:
        namesakes = [k for k in kernels if (k.pid, k.name) == (op.pid, op.name)]
        if all(map(ref.launcher, namesakes)):
            namesakes.sort(key=lambda k: ref.launcher(k).start)
        words = shlex.split(call("ncu_command", trace=trace, row_id=f"kernel:{number}")["command"])
        assert words[words.index("--kernel-name") + 1] == op.name
        assert int(words[words.index("--launch-skip") + 1]) == namesakes.index(op)
