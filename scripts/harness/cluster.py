"""A real server with real `hydrofoil worker` processes."""

import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from harness.server import Server, node_environment
from harness.waiting import LOOPBACK, free_port, wait_until


class Worker:
    """Keeps its data directory and its port from one start to the next."""

    def __init__(self, command: Sequence[str], directory: Path, config: str) -> None:
        self.directory = directory
        self.port = free_port()
        self.command = [*command, "--port", str(self.port), "--data-dir", "data", "--config", "hydrofoil.toml"]
        directory.mkdir(parents=True)
        (directory / "hydrofoil.toml").write_text(config)
        self.start()

    def start(self) -> None:
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(
                self.command, cwd=self.directory, env=node_environment(), stdin=subprocess.DEVNULL, stderr=log
            )

    def signal(self, how: signal.Signals) -> None:
        self.process.send_signal(how)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def copies(self) -> list[Path]:
        """Its files of volumes on workers."""
        return list(self.directory.glob("data/replicas/*/*/*"))

    def log(self) -> str:
        return (self.directory / "log").read_text()


class Cluster(Server):
    """The coordinator. Its workers end with it."""

    def __init__(self, binary: Path, directory: Path, config: str = "") -> None:
        self.cluster_port = free_port()
        self.workers: list[Worker] = []
        super().__init__(binary, directory, f"cluster_port = {self.cluster_port}\n{config}")

    def __enter__(self) -> "Cluster":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.kill()
        self.kill()

    def worker_command(self, *options: str) -> list[str]:
        return [str(self.binary), "worker", "--coordinator", f"{LOOPBACK}:{self.cluster_port}", *options]

    def start_worker(self, *options: str, config: str = "", core: int | None = None) -> Worker:
        pinning = [] if core is None else ["taskset", "--cpu-list", str(core)]
        directory = self.directory / f"worker{len(self.workers)}"
        self.workers.append(Worker([*pinning, *self.worker_command(*options)], directory, config))
        return self.workers[-1]

    def add_workers(self, count: int, *options: str, config: str = "", core: int | None = None) -> list[Worker]:
        """Returns once they have joined."""
        added = [self.start_worker(*options, config=config, core=core) for _ in range(count)]
        self.wait_for(added)
        return added

    def wait_for(self, workers: Sequence[Worker]) -> None:
        wait_until(lambda: {worker.port for worker in workers} <= set(self.nodes()), "workers to join")

    def nodes(self) -> dict[int, dict[str, Any]]:
        """The rows of SHOW COMPUTE NODES for those that are alive, by port."""
        sql = self.client()
        with sql.connection:
            return {node["HeartbeatPort"]: node for node in sql.records("SHOW COMPUTE NODES WHERE Alive = 'true'")}

    def figure(self, column: str) -> list[int]:
        """Of each worker that is alive, in the order in which they were added."""
        nodes = self.nodes()
        return [nodes[worker.port][column] for worker in self.workers if worker.port in nodes]
