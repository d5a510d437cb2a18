"""`hardware`: the GPUs that did work, and their host."""

from veloq_mcp.analysis.core.arguments import TraceArgs
from veloq_mcp.analysis.core.context import Context
from veloq_mcp.analysis.core.results import Page
from veloq_mcp.analysis.core.verb import verb
from veloq_mcp.store.manifest import Hardware


class Gpu(Hardware):
    device: int


class HardwareResult(Page[Gpu]):
    host: dict[str, str]


@verb("has_hardware")
def hardware(ctx: Context, args: TraceArgs) -> HardwareResult:
    """GPU models, SMs, memory and bandwidth; CPU and driver."""
    manifest = ctx.trace.manifest
    rows = [Gpu(device=device.device, **dict(device.hardware)) for device in manifest.devices]
    return HardwareResult(total=len(rows), rows=rows, host=manifest.host)
