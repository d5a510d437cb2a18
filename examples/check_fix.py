"""An unattended MCP session: name what was wrong, and exit with 0 only if the fix helped.

python examples/check_fix.py [BEFORE AFTER]
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters
from workload import training, write_nsys


async def check(before: str, after: str, environment: dict[str, str]) -> int:
    arguments = ["-m", "veloq_mcp", "serve", before, after]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=environment)
    async with Client(server) as client:
        results = [
            await client.call_tool("triage", {"trace": before}),
            await client.call_tool("diff", {"before": before, "after": after}),
            await client.call_tool("triage", {"trace": after}),
        ]
    answers = [json.loads(result.content[0].text) for result in results]
    for label, answer in zip(("before", "change", "after"), answers, strict=True):
        print(f"{label}: {answer.get('summary') or answer['error']['message']}")
    return 0 if answers[1].get("verdict") == "faster" else 1


def main() -> int:
    if len(sys.argv) > 1:
        before, after = map(os.path.abspath, sys.argv[1:])
        return anyio.run(check, before, after, dict(os.environ))
    print("No captures given: using GENERATED ones. Their numbers are made up, not measured.")
    with tempfile.TemporaryDirectory() as folder:
        before, after = (
            str(write_nsys(training(ms), Path(folder, f"{ms}.sqlite"))) for ms in (6, 0)
        )
        return anyio.run(check, before, after, {**os.environ, "VELOQ_CACHE_DIR": folder})


if __name__ == "__main__":
    sys.exit(main())
