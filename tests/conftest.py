import itertools
import os
from pathlib import Path

import pytest

from examples.workload import write_nsys
from veloq_mcp import Session


@pytest.fixture(scope="session", autouse=True)
def shared_cache(tmp_path_factory):
    """One cache for the whole run, parallel workers included, so real captures import once."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if os.environ.get("PYTEST_XDIST_WORKER") else root
    os.environ["VELOQ_CACHE_DIR"] = str(root / "cache")


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch) -> Path:
    folder = tmp_path_factory.mktemp("own") / "cache"
    monkeypatch.setenv("VELOQ_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def call(shared_cache):
    return Session().call


@pytest.fixture
def capture(tmp_path):
    """Writes a workload as an Nsight export."""
    numbers = itertools.count()
    return lambda workload: write_nsys(workload, tmp_path / f"run{next(numbers)}.sqlite")
