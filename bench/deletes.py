"""The TPC-H queries that read `lineitem`, before and after 1% of its rows are deleted, in each delete form."""

import copies
import deleted_lakes
from common import (
    NO_DECODED_CACHE,
    duckdb_answers,
    new_server,
    option_parser,
    prepare_lake,
    print_conditions,
    print_table,
    race,
)
from harness import tpch
from harness.server import directory_catalog


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil"])
    forms = list(deleted_lakes.FORMS)
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms, help="the delete forms")
    parser.add_argument("--runs", type=int, default=3, help="how many runs the median is taken of")
    options = parser.parse_args()
    lake = prepare_lake(options)
    for form in options.forms:
        deleted_lakes.prepare(lake, form)
    queries = {number: query for number, query in tpch.queries(lake.scale).items() if "lineitem" in query}
    with lake.open_duckdb() as connection:
        before = duckdb_answers(connection, queries)
        connection.execute("ALTER VIEW lineitem RENAME TO all_lines")
        connection.execute(f"CREATE VIEW lineitem AS FROM all_lines WHERE NOT ({deleted_lakes.DELETED})")
        after = duckdb_answers(connection, queries)

    rows = []
    for form in options.forms:
        row = [deleted_lakes.FORMS[form]]
        for config in ["", NO_DECODED_CACHE]:
            with new_server(options, config) as server:
                server.client().create_catalog("files", directory_catalog(copies.warehouse(lake).as_uri()))
                cases = {
                    "before": (server.client(database=f"files.{form}_before"), before),
                    "after": (server.client(database=f"files.{form}"), after),
                }
                if not config:
                    race(cases, queries, 1)
                seconds = race(cases, queries, options.runs)
                row += [f"{seconds['before']:.2f}", f"{seconds['after'] / seconds['before'] - 1:+.0%}"]
        rows.append(row)
    print_conditions(lake.scale, [f"Medians of {options.runs} runs"])
    print_table(["Form", "Warm, s", "With deletes", "Decoded cache off, s", "With deletes"], rows)


if __name__ == "__main__":
    main()
