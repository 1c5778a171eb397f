"""Stream Load's transaction interface, by hand and through StarRocks' own Flink connector."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from decimal import Decimal

from harness.tools import tool
from harness.waiting import wait_until

SHOP_TABLES = [
    "a (id INT, n INT) PRIMARY KEY (id)",
    "b (id INT, n INT) DUPLICATE KEY (id)",
]


def statuses(load, label, *verbs):
    return [load.transaction(verb, label, table="a")["Status"] for verb in verbs]


def test_prepared_rows_survive_a_crash_unseen(server, shop, load):
    for label, first in [("kept", 1), ("dropped", 2), ("open", 3)]:
        assert statuses(load, label, "begin", "begin") == ["OK", "LABEL_ALREADY_EXISTS"]
        for table, body in [("a", f"{first}\t1"), ("b", f"{first}\t1"), ("a", f"{first}\t2")]:
            assert load.transaction("load", label, body, table=table)["NumberLoadedRows"] == 1
    assert statuses(load, "kept", "prepare", "prepare", "load") == ["OK", "OK", "FAILED"]
    assert statuses(load, "dropped", "prepare") == ["OK"]
    assert [load.state(label) for label in ("kept", "open")] == ["PREPARED", "PREPARE"]
    server.kill()
    server.start()

    sql = server.client(database="shop")
    assert sql("SELECT * FROM a UNION ALL SELECT * FROM b") == []
    assert statuses(load, "open", "commit", "rollback") == ["TXN_NOT_EXISTS"] * 2
    assert statuses(load, "dropped", "rollback", "rollback", "commit") == ["OK", "OK", "FAILED"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: statuses(load, "kept", "commit"), range(4))) == [["OK"]] * 4
    assert statuses(load, "kept", "rollback", "begin") == ["FAILED", "LABEL_ALREADY_EXISTS"]
    assert [load.state(label) for label in ("kept", "dropped", "open")] == ["VISIBLE", "ABORTED", "UNKNOWN"]
    assert (sql("SELECT * FROM a"), sql("SELECT * FROM b")) == ([(1, 2)], [(1, 1)])


def test_a_transaction_ends_with_a_failed_load_or_a_timeout(shop, load):
    assert statuses(load, "bad", "begin") == ["OK"]
    assert [load.transaction("load", "bad", body, table="a")["Status"] for body in ("1\t1", "x\t1")] == ["OK", "FAILED"]
    assert "not a valid int" in load.transaction("commit", "bad")["Message"]

    for header in ("timeout", "prepared_timeout", "format"):
        assert statuses(load, header, "begin", "load") == ["OK", "OK"]
        assert load.transaction("load", header, "1\t1", table="a", **{header: "x"})["Status"] == "FAILED"
        assert statuses(load, header, "commit") == ["FAILED"]

    load.transaction("begin", "late", timeout=1)
    load.transaction("begin", "idle", idle_transaction_timeout=1)
    load.transaction("begin", "lapsed")
    load.transaction("load", "lapsed", "1\t1", table="a")
    load.transaction("prepare", "lapsed", prepared_timeout=1)
    for label in ("late", "idle", "lapsed"):
        wait_until(lambda label=label: load.state(label) == "ABORTED", f"{label} to be aborted")
        assert statuses(load, label, "commit") == ["FAILED"]
    assert shop("SELECT * FROM a") == []


def test_flinks_connector_writes_exactly_once(server, shop, load, java, connector_j, tmp_path):
    """One job writes a change log as CSV in two phases, and the same rows as compressed JSON in plain loads."""
    columns = "id BIGINT NOT NULL, name STRING, amount DECIMAL(10, 2), `day` DATE"
    for table in ("exact", "plain"):
        shop(f"CREATE TABLE {table} ({columns}) PRIMARY KEY (id) DISTRIBUTED BY HASH (id) BUCKETS 2")
    rows = [{"id": n, "name": f"né {n}", "amount": n / 4, "day": "2024-01-02"} for n in range(300)]
    changes = [{"op": "c", "after": row} for row in rows]
    changes += [{"op": "u", "before": row, "after": row | {"name": None}} for row in rows[:100]]
    changes += [{"op": "d", "before": row} for row in rows[200:]]
    (tmp_path / "changes.json").write_text("".join(f"{json.dumps(change)}\n" for change in changes))

    def sink(table, options):
        return f"""CREATE TABLE {table} ({columns}, PRIMARY KEY (id) NOT ENFORCED) WITH ('connector' = 'starrocks',
            'jdbc-url' = 'jdbc:mysql://{server.host}:{server.mysql_port}',
            'load-url' = '{server.host}:{server.http_port}',
            'database-name' = 'shop', 'table-name' = '{table}', 'username' = 'root', 'password' = '', {options})"""

    script = [
        f"""CREATE TABLE changes ({columns})
            WITH ('connector' = 'filesystem', 'path' = '{tmp_path}/changes.json', 'format' = 'debezium-json')""",
        sink("exact", "'sink.semantic' = 'exactly-once', 'sink.label-prefix' = 'job'"),
        sink(
            "plain",
            "'sink.at-least-once.use-transaction-stream-load' = 'false', 'sink.properties.compression' = 'lz4_frame', "
            "'sink.properties.format' = 'json'",
        ),
        "EXECUTE STATEMENT SET BEGIN INSERT INTO exact SELECT * FROM changes; "
        "INSERT INTO plain SELECT * FROM changes; END",
    ]
    (tmp_path / "job.sql").write_text(";\n".join(script))
    # What an earlier run left after its last checkpoint, which the connector must find and roll back.
    load.transaction("begin", "job-exact-0-1", table="exact")
    load.transaction("load", "job-exact-0-1", "999\tleft\t1\t", table="exact")
    load.transaction("prepare", "job-exact-0-1")

    options = [
        "-Xmx512m",
        "-XX:+UseSerialGC",
        "-XX:TieredStopAtLevel=1",
        f"-Djava.io.tmpdir={tmp_path}",
        "--add-opens=java.base/java.util=ALL-UNNAMED",
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    ]
    settings = ["parallelism.default=1", "execution.checkpointing.interval=500ms", "restart-strategy.type=none"]
    command = [
        java,
        *options,
        "-cp",
        f"{tool('flink')}:{tool('flink')}/*:{connector_j}",
        "RunScript",
        "job.sql",
        *settings,
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    expected = [(n, f"né {n}" if n >= 100 else None, Decimal(n) / 4, date(2024, 1, 2)) for n in range(200)]
    assert shop("SELECT * FROM exact ORDER BY id") == expected
    assert shop("SELECT * FROM plain ORDER BY id") == expected
    assert shop("SELECT state FROM information_schema.loads WHERE label = 'job-exact-0-1' ORDER BY id LIMIT 1") == [
        ("CANCELLED",)
    ]
