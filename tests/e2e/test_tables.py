"""Native tables, as real clients define, write and describe them."""

import datetime
import random
import sqlite3
import subprocess
import threading
from contextlib import closing
from decimal import Decimal
from pathlib import Path

import duckdb
import mysql.connector
import pyarrow as pa
import pyarrow.parquet as pq
import pymysql
import pytest
import sqlalchemy

from harness.waiting import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "tables.sql"
# Each with two values in order.
KEY_TYPES = {
    "TINYINT": ("-5", "7"),
    "BIGINT(20)": ("0", "9223372036854775807"),
    "LARGEINT": ("-1", "1" + "0" * 30),
    "DECIMAL(9, 3)": ("-0.5", "12.125"),
    "BOOLEAN": ("0", "1"),
    "DATE": ("2023-12-31", "2024-02-29"),
    "DATETIME": ("2024-01-01 00:00:00", "2024-01-01 10:20:30.5"),
    "CHAR(9)": ("", "it's"),
    "STRING": ('a"\\', "水\n"),
}
VALUE_TYPES = ["DOUBLE", "JSON", "VARBINARY(4)", "BITMAP", "ARRAY<MAP<INT, STRUCT<`a b` DATE, select ARRAY<STRING>>>>"]


@pytest.fixture
def db(sql):
    sql("CREATE DATABASE db")
    sql("USE db")
    return sql


def quoted(text):
    return "'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def random_table(rng):
    """What follows CREATE TABLE and its name."""
    model = rng.choice(["DUPLICATE", "AGGREGATE", "UNIQUE", "PRIMARY"])
    names = [f"`{name}`" for name in rng.sample(["a", "Key", "select", "x y", "tick``", "水", "index", "a,b"], 6)]
    keys, values = names[:3], names[3:]
    types = [rng.choice(list(KEY_TYPES)) for _ in keys]

    def maybe(text):
        return text if rng.random() < 0.5 else ""

    def comment():
        return maybe(f" COMMENT {quoted(rng.choice(KEY_TYPES['STRING'] + KEY_TYPES['CHAR(9)']))}")

    entries = [
        f"{name} {kind}{maybe(' NOT NULL')}{maybe(' DEFAULT ' + quoted(KEY_TYPES[kind][1]))}{comment()}"
        for name, kind in zip(keys, types, strict=True)
    ]
    merged = " REPLACE_IF_NOT_NULL" if model == "AGGREGATE" else ""
    entries += [f"{name} {rng.choice(VALUE_TYPES)}{merged}{comment()}" for name in values]
    entries += [
        f"made DATETIME{merged} DEFAULT CURRENT_TIMESTAMP{maybe('(3)')}",
        f"token VARCHAR(40){merged} DEFAULT (uuid())",
    ]
    if not merged:
        entries += ["number BIGINT AUTO_INCREMENT", f"label STRING AS concat({keys[0]}, 'it''s \"'){comment()}"]
    entries += filter(None, [maybe(f"INDEX `an index` ({keys[1]}){comment()}")])
    (low, high), other = map(quoted, KEY_TYPES[types[0]]), quoted(KEY_TYPES[types[1]][0])
    partitions = [
        "",
        f"PARTITION BY {keys[0]}, {keys[2]}",
        f"PARTITION BY RANGE ({keys[0]}) ()",
        f"PARTITION BY RANGE ({keys[0]}, {keys[1]}) (PARTITION `p 2` VALUES [({high}), (MAXVALUE)),"
        f" PARTITION p1 VALUES LESS THAN ({low}, {other}))",
        f"PARTITION BY LIST ({keys[0]}) (PARTITION p VALUES IN ({low}, NULL), PARTITION q VALUES IN ({high}))",
        f"PARTITION BY LIST ({keys[0]}, {keys[1]}) (PARTITION p VALUES IN (({low}, {other}), ({high}, NULL)))",
    ]
    if types[0].startswith("DATE"):
        partitions += [f"PARTITION BY time_slice({keys[0]}, INTERVAL 2 WEEK), {keys[1]}"] * 3
        partitions += [f"PARTITION BY date_trunc('MONTH', {keys[0]})"] * 3
    return " ".join(
        [
            f"({', '.join(entries)}) {model} KEY ({', '.join(keys)}){comment()}",
            rng.choice(partitions),
            maybe(f"DISTRIBUTED BY HASH ({keys[2]}, {keys[0]}){maybe(' BUCKETS 7')}"),
            maybe(f"ORDER BY ({', '.join(rng.sample(keys, 3))})"),
            maybe(f"PROPERTIES ('replication_num' = '1', 'bloom_filter_columns' = {quoted(keys[0] + ',token')})"),
        ]
    )


