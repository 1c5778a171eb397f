"""The 22 TPC-H queries on Hive tables of Parquet files in S3, with a delay added to each request."""

import argparse
from collections.abc import Mapping

import pyarrow.fs

import column_statistics
import copies
from common import (
    Answers,
    Run,
    duckdb_answers,
    new_server,
    new_services,
    open_trino,
    option_parser,
    prepare_lake,
    print_conditions,
    print_table,
    race,
    time_trino,
)
from harness import tpch
from harness.metastore import Metastore
from harness.server import Server, metastore_catalog
from harness.services import S3_ACCESS_KEY, S3_BUCKET, S3_REGION, S3_SECRET_KEY
from slow_relay import SlowRelay

COLD = "Hydrofoil, each query with empty caches"


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "trino"])
    parser.add_argument("--delay", type=float, default=30, help="milliseconds added to each request")
    parser.add_argument("--runs", type=int, default=3, help="how many warm runs the median is taken of")
    options = parser.parse_args()
    lake = prepare_lake(options)
    folder, queries = copies.copy(lake, "plain"), tpch.queries(lake.scale)
    with lake.open_duckdb() as connection:
        answers = duckdb_answers(connection, queries)

    results: dict[str, tuple[float, int]] = {}
    with new_services(options) as services:
        keys = {"access_key": S3_ACCESS_KEY, "secret_key": S3_SECRET_KEY, "region": S3_REGION}
        s3 = pyarrow.fs.S3FileSystem(endpoint_override=services.address("s3"), **keys)
        pyarrow.fs.copy_files(str(folder), f"{S3_BUCKET}/tpch", destination_filesystem=s3)
        metastore = Metastore(services.address("metastore"))
        copies.register(lake, metastore, "remote", f"s3a://{S3_BUCKET}/tpch")
        copies.register(lake, metastore, "nearby", folder.as_uri())
        relay = SlowRelay(services.port("s3"), options.delay / 1000)
        catalog = metastore_catalog(metastore.address)
        catalog |= {f"aws.s3.{key}": value for key, value in {"endpoint": relay.address, **keys}.items()}
        if "hydrofoil" in options.engines:
            results |= run_hydrofoil(options, relay, catalog, queries, answers)
        if "trino" in options.engines:
            column_statistics.publish(lake, metastore, ["nearby", "remote"])
            services.trino_s3_endpoint = relay.address
            time_trino(open_trino(services, "nearby"), queries, answers)
            relay.request_lines.clear()
            seconds = time_trino(open_trino(services, "remote"), queries, answers)
            results["Trino, after a pass on local files"] = seconds, relay.data_requests()

    print_conditions(lake.scale, [f"{options.delay:g} ms added to each request"])
    rows = ([case, f"{seconds:.1f}", f"{requests:,}"] for case, (seconds, requests) in results.items())
    print_table(["Case", "Seconds", "Data requests"], rows)


def run_hydrofoil(
    options: argparse.Namespace, relay: SlowRelay, catalog: dict[str, str], queries: Mapping[int, str], answers: Answers
) -> dict[str, tuple[float, int]]:
    def attach(server: Server, database: str, staleness: str = "0s") -> Run:
        if ("lake",) not in [row[:1] for row in server.client()("SHOW CATALOGS")]:
            server.client().create_catalog("lake", catalog)
        return server.client(database=f"lake.{database}", init_command=f"SET metadata_staleness = '{staleness}'")

    def measure(cases: Mapping[str, Run], queries: Mapping[int, str], runs: int) -> dict[str, tuple[float, int]]:
        relay.request_lines.clear()
        seconds = race({case: (run, answers) for case, run in cases.items()}, queries, runs)
        return {case: (total, relay.data_requests()) for case, total in seconds.items()}

    cold = []
    for number, query in queries.items():
        with new_server(options) as server:
            cold.append(measure({COLD: attach(server, "remote")}, {number: query}, 1)[COLD])
    results = {COLD: (sum(seconds for seconds, _ in cold), sum(requests for _, requests in cold))}
    with new_server(options) as server, new_server(options) as nearby:
        results |= measure({"Hydrofoil, first pass in one server": attach(server, "remote")}, queries, 1)
        server.restart()
        results |= measure({"Hydrofoil, after a restart": attach(server, "remote")}, queries, 1)
        bounded = {
            "Hydrofoil, warm, metadata_staleness 1 min": attach(server, "remote", "60s"),
            "Hydrofoil, warm, the same on local files": attach(nearby, "nearby", "60s"),
        }
        measure(bounded, queries, 1)
        results |= measure({"Hydrofoil, warm": attach(server, "remote"), **bounded}, queries, options.runs)
    return results


if __name__ == "__main__":
    main()
