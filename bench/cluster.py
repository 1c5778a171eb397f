"""TPC-H on workers that are pinned to one core each, warm, over the demo's lake. The coordinator is not pinned.

Then the same against a Trino cluster of that shape, through a metastore, and what a fourth worker costs the
caches, what 16 workers read and send, and what a lost worker costs a query.
"""

import argparse
import os
import signal
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import column_statistics
import copies
from common import (
    Answers,
    Run,
    binary,
    cpu_seconds,
    duckdb_answers,
    new_services,
    open_c_client,
    open_trino,
    option_parser,
    prepare_lake,
    print_conditions,
    print_table,
    race,
    time_trino,
)
from harness import tpch
from harness.cluster import Cluster
from harness.metastore import Metastore
from harness.server import directory_catalog, metastore_catalog
from harness.waiting import wait_until

PARTS = ["scaling", "trino", "resizing", "many", "recovery"]
CORES = sorted(os.sched_getaffinity(0))


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--runs", type=int, default=3, help="how many runs the median is taken of")
    options = parser.parse_args()
    lake = prepare_lake(options)
    queries = tpch.queries(lake.scale)
    with lake.open_duckdb() as connection:
        answers = duckdb_answers(connection, queries)
    print_conditions(lake.scale, ["TLS is on"])
    for part in options.parts:
        with open_cluster(options, lake) as cluster:
            if part == "trino":
                against_trino(cluster, lake, answers, options)
            else:
                measure = {"scaling": scaling, "resizing": resizing, "many": many, "recovery": recovery}[part]
                measure(cluster, queries, answers, options.runs)


@contextmanager
def open_cluster(options: argparse.Namespace, lake: tpch.DemoLake) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(dir=options.data) as scratch, Cluster(binary(options), Path(scratch)) as cluster:
        cluster.client().create_catalog("lake", directory_catalog(lake.warehouse.as_uri()))
        yield cluster


@contextmanager
def client(cluster: Cluster, warehouse: str = "default_warehouse") -> Iterator[Run]:
    with open_c_client(cluster.mysql_port, "lake.tpch") as run:
        run(f"SET WAREHOUSE {warehouse}")
        yield run


def memory_of(workers: int) -> str:
    """The config of one of so many, which share two thirds of the machine."""
    return f"memory_limit = {os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE') * 2 // 3 // workers}"


def scaling(cluster: Cluster, queries: Mapping[int, str], answers: Answers, runs: int) -> None:
    for warehouse, cores in {"one": CORES[:1], "two": CORES[:2]}.items():
        cluster.client()(f"CREATE WAREHOUSE {warehouse}")
        for core in cores:
            cluster.add_workers(1, "--warehouse", warehouse, config=memory_of(2 * len(cores)), core=core)
    with client(cluster, "one") as one, client(cluster, "two") as two:
        cases = {"One": (one, answers), "Two": (two, answers)}
        race(cases, queries, 2)
        seconds = race(cases, queries, runs)
    rows = ([name, f"{total:.2f}", f"{seconds['One'] / total:.2f}"] for name, total in seconds.items())
    print_table(["Workers", "Seconds", "Times as fast as one"], rows)


def against_trino(cluster: Cluster, lake: tpch.DemoLake, answers: Answers, options: argparse.Namespace) -> None:
    """Trino has column statistics, and is timed on its second pass."""
    queries = tpch.queries(lake.scale)
    with new_services(options) as services:
        metastore = Metastore(services.address("metastore"))
        copies.register(lake, metastore, "parquet", copies.copy(lake, "plain").as_uri())
        for core in CORES[:2]:
            cluster.add_workers(1, config=memory_of(2), core=core)
        cluster.client().create_catalog("hive", metastore_catalog(metastore.address))
        with open_c_client(cluster.mysql_port, "hive.parquet") as run:
            race({"Hydrofoil": (run, answers)}, queries, 2)
            seconds = race({"Hydrofoil": (run, answers)}, queries, options.runs)
        for worker in cluster.workers:
            worker.kill()
        column_statistics.publish(lake, metastore, ["parquet"])
        services.trino_cores = CORES[:2]
        for name in ("trino-first", "trino-second"):
            services.port(name)
        run = open_trino(services, "parquet")
        wait_until(lambda: len(run("SELECT 1 FROM system.runtime.nodes WHERE state = 'active'")) == 3, "both workers")
        seconds["Trino"] = [time_trino(run, queries, answers) for _ in range(2)][-1]
    rows = ([name, f"{total:.2f}", f"{total / seconds['Hydrofoil']:.1f}"] for name, total in seconds.items())
    print_table(["Two workers of", "Seconds", "Over Hydrofoil's"], rows)


def resizing(cluster: Cluster, queries: Mapping[int, str], answers: Answers, _: int) -> None:
    cluster.add_workers(3, config=memory_of(4))
    with client(cluster) as run:
        race({"Three": (run, answers)}, queries, 2)
        cached = sum(cluster.figure("DecodedMissBytes"))
        hits = sum(cluster.figure("DecodedHitBytes"))
        cluster.add_workers(1, config=memory_of(4))
        race({"Four": (run, answers)}, queries, 1)
    hits, misses = sum(cluster.figure("DecodedHitBytes")) - hits, sum(cluster.figure("DecodedMissBytes")) - cached
    figures = [f"{hits / (hits + misses):.1%}", f"{1 - misses / cached:.1%}"]
    print_table(["Workers", "Bytes read that hit", "Cached bytes not read again"], [["From 3 to 4", *figures]])


def many(cluster: Cluster, queries: Mapping[int, str], answers: Answers, _: int) -> None:
    assert cluster.process
    rows = []
    for count in (4, 8, 16):
        for number in range(len(cluster.workers), count):
            cluster.add_workers(1, config=memory_of(16), core=CORES[number % len(CORES)])
        with client(cluster) as run:
            case = {f"{count} workers": (run, answers)}
            race(case, queries, 2)
            before = totals(cluster)
            race(case, queries, 1)
        read, received, (coordinator, *workers) = (
            [new - old for new, old in zip(*pair, strict=True)] for pair in zip(totals(cluster), before, strict=True)
        )
        figures = [min(read) / 1e6, max(read) / 1e6, sum(received) / 1e6, sum(workers), coordinator]
        rows.append([str(count), *(f"{figure:.2f}" for figure in figures)])
    reading = ["Fewest rows read, millions", "Most", "MB between workers"]
    print_table(["Workers", *reading, "Workers' CPU seconds", "Coordinator's"], rows)


def recovery(cluster: Cluster, queries: Mapping[int, str], answers: Answers, _: int) -> None:
    cluster.add_workers(2, config=memory_of(3))
    rows = []
    with client(cluster) as run:
        case, query = {"Q6": (run, answers)}, {6: queries[6]}
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            [victim] = cluster.add_workers(1, config=memory_of(3))
            race(case, query, 2)
            victim.signal(fault)
            rows.append([fault.name, f"{race(case, query, 1)['Q6']:.2f}"])
    print_table(["Sent to one of three workers", "Seconds until the next answer"], rows)


def totals(cluster: Cluster) -> list[list[float]]:
    processes = [cluster.process, *(worker.process for worker in cluster.workers)]
    counts = [[float(count) for count in cluster.figure(name)] for name in ("RowsRead", "BytesReceived")]
    return [*counts, [cpu_seconds(process.pid) for process in processes if process]]


if __name__ == "__main__":
    main()