def test_show_create_table_makes_the_same_table(db):
    def described(database):
        db(f"USE {database}")
        settings = f"FROM information_schema.tables_config WHERE table_schema = '{database}'"
        listings = [
            "SHOW CREATE TABLE t",
            "SHOW FULL COLUMNS FROM t",
            f"SELECT * EXCLUDE (table_schema, table_id) {settings}",
        ]
        return [db(listing) for listing in listings], [row[1:] for row in db("SHOW PARTITIONS FROM t")]

    db("CREATE DATABASE again")
    for seed in range(100):
        db(f"CREATE TABLE db.t {random_table(random.Random(seed))}")
        first = described("db")
        db("USE again")
        db(first[0][0][0][1])
        assert described("again") == first, seed
        db("DROP TABLE db.t, again.t")


def test_rollups_are_shown_and_copied(db):
    db("CREATE TABLE t (a INT, b INT, c INT) ROLLUP (`by b` (b, a) DUPLICATE KEY (b), gone (c))")
    db("ALTER TABLE t RENAME COLUMN b TO `b 2`, DROP COLUMN c")
    db("CREATE TABLE copied LIKE t")
    db(db("SHOW CREATE TABLE t")[0][1].replace("`t`", "`written`"))
    for table in ["copied", "written"]:
        rows = db(f"DESC {table} ALL")[3:]
        assert [(row[0], row[2], row[5]) for row in rows] == [("by b", "b 2", "true"), ("", "a", "false")]


def test_a_temporary_table_belongs_to_one_connection(db, server):
    def stored():
        return list((server.data_dir / "tablets").glob("*/*.parquet"))

    first, second = server.client(database="db"), server.client(database="db")
    for number, sql in enumerate([first, second]):
        sql(f"CREATE TEMPORARY TABLE t AS SELECT {number} AS n")
    assert [sql.value("SELECT n FROM t") for sql in [first, second, first]] == [0, 1, 0]
    assert first("SHOW CREATE TABLE t")[0][1].startswith("CREATE TEMPORARY TABLE `t` (")
    assert "unknown table" in db.error("SELECT n FROM t")
    first.connection.close()
    wait_until(lambda: len(stored()) == 1, "the closed connection's table to go")
    server.kill()
    server.start()
    wait_until(lambda: not stored(), "the other to go")


def test_the_shell_pins_a_table_in_memory(binary, tmp_path):
    script = """CREATE DATABASE db; CREATE TABLE db.t PROPERTIES ("in_memory" = "true") AS SELECT 1 AS n;
        SELECT sleep(3); SELECT max(PINNED_BYTES) FROM information_schema.data_cache"""
    command = [binary, "sql", "--data-dir", tmp_path / "data", "--format", "csv", "-e", script]
    assert int(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1]) > 0


def test_prepared_statements_write_and_count(db, server):
    db("CREATE TABLE t (id BIGINT, name STRING, price DECIMAL(9, 2), day DATE, at DATETIME) PRIMARY KEY (id)")
    row = (2**40, "it's ?", Decimal("1.25"), datetime.date(2024, 2, 29), datetime.datetime(2024, 1, 2, 3, 4, 5, 6))
    options = {"host": server.host, "port": server.mysql_port, "user": "root", "database": "db", "use_pure": True}
    with mysql.connector.connect(**options) as connection, connection.cursor(prepared=True) as cursor:
        cursor.executemany("INSERT INTO t VALUES (?, ?, ?, ?, ?)", [row, (1, None, 2.5, "2024-01-01", None)])
        cursor.execute("UPDATE t SET name = ? WHERE id < ?", ("one", 2))
        assert cursor.rowcount == 1
        assert db("SELECT * FROM t ORDER BY id") == [(1, "one", Decimal("2.5"), datetime.date(2024, 1, 1), None), row]
        cursor.execute("DELETE FROM t WHERE price > ?", (0,))
        assert cursor.rowcount == 2
    with db.connection.cursor() as cursor:
        assert cursor.executemany("INSERT INTO t (id, name) VALUES (%s, %s)", [(n, str(n)) for n in range(300)]) == 300


