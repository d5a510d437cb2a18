"""The triage of one capture, whatever its format."""

from pydantic import Field

from veloq_mcp.analysis.causes.detectors import examine
from veloq_mcp.analysis.causes.findings import Finding
from veloq_mcp.analysis.causes.ledger import Ledger, ledgers
from veloq_mcp.analysis.causes.steps import Steps
from veloq_mcp.analysis.core.results import Model, NextCall, Result
from veloq_mcp.analysis.core.scope import Scope
from veloq_mcp.store import shape
from veloq_mcp.store.trace import Trace
from veloq_mcp.text import duration, percent, shorten

_UNEXPLAINED = {
    "idle_unknown": "has no launch call to explain it, or may hide unrecorded work",
    "idle_queued": "passed with work already launched: it waited for another GPU or process, "
    "or for work that the capture lacks",
}


class Breakdown(Model):
    device: int
    rank: int | None = None
    span_ns: int
    warmup_ns: int | None = None
    parts: dict[str, int]


class StepSummary(Model):
    method: str
    range: str | None
    count: int
    p50_ns: int


class Diagnosis(Result):
    summary: str
    findings: list[Finding] = []
    breakdown: list[Breakdown] = []
    steps: StepSummary | None = None
    host_range: str = Field(default="", exclude=True)


def breakdown_of(ledger: Ledger) -> Breakdown:
    warm_up = min(ledger.warm_up_end, ledger.end) - ledger.start
    return Breakdown(
        device=ledger.device.device,
        span_ns=ledger.span_ns,
        warmup_ns=warm_up or None,
        parts=ledger.parts(),
    )


def _summarise(steps: Steps | None) -> StepSummary | None:
    if not steps:
        return None
    name, count = steps.name and shorten(steps.name), len(steps.durations)
    return StepSummary(method=steps.method, range=name, count=count, p50_ns=steps.typical_ns)


def incomplete(trace: Trace, problems: list[str]) -> list[Finding]:
    """It leads the findings, since it qualifies all the others."""
    if not problems:
        return []
    return [
        Finding(
            kind="incomplete_capture",
            recoverable_ns=0,
            summary=f"The capture is incomplete. {problems[0]}",
            fix="Capture again before trusting totals or idle time.",
            next=NextCall(tool="info", args={"trace": trace.name}, why="all warnings"),
        )
    ]


def diagnose(scope: Scope, found: list[Ledger] | None = None) -> Diagnosis:
    trace = scope.trace
    found = ledgers(scope) if found is None else found
    problems = trace.manifest.warnings()
    if not problems and not trace.shape & {"has_kernels", "has_graph_trace"}:
        problems = [f"It has no kernels, so GPU time is unknown. {shape.explain(['has_kernels'])}"]
    first = incomplete(trace, problems)
    notes = [*problems[1:], *trace.manifest.warnings("devices", "graphs")[len(problems) :]]
    if not found:
        result = Diagnosis(summary="No GPU work is in scope.", findings=first, notes=notes)
        for kind in [kind for kind in ("nvtx", "runtime", "osrt") if f"has_{kind}" in trace.shape]:
            args = {"trace": trace.name, "type": kind} | (
                {"device": "all"} if scope.devices else {}
            )
            result.next.append(NextCall(tool="stats", args=args, why="where host time goes"))
    else:
        case = examine(found)
        ledger = case.ledger
        computed = ledger.parts()
        if first and not ledger.computing.any():
            case.findings = []
        result = Diagnosis(
            summary=f"GPU {ledger.device.device} computes for "
            f"{percent(computed['compute'], ledger.span_ns)} of {duration(ledger.span_ns)}; "
            + (
                f"the main cause is {case.findings[0].kind}."
                if case.findings
                else "no problem stands out."
            ),
            findings=[*first, *case.findings],
            breakdown=[breakdown_of(each) for each in found],
            steps=_summarise(ledger.steps),
            notes=[*notes, *case.notes],
            host_range=case.host_range,
        )
        for part, why in _UNEXPLAINED.items():
            if case.matters(ns := computed.get(part, 0)):
                result.notes.append(f"{case.amount(ns)} of idle time {why}.")
        if not case.findings:
            result.next = [case.call("stats", "the kernels, by time")]
    if first:
        result.summary = "The capture is incomplete: GPU time that it lacks is unknown, not idle."
    return result
