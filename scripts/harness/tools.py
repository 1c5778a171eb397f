"""Where the clone, the cache directory and the installed tools are."""

import functools
import importlib
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hydrofoil"


@functools.cache
def tool(name: str) -> Path:
    """The directory of one of the tools of `scripts/install`, installed first if need be."""
    subprocess.run([ROOT / "scripts/install", name], check=True)
    return CACHE / "tools" / name


def client_library(module: str) -> ModuleType:
    """Imports one of the packages of the tool `python-clients`."""
    if (folder := str(tool("python-clients"))) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(module)


def hydrofoil_binary(profile: str) -> Path:
    target = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
    binary = Path(os.environ.get("HYDROFOIL_BIN") or target / profile / "hydrofoil").resolve()
    if not binary.is_file():
        raise FileNotFoundError(f"there is no binary at {binary}; build it, or set HYDROFOIL_BIN")
    return binary
