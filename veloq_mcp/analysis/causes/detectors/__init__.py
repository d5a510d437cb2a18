"""The detectors, in the order in which they may claim time. To add one, list it here."""

from veloq_mcp.analysis.causes.detectors import copies, host, kernels, multi_gpu, phases
from veloq_mcp.analysis.causes.findings import Case, Detector
from veloq_mcp.analysis.causes.ledger import Ledger, critical

DETECTORS: tuple[Detector, ...] = (
    copies.um_migration,
    phases.warmup,
    phases.slow_iteration,
    copies.small_copies,
    copies.pageable_copy,
    copies.exposed_copy,
    multi_gpu.exposed_communication,
    host.blocking_calls,
    host.host_bound,
    host.launch_bound,
    multi_gpu.device_imbalance,
    kernels.underfilled_gpu,
    kernels.hot_kernel,
)


def examine(ledgers: list[Ledger]) -> Case:
    """Findings come from one GPU, the critical one, so they add up to at most its span."""
    case = Case(critical(ledgers), ledgers)
    for detect in DETECTORS:
        detect(case)
    case.findings.sort(key=lambda finding: -(finding.recoverable_ns or 0))
    return case
