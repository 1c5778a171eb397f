"""The 22 TPC-H queries on each table format, with the decoded cache off, and on ORC against Trino."""

import column_statistics
import copies
from common import (
    NO_DECODED_CACHE,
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
from harness.server import directory_catalog, metastore_catalog

PLAIN, ORC = "Plain Parquet", "Hive, ORC"
DATABASES = {
    PLAIN: "files.plain",
    "Hive, Parquet": "lake.parquet",
    "Iceberg": "files.iceberg",
    "Delta": "files.delta",
    "Hudi": "files.hudi",
    ORC: "lake.orc",
}


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "trino"])
    parser.add_argument("--runs", type=int, default=3, help="how many runs the median is taken of")
    parser.add_argument("--orc-only", action="store_true", help="leave out the Parquet formats")
    options = parser.parse_args()
    lake = prepare_lake(options)
    folders = {form: copies.copy(lake, form) for form in ["plain", "iceberg", "delta", "hudi", "orc"]}
    for file in folders["orc"].rglob("*.orc"):
        file.read_bytes()
    queries = tpch.queries(lake.scale)
    with lake.open_duckdb() as connection:
        answers = duckdb_answers(connection, queries)

    seconds = {}
    with new_services(options) as services:
        metastore = Metastore(services.address("metastore"))
        copies.register(lake, metastore, "parquet", folders["plain"].as_uri())
        copies.register(lake, metastore, "orc", folders["orc"].as_uri(), is_orc=True)
        if "hydrofoil" in options.engines:
            with new_server(options, NO_DECODED_CACHE) as server:
                server.client().create_catalog("files", directory_catalog(copies.warehouse(lake).as_uri()))
                server.client().create_catalog("lake", metastore_catalog(metastore.address))
                chosen = [ORC] if options.orc_only else DATABASES
                cases = {case: (server.client(database=DATABASES[case]), answers) for case in chosen}
                seconds = race(cases, queries, options.runs)
        if "trino" in options.engines:
            column_statistics.publish(lake, metastore, ["orc"])
            run = open_trino(services, "orc")
            time_trino(run, queries, answers)
            seconds["Trino, ORC, second pass"] = time_trino(run, queries, answers)

    print_conditions(lake.scale, [f"Medians of {options.runs} runs"])

    def over(base: str, total: float) -> str:
        return f"{total / seconds[base]:.2f}" if base in seconds else ""

    rows = ([case, f"{total:.1f}", over(PLAIN, total), over(ORC, total)] for case, total in seconds.items())
    print_table(["Case", "Seconds", "Over plain Parquet", "Over ORC"], rows)


if __name__ == "__main__":
    main()