def test_a_rollback_that_cannot_undo_is_an_error(db, server):
    db("CREATE TABLE t (n INT)")
    with pymysql.connect(host=server.host, port=server.mysql_port, user="root", database="db") as connection:
        connection.cursor().execute("INSERT INTO t VALUES (1)")
        with pytest.raises(pymysql.MySQLError, match="undid nothing"):
            connection.rollback()
    assert db("SELECT n FROM t") == [(1,)]


def test_sqlalchemy_reflects_and_writes(db, server):
    db("CREATE TABLE t (id INT, name VARCHAR(9) COMMENT 'c', price DECIMAL(9, 2) DEFAULT '1') PRIMARY KEY (id)")
    engine = sqlalchemy.create_engine(f"mysql+pymysql://root@{server.host}:{server.mysql_port}/db")
    table = sqlalchemy.Table("t", sqlalchemy.MetaData(), autoload_with=engine)
    assert [(column.name, str(column.type), column.nullable) for column in table.columns] == [
        ("id", "INTEGER", False),
        ("name", "VARCHAR(9)", True),
        ("price", "DECIMAL(9, 2)", True),
    ]
    with engine.begin() as connection:
        connection.execute(table.insert(), [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}])
        assert connection.execute(table.update().where(table.c.id == 2).values(price=5)).rowcount == 1
    engine.dispose()
    assert db("SELECT id, price FROM t ORDER BY id") == [(1, 1), (2, 5)]


def test_statements_agree_with_duckdb(db, tmp_path):
    rng, path = random.Random(1), tmp_path / "rows.parquet"
    values = [rng.choice([None, *range(50)]) for _ in range(20_000)]
    pq.write_table(pa.table({"id": range(20_000), "part": [n % 3 for n in range(20_000)], "n": values}), path)
    db("CREATE TABLE t (id INT, part INT, n INT) PRIMARY KEY (id, part) PARTITION BY (part)")
    db(f"INSERT INTO t SELECT * FROM FILES('path' = 'file://{path}', 'format' = 'parquet')")
    oracle = duckdb.connect()
    oracle.execute(f"CREATE TABLE t AS FROM '{path}'")
    for statement in [
        "UPDATE t SET n = n * 2 + part WHERE id % 7 = 0",
        "DELETE FROM t WHERE n > (SELECT avg(n) * 2 FROM t)",
        "UPDATE t SET n = other.n FROM t AS other WHERE other.id = t.id + 1 AND t.n IS NULL",
        "DELETE FROM t USING t AS other WHERE other.n = t.id",
        "DELETE FROM t WHERE NOT EXISTS (SELECT 1 FROM t AS other WHERE other.id = t.id - 3) AND part = 1",
        "INSERT INTO t SELECT id + 100000, 7, n FROM t WHERE n < 5",
    ]:
        with db.connection.cursor() as cursor:
            assert cursor.execute(statement) == oracle.execute(statement).fetchone()[0], statement
    everything = "SELECT * FROM t ORDER BY id"
    assert db(everything) == oracle.execute(everything).fetchall()
    sketches = "bitmap_union_count(to_bitmap(id)), hll_union_agg(hll_hash(id)), count(*)"
    [(exact, estimate, count)] = db(f"SELECT {sketches} FROM t")
    assert exact == count
    assert estimate == pytest.approx(count, rel=0.03)
    assert sum(tablet["RowCount"] for tablet in db.records("SHOW TABLET FROM t")) == count


