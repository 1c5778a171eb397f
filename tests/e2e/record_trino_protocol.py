"""Has Trino answer the statements of trino_cases.py. It is too large to start in every run.

Run it with scripts/ on PYTHONPATH.
"""

import json
import tempfile
from pathlib import Path

from harness.services import Services
from harness.trino_protocol import Protocol
from harness.waiting import wait_until
from trino_cases import CASES, HEADERS, ITEMS, RECORDING, answer


def record(port):
    protocol = Protocol(port, HEADERS)
    protocol.answer("CREATE SCHEMA shop")
    wait_until(lambda: "data" in protocol.answer(f"CREATE TABLE IF NOT EXISTS items AS {ITEMS}"), "a worker")
    lines = (f"{json.dumps(name)}: {json.dumps(answer(protocol, case))}" for name, case in CASES.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Services(Path(folder)) as services:
        record(services.port("trino"))
