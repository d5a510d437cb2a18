"""Starts the server with the command given, and checks a recipe's answer over stdio."""

import os
import sys
from pathlib import Path

import anyio
from mcp import Client, StdioServerParameters

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from workload import training, write_nsys


async def main(command: str, *words: str) -> None:
    capture = write_nsys(training(load_ms=6), Path("run.sqlite").absolute())
    arguments = [*words, "serve", str(capture)]
    server = StdioServerParameters(command=command, args=arguments, env=dict(os.environ))
    async with Client(server, mode="legacy") as client:
        answer = (await client.call_tool("recipe_gpu_idle_audit", {})).structured_content
        assert answer["steps"][0]["result"]["rows"][0]["range"] == "load batch", answer
        assert not (await client.call_tool("sql", {"query": "FROM ranges"})).is_error
    print("answers:", command, *words)


anyio.run(main, *sys.argv[1:])