def test_schema_changes_lose_no_concurrent_write(db, server):
    db("CREATE TABLE t (id INT, n INT) PRIMARY KEY (id)")
    done, expected, failures = threading.Event(), {}, []

    def write():
        writer, rng = server.client(), random.Random(2)
        try:
            while not done.is_set():
                key, value = rng.randrange(40), rng.randrange(1000)
                writer(f"INSERT INTO db.t (id, n) VALUES ({key}, {value})")
                expected[key] = value
                assert int(writer.value(f"SELECT n FROM db.t WHERE id = {key}")) == value
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=write)
    thread.start()
    changes = ["ADD COLUMN c INT DEFAULT '7'", "MODIFY COLUMN n STRING", "ORDER BY (n)", "MODIFY COLUMN id BIGINT"]
    try:
        for change in [*changes, "RENAME COLUMN c d", "MODIFY COLUMN n BIGINT"]:
            before = len(expected)
            wait_until(lambda before=before: failures or len(expected) > min(before, 30), "a write")
            db(f"ALTER TABLE t {change}")
    finally:
        done.set()
        thread.join()
    assert not failures
    [job] = db.records("SHOW ALTER TABLE COLUMN FROM db WHERE TableName = 't' ORDER BY JobId DESC LIMIT 1")
    assert job["State"] == "FINISHED"
    server.kill()
    server.start()
    assert server.client()("SELECT * FROM db.t ORDER BY id") == [(key, n, 7) for key, n in sorted(expected.items())]


def test_a_filter_reads_only_its_partition_and_bucket(db):
    db("CREATE TABLE t (day DATE, id INT) PARTITION BY date_trunc('day', day) DISTRIBUTED BY HASH (id) BUCKETS 4")
    db("INSERT INTO t VALUES " + ", ".join(f"('2024-01-0{day}', {n})" for day in (1, 2, 3) for n in range(100)))
    filters = ["id >= 0", "day = '2024-01-02'", "id = 50", "day > '2024-01-02' AND id = 50"]
    assert [db.scan_counter(f"SELECT * FROM t WHERE {kept}", "files_read") for kept in filters] == [12, 4, 3, 1]


def test_a_list_partition_is_skipped_for_a_value_between_its_own(db):
    partitions = "PARTITION outer VALUES IN ('a', 'z'), PARTITION inner VALUES IN ('m')"
    db(f"CREATE TABLE t (n INT, city STRING) PARTITION BY LIST (city) ({partitions})")
    db("INSERT INTO t VALUES (1, 'a'), (2, 'm'), (3, 'z')")
    for query in ["SELECT n FROM t WHERE city = 'm'", "SELECT n FROM t PARTITION (`inner`)"]:
        assert (db(query), db.scan_counter(query, "files_read")) == ([(2,)], 1)


def test_partitions_expire_in_the_background(db):
    db("CREATE TABLE t (day DATE) PARTITION BY date_trunc('day', day) PROPERTIES ('partition_ttl' = '30 DAY')")
    db("INSERT INTO t VALUES ('2001-01-01'), (current_date())")
    wait_until(lambda: db.value("SELECT count(*) FROM t") == 1, "the old partition to go")
    assert db.value("SELECT year(day) > 2001 FROM t")


def test_a_crash_leaves_no_unfinished_table(db, server):
    def create():
        with pytest.raises(pymysql.MySQLError), closing(server.client().connection) as connection:
            connection.cursor().execute("CREATE TABLE db.t AS SELECT sleep(600) AS slept")

    def stored_tables():
        with closing(sqlite3.connect(f"file:{server.data_dir}/metadata.db?mode=ro", uri=True)) as metadata:
            return metadata.execute("SELECT count(*) FROM records WHERE kind = 'table'").fetchone()[0]

    thread = threading.Thread(target=create)
    thread.start()
    wait_until(stored_tables, "the table's record")
    assert db("SHOW TABLES") == []
    server.kill()
    thread.join()
    server.start()
    assert stored_tables() == 0


def test_the_example_runs(binary, tmp_path):
    command = [binary, "sql", "--data-dir", tmp_path / "data", "--format", "csv", "-f", EXAMPLE]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "1,paid,21.00,web\n3,new,7.50,web\n" in output
    assert "/cart,1,1\n/home,3,2\n" in output
