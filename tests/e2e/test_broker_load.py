"""LOAD LABEL and INSERT ... FROM FILES(), from local disk, S3 and HDFS."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from harness.hadoop import Hdfs
from harness.loading import rejected_rows
from harness.services import S3_SECRET_KEY
from harness.waiting import LOOPBACK, wait_until
from hdfs_lakes import HdfsStore
from lakes import Store

SHOP_TABLES = [
    "sales (id INT, name STRING, amount DECIMAL(8, 2), day DATE) PRIMARY KEY (id)",
    "totals (name VARCHAR(9), n BIGINT SUM) AGGREGATE KEY (name)",
]


def pairs(properties):
    return ", ".join(f'"{key}" = "{value}"' for key, value in properties.items())


def ended(sql, label):
    def last():
        [load] = sql.records(f"SHOW LOAD WHERE LABEL = '{label}' ORDER BY CreateTime DESC LIMIT 1")
        return load if load["State"] in ("FINISHED", "CANCELLED") else None

    return wait_until(last, f"load {label} to end")


def write(store, name, data):
    store.filesystem.create_dir(f"{store.root}/{name}".rpartition("/")[0])
    with store.filesystem.open_output_stream(f"{store.root}/{name}", compression=None) as file:
        file.write(data)


@pytest.mark.parametrize("storage", ["s3", "hdfs"])
def test_several_tables_load_together_or_not_at_all(server, shop, services, hadoop, tmp_path, storage):
    if storage == "s3":
        store = Store.s3(services.address("s3"))
        broker = store.for_hydrofoil
    else:
        cluster = Hdfs(hadoop.port("hdfs"))
        store = HdfsStore.of(cluster, f"{LOOPBACK}:{cluster.name_node_port()}", tmp_path / "files", {})
        broker = {"username": "", "password": ""}
    write(store, "sales/day=2024-01-01/a.csv", b'id,name,cents\r\n1,"a,\nb",150\r\n2,c,5\r\n')
    write(store, "sales/day=2024-01-02/b.csv.gz", gzip.compress(b"id,name,cents\n3,d,\\N\n4,e,1\n"))
    write(store, "totals/a", b"x\t1\nx\t2\ny\tmany\n")
    getattr(store, "sync", lambda: None)()
    root = store.url(store.root)
    statement = f"""LOAD LABEL shop.both (
        DATA INFILE ("{root}/sales/*/*") INTO TABLE sales COLUMNS TERMINATED BY "," FORMAT AS "CSV"
            (skip_header = 1 enclose = '"') (id, name, cents) COLUMNS FROM PATH AS (day)
            SET (amount = cast(cents AS decimal(8, 0)) / 100) WHERE id < 4,
        DATA INFILE ("{root}/totals/*") INTO TABLE totals
    ) WITH BROKER ({pairs(broker)})"""

    shop(statement)
    failed = ended(shop, "both")
    assert failed["ErrorMsg"].startswith("type:ETL_QUALITY_UNSATISFIED")
    assert "totals/a, line 3: column `n`: 'many'" in rejected_rows(failed["URL"])[0]
    assert shop("SELECT id FROM sales UNION ALL SELECT n FROM totals") == []

    shop(f'{statement} PROPERTIES ("max_filter_ratio" = "0.2", "timeout" = "600")')
    assert ended(shop, "both")["Progress"] == "ETL:100%; LOAD:100%"
    server.kill()
    server.start()
    sql = server.client(database="shop")
    assert sql("SELECT * FROM sales ORDER BY id") == [
        (1, "a,\nb", Decimal("1.5"), date(2024, 1, 1)),
        (2, "c", Decimal("0.05"), date(2024, 1, 1)),
        (3, "d", None, date(2024, 1, 2)),
    ]
    assert sql("SELECT * FROM totals") == [("x", 3)]
    report = """SELECT state, type, table_name, scan_rows, filtered_rows, unselected_rows, sink_rows
        FROM information_schema.loads ORDER BY create_time"""
    assert sql(report)[1:] == [("FINISHED", "BROKER", "sales,totals", 7, 1, 1, 5)]
    assert "has been committed" in sql.error(statement)
    assert (
        S3_SECRET_KEY not in sql.text("SHOW LOAD") + sql.text("SELECT * FROM information_schema.loads") + server.log()
    )

    files = {"path": f"{root}/sales/*/*.gz", "format": "csv", "csv.column_separator": ",", "csv.skip_header": 1}
    sql(f"INSERT INTO totals SELECT $2, $1 FROM FILES({pairs(files | store.for_hydrofoil)})")
    assert sql("SELECT * FROM totals ORDER BY name") == [("d", 3), ("e", 4), ("x", 3)]
    assert sql(report)[2:] == [("FINISHED", "INSERT", "totals", 2, 0, 0, 2)]


def test_the_last_row_for_a_key_wins_in_large_parquet_files(shop, tmp_path):
    (folder := tmp_path / "ordered").mkdir()
    # The small file would be done first.
    pq.write_table(pa.table({"id": [n % 10 for n in range(150_000)], "n": range(150_000)}), folder / "0.parquet")
    pq.write_table(pa.table({"id": range(5), "n": [-1] * 5}), folder / "1.parquet")
    shop("CREATE TABLE latest (id INT, n INT) PRIMARY KEY (id)")
    shop(f'LOAD LABEL ordered (DATA INFILE ("{folder}/*") INTO TABLE latest) WITH BROKER')
    assert ended(shop, "ordered")["State"] == "FINISHED"
    assert shop("SELECT * FROM latest ORDER BY id") == [(n, -1 if n < 5 else 149_990 + n) for n in range(10)]


def test_parquet_orc_json_and_negative_loads(shop, tmp_path):
    def run(label, description, properties=""):
        shop(f"LOAD LABEL {label} ({description}) WITH BROKER {properties}")
        return ended(shop, label)

    at = pa.array([datetime(2024, 1, 1, 20, tzinfo=UTC)] * 2)
    rows = pa.table({"Name": ["a", "b"], "ID": [1, 1 << 40], "amount": [1.5, 2.0], "at": at})
    (tmp_path / "parquet").mkdir()
    pq.write_table(rows, tmp_path / "parquet/0.parquet")
    pyarrow.orc.write_table(pa.table({"id": [2], "name": ["c"]}), tmp_path / "data")
    (tmp_path / "a.json").write_text(json.dumps([{"k": 3}]))
    parquet = f'DATA INFILE ("{tmp_path}/parquet/*") INTO TABLE sales'
    assert "no column `day`" in run("a", parquet)["ErrorMsg"]
    tolerant = 'PROPERTIES ("max_filter_ratio" = "0.5", "timezone" = "+08:00")'
    assert (
        "out of range for int. Row: b\t1099511627776"
        in rejected_rows(run("a", f"{parquet} SET (day = date(at))", tolerant)["URL"])[0]
    )
    run("b", f'DATA INFILE ("{tmp_path}/data") INTO TABLE sales FORMAT AS "orc" (name, id)')
    run("c", f'DATA INFILE ("{tmp_path}/a.json") INTO TABLE sales (id)', 'PROPERTIES ("jsonpaths" = \'["$.k"]\')')
    assert shop("SELECT * FROM sales ORDER BY id") == [
        (1, "a", Decimal("1.5"), date(2024, 1, 2)),
        (2, "c", None, None),
        (3, None, None, None),
    ]

    (tmp_path / "five").write_text("x\t5\n")
    (tmp_path / "two").write_text("x\t2\n")
    run("d", f'DATA INFILE ("{tmp_path}/five", "{tmp_path}/two") INTO TABLE totals')
    run("e", f'DATA INFILE ("{tmp_path}/two") NEGATIVE INTO TABLE totals')
    assert shop("SELECT * FROM totals") == [("x", 5)]
    assert "no file matches" in run("f", f'DATA INFILE ("{tmp_path}/none") INTO TABLE totals')["ErrorMsg"]
    assert "data directory" in run("g", f'DATA INFILE ("{tmp_path}/server/data/*") INTO TABLE totals')["ErrorMsg"]
    assert "did you mean `timeout`" in shop.error(f'LOAD LABEL h ({parquet}) PROPERTIES ("timeot" = "1")')


@pytest.mark.parametrize("kind", ["parquet", "int96", "orc"])
def test_nanoseconds_are_cut_only_when_asked(shop, tmp_path, kind):
    def save(name, nanoseconds):
        rows = pa.table({"id": [1, 2], "ats": pa.array([[0, None], [nanoseconds]], pa.list_(pa.timestamp("ns")))})
        if kind == "orc":
            pyarrow.orc.write_table(rows, tmp_path / name)
        else:
            pq.write_table(rows, tmp_path / name, use_deprecated_int96_timestamps=kind == "int96")
        return {"path": tmp_path / name, "format": "orc" if kind == "orc" else "parquet"}

    shop("CREATE TABLE times (id INT, ats ARRAY<DATETIME>)")
    whole, finer = save("whole", 7_000), save("finer", 7_001)
    # Reading it first puts the cut values in the cache.
    assert shop(f"SELECT microsecond(ats[1]) FROM FILES({pairs(finer)}) WHERE id = 2") == [(7,)]
    for start in ("INSERT INTO times", "CREATE TABLE copy AS"):
        assert "`ats`: a time has digits past" in shop.error(f"{start} SELECT * FROM FILES({pairs(finer)})")
    load = f'(DATA INFILE ("{finer["path"]}") INTO TABLE times FORMAT AS "{finer["format"]}") WITH BROKER'
    shop(f"LOAD LABEL strict {load}")
    assert "past the microsecond" in ended(shop, "strict")["ErrorMsg"]

    shop(f'LOAD LABEL lenient {load} PROPERTIES ("strict_mode" = "false")')
    assert ended(shop, "lenient")["State"] == "FINISHED"
    for files in (whole, finer | {"nanoseconds": "cut"}):
        shop(f"INSERT INTO times SELECT * FROM FILES({pairs(files)})")
    assert shop("SELECT microsecond(ats[1]) FROM times WHERE id = 2") == [(7,)] * 3


def test_a_load_can_be_cancelled_and_a_crash_cancels_it(server, shop, s3_relay, services):
    store = Store.s3(services.address("s3"))
    write(store, "a", b"x\t1\n")
    broker = store.for_hydrofoil | {"aws.s3.endpoint": f"http://{LOOPBACK}:{s3_relay.port}"}
    statement = (
        f'LOAD LABEL slow (DATA INFILE ("{store.url(store.root)}/a") INTO TABLE totals) WITH BROKER ({pairs(broker)})'
    )
    s3_relay.hold()
    shop(statement)
    assert "still running" in shop.error(statement)
    shop("CANCEL LOAD FROM shop WHERE LABEL = 'slow'")
    assert ended(shop, "slow")["ErrorMsg"].startswith("type:USER_CANCEL")
    assert "is running" in shop.error("CANCEL LOAD WHERE LABEL = 'slow'")
    shop(f'{statement} PROPERTIES ("timeout" = "1")')
    assert ended(shop, "slow")["ErrorMsg"].startswith("type:TIMEOUT")
    shop(statement)
    server.kill()
    server.start()
    assert "the server stopped" in ended(server.client(database="shop"), "slow")["ErrorMsg"]


def test_a_labelled_insert_is_listed_and_can_be_cancelled(server, shop):
    with ThreadPoolExecutor() as pool:
        insert = "INSERT INTO totals WITH LABEL slow SELECT 'x', sleep(600)"
        error = pool.submit(server.client(database="shop").error, insert)
        wait_until(lambda: shop("SHOW LOAD WHERE State = 'LOADING' AND Type = 'INSERT'"), "the INSERT to start")
        shop("CANCEL LOAD WHERE LABEL = 'slow'")
        assert "cancelled" in error.result()
    assert ended(shop, "slow")["State"] == "CANCELLED"
