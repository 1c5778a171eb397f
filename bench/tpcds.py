"""The 99 TPC-DS queries."""

from harness import tpcds
from suite import Suite, run_suite, suite_parser


def main() -> None:
    options = suite_parser(__doc__, scale=1).parse_args()
    lake = tpcds.Lake.generate(options.data.resolve() / f"tpcds-{options.scale:g}", options.scale)
    settings = {
        "hydrofoil": tpcds.SETTINGS,
        "duckdb": tpcds.DUCKDB_SETTINGS,
        "datafusion": "SET datafusion.sql_parser.default_null_ordering = 'nulls_min'",
    }
    database = lake.warehouse / tpcds.DATABASE
    run_suite(Suite("TPC-DS", database, tpcds.queries(), lake.folders(), settings=settings), options)


if __name__ == "__main__":
    main()
