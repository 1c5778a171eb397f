"""A result of a million rows of `lineitem`, with all 16 columns, from Hydrofoil and from MariaDB.

MariaDB must be on the PATH; otherwise MySQL 8.4 stands in for it. Its rows are in an InnoDB table that fits its
buffer pool. The timed client only counts bytes, so that the server sets the pace. Rows are compared once.
"""

import socket
import statistics
import tempfile
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pymysql
from pymysql.constants import COMMAND

from common import new_server, option_parser, prepare_lake, print_conditions, print_table, progress, timed
from harness.answers import assert_same_rows
from harness.mysql import FLAVOURS, mysql_server
from harness.server import Client, directory_catalog
from harness.waiting import LOOPBACK

QUERY = "SELECT * FROM result"
LAST_PACKET_BYTES = 9


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "mariadb"], scale=1)
    parser.add_argument("--rows", type=int, default=1_000_000, help="at least 10,000")
    parser.add_argument("--runs", type=int, default=5, help="timed, after one that is not")
    options = parser.parse_args()
    lake = prepare_lake(options)
    with lake.open_duckdb() as oracle:
        rows: pa.Table = oracle.execute(f"FROM lineitem LIMIT {options.rows}").to_arrow_table()
    expected = list(zip(*(column.to_pylist() for column in rows.columns), strict=True))
    table = []

    def measure(name: str, sql: Client) -> list[str]:
        (_, size), *runs = (timed(receive, sql.connection) for _ in range(1 + options.runs))
        seconds = statistics.median(seconds for seconds, _ in runs)
        progress(f"{name}: {seconds:.3f} s")
        assert_same_rows(sorted(sql(QUERY)), sorted(expected), name, ordered=True)
        return [name, f"{seconds:.3f}", f"{len(rows) / seconds:,.0f}", f"{size / 1e6:.0f}"]

    with tempfile.TemporaryDirectory(dir=options.data) as scratch:
        home = Path(scratch).resolve()
        if "hydrofoil" in options.engines:
            (home / "db/result").mkdir(parents=True)
            pq.write_table(rows, home / "db/result/0.parquet", row_group_size=128 << 10)
            with new_server(options) as server:
                server.client().create_catalog("lake", directory_catalog(home.as_uri()))
                sql = server.client(database="lake.db")
                sql(f"CACHE {QUERY}")
                before = server.memory_bytes("VmHWM")
                table.append([*measure("Hydrofoil", sql), f"{(server.memory_bytes('VmHWM') - before) >> 20}"])
        if "mariadb" in options.engines:
            with mysql_server(FLAVOURS[-1], home, ["--innodb-buffer-pool-size=1G", "--local-infile"]) as peer:
                sql = Client(
                    pymysql.connect(host=LOOPBACK, port=peer.port, user="root", local_infile=True, ssl_disabled=True)
                )
                load(sql, rows, home / "rows.csv")
                table.append([*measure(f"{peer.flavour} {sql.value('SELECT version()')}", sql), ""])
    print_conditions(lake.scale, [f"{len(rows):,} rows"])
    print_table(["Server", "Seconds", "Rows/s", "MB", "Peak memory added, MiB"], table)


def load(sql: Client, rows: pa.Table, file: Path) -> None:
    types = {pa.int32(): "INT", pa.int64(): "BIGINT", pa.date32(): "DATE", pa.decimal128(15, 2): "DECIMAL(15, 2)"}
    columns = ", ".join(f"{field.name} {types.get(field.type, 'VARCHAR(44)')}" for field in rows.schema)
    pyarrow.csv.write_csv(rows, file)
    for statement in ["CREATE DATABASE db", "USE db", f"CREATE TABLE result ({columns})"]:
        sql(statement)
    sql(
        """LOAD DATA LOCAL INFILE %s INTO TABLE result FIELDS TERMINATED BY ',' ENCLOSED BY '"' IGNORE 1 LINES""",
        [str(file)],
    )
    sql("COMMIT")


def receive(connection: Any) -> int:
    """The bytes of the result. No row of text holds the byte that marks the last packet."""
    connection._execute_command(COMMAND.COM_QUERY, QUERY)
    peer: socket.socket = connection._sock
    buffer, tail, size, ends = bytearray(1 << 20), b"", 0, False
    while not ends:
        count = peer.recv_into(buffer)
        if not count:
            raise ConnectionError("the server closed the connection")
        size, tail = size + count, (tail + buffer[max(0, count - LAST_PACKET_BYTES) : count])[-LAST_PACKET_BYTES:]
        # The definitions of the columns end with such a packet too.
        ends = size > len(buffer) and tail[:3] == b"\x05\x00\x00" and tail[4] == 0xFE
    return size


if __name__ == "__main__":
    main()
