"""An MCP client that starts veloq-mcp and walks a capture from `info` to an ncu command.

python examples/walk_session.py [CAPTURE]
"""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import anyio
from mcp import Client, StdioServerParameters
from workload import training, write_nsys


async def show_progress(progress: float, total: float | None, message: str | None) -> None:
    print(f"  {progress:.0%} {message}")


async def walk(capture: Path, environment: dict[str, str]) -> bool:
    server = StdioServerParameters(
        command=sys.executable, args=["-m", "veloq_mcp", "serve", str(capture)], env=environment
    )
    async with Client(server) as client:
        offered = [tool.name for tool in (await client.list_tools()).tools]
        print(f"{len(offered)} tools apply to {capture.name}.")

        async def call(tool: str, args: dict[str, Any]) -> dict[str, Any]:
            print(f"\n> {tool} {json.dumps(args)}")
            result = await client.call_tool(tool, args, progress_callback=show_progress)
            print(result.content[0].text)
            return json.loads(result.content[0].text)

        if "error" in await call("info", {}):
            return False
        triage = await call("triage", {})
        for finding in triage["findings"][:1]:
            await call(finding["next"]["tool"], finding["next"]["args"])
        if "ncu_command" in offered:
            kernels = await call("stats", {"device": "all", "limit": 3})
            profile = await call("ncu_command", {"row_id": kernels["rows"][0]["max_row_id"]})
            print(f"\nTo look inside the top kernel:\n  {profile['command']}")
        print(f"\n{triage['summary']}")
        for finding in triage["findings"][:1]:
            print(f"{finding['summary']}\nFix: {finding['fix']}")
        return True


def main() -> int:
    if len(sys.argv) > 1:
        return 0 if anyio.run(walk, Path(sys.argv[1]).absolute(), dict(os.environ)) else 1
    print("No capture given: using a GENERATED one. Its numbers are made up, not measured.")
    with tempfile.TemporaryDirectory() as folder:
        capture = write_nsys(training(load_ms=6), Path(folder, "generated_training.sqlite"))
        environment = {**os.environ, "VELOQ_CACHE_DIR": str(Path(folder, "cache"))}
        return 0 if anyio.run(walk, capture, environment) else 1


if __name__ == "__main__":
    sys.exit(main())
