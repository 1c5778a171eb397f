"""Memory, turns and threads: what queries take of the server, and that they give it back."""

import itertools
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pymysql
import pytest
from pymysql.constants import COMMAND

from harness.answers import assert_same_rows, open_duckdb
from harness.server import Server, directory_catalog
from harness.waiting import wait_until

# Enough for a plan that takes turns and runs in parallel.
ROWS = 150_000
NUMBERS = pa.table(
    {
        "n": range(ROWS),
        "few": [n % 2 for n in range(ROWS)],
        "many": [None if n % 97 == 0 else n % 1000 for n in range(ROWS)],
        "word": [f"{n * 7919 % ROWS:060}" for n in range(ROWS)],
    }
)
PAIRS = "(SELECT a.n * b.n AS n FROM big a, big b) pairs"
ENDLESS = {
    "cross join": f"SELECT max(n % 7) FROM {PAIRS}",
    "small cross join": "SELECT max(a.n * b.n % (c.n + 1)) FROM small a, small b, small c",
    "nested loops": "SELECT count(*) FROM big a JOIN big b ON a.n + b.n < 0",
    "small nested loops": "SELECT count(*) FROM small a JOIN small b ON md5(concat(a.n, b.n)) = ''",
    "hash join": "SELECT count(*) FROM big a JOIN big b ON a.few = b.few AND a.n + b.n < 0",
    "semi join": "SELECT count(*) FROM big a WHERE EXISTS (SELECT 1 FROM big b WHERE a.few = b.few AND a.n + b.n < 0)",
    "grouping": f"SELECT max(c) FROM (SELECT count(*) AS c FROM {PAIRS} GROUP BY n) g",
    "sort": f"SELECT n FROM {PAIRS} ORDER BY n",
    "top n": f"SELECT n FROM {PAIRS} ORDER BY n DESC LIMIT 3",
    "window": f"SELECT max(s) FROM (SELECT sum(n) OVER (ROWS 2 PRECEDING) AS s FROM {PAIRS}) w",
    "whole window": f"SELECT max(s) FROM (SELECT sum(n) OVER (PARTITION BY n) AS s FROM {PAIRS}) w",
    "stock hash join": "SELECT /*+ SET_VAR(disabled_optimizations = 'hash_join') */ count(*) "
    "FROM big a JOIN big b ON a.few = b.few AND a.n + b.n < 0",
    "subquery": f"SELECT n FROM big WHERE n = (SELECT max(n % 7) FROM {PAIRS})",
    "union": f"SELECT max(n % 7) FROM {PAIRS} UNION ALL SELECT min(n % 7) FROM {PAIRS}",
}


@pytest.fixture(scope="module")
def serve(binary, tmp_path_factory):
    warehouse = tmp_path_factory.mktemp("warehouse")
    for name, rows in {"big": NUMBERS, "small": NUMBERS.slice(0, 30_000)}.items():
        (warehouse / "db" / name).mkdir(parents=True)
        pq.write_table(rows, warehouse / "db" / name / "0.parquet", row_group_size=20_000)

    @contextmanager
    def serve(config=""):
        with Server(binary, tmp_path_factory.mktemp("server"), config) as server:
            server.client().create_catalog("lake", directory_catalog(warehouse.as_uri()))
            yield server
        assert "panicked" not in server.log()

    return serve


@pytest.fixture(scope="module")
def shared_server(serve):
    with serve() as server:
        yield server


def client(server):
    return server.client(database="lake.db")


def check(sql, query):
    with open_duckdb() as oracle:
        oracle.register("big", NUMBERS)
        assert_same_rows(sql(query), oracle.execute(query).fetchall(), query, ordered=True)


def threads(server):
    """The fields of each thread's `stat`, from its state on."""
    found = {}
    for thread in Path(f"/proc/{server.process.pid}/task").iterdir():
        try:
            found[int(thread.name)] = (thread / "stat").read_text().rpartition(")")[2].split()
        except OSError:
            continue
    return found


def cpu_seconds(server):
    """By thread. Unlike the clock, it does not depend on what else the machine is doing."""
    return {id: (int(stat[11]) + int(stat[12])) / os.sysconf("SC_CLK_TCK") for id, stat in threads(server).items()}


def most_cpu_seconds_since(server, before):
    return max(seconds - before.get(id, 0) for id, seconds in cpu_seconds(server).items())


def start(server, query):
    """The connection, once its query is at work."""
    connection, before = client(server).connection, cpu_seconds(server)
    connection._execute_command(COMMAND.COM_QUERY, query)
    wait_until(lambda: most_cpu_seconds_since(server, before) > 0.5, "the query to work")
    return connection


@pytest.mark.parametrize(("operator", "ending"), list(zip(ENDLESS, itertools.cycle(["kill", "hang up", "timeout"]))))
def test_every_operator_stops_within_a_second(shared_server, operator, ending):
    server, sql = shared_server, client(shared_server)
    if ending == "timeout":
        sql("SET query_timeout = 1")
        assert "query_timeout" in sql.error(ENDLESS[operator])
        before = cpu_seconds(server)
    else:
        victim = start(server, ENDLESS[operator])
        assert sql.value("SELECT count(*) FROM small WHERE n < 5") == 5
        before = cpu_seconds(server)
        if ending == "kill":
            sql(f"KILL QUERY {victim.thread_id()}")
            with pytest.raises(pymysql.MySQLError, match="cancelled"):
                victim._read_query_result()
        victim._force_close()

    def is_idle():
        assert most_cpu_seconds_since(server, before) < 1
        return all(stat[0] != "R" for _ in range(20) for stat in threads(server).values())

    wait_until(is_idle, "the work to stop")


def test_large_queries_take_turns_and_small_ones_do_not_wait(serve):
    large = "SELECT sum(n) FROM big"
    with serve('max_running_queries = 1\nqueue_timeout = "1s"') as server:
        sql, running = client(server), start(server, ENDLESS["cross join"])
        assert "queue_timeout" in sql.error(large)
        assert sql.value("SELECT max(n) FROM small") == 29_999
        running._force_close()
    with serve("max_running_queries = 1") as server, ThreadPoolExecutor(5) as pool:
        unread = client(server).connection
        unread._execute_command(COMMAND.COM_QUERY, "SELECT a.word, b.word FROM big a, big b")
        assert unread._rfile.read(1)
        assert set(pool.map(lambda _: client(server).value(large), range(5))) == {sum(range(ROWS))}


def test_large_queries_yield_to_frequent_hits(serve):
    with serve() as server:
        sql = client(server)
        check(sql, "SELECT sum(n) FROM big")
        assert not has_yielding_threads(server)
        for _ in range(1010):
            sql("SELECT 1")
        # It may get no time at all on a busy machine, so its answer is not awaited.
        sql.connection._execute_command(COMMAND.COM_QUERY, "SELECT sum(n) FROM big")
        wait_until(lambda: has_yielding_threads(server), "threads of the lowest priority")


def has_yielding_threads(server):
    return any(int(stat[38]) == os.SCHED_IDLE for stat in threads(server).values())


def test_what_outgrows_memory_spills_or_fails_alone(serve):
    with serve('query_memory = "48 MiB"') as server:
        sql = client(server)
        wide = "(SELECT n, few, many, concat(word, word, word) AS word FROM big) wide"
        for failing in [
            f"SELECT max(w) FROM (SELECT min(word) OVER () AS w FROM {wide}) t",
            f"SELECT max(w) FROM (SELECT min(word) OVER (ORDER BY n < 0) AS w FROM {wide}) t",
            "WITH w AS (SELECT repeat(word, 8) AS word FROM big) SELECT count(*) FROM w a JOIN w b ON a.word < b.word",
        ]:
            assert "out of memory" in sql.error(failing), failing
        windows = f"SELECT n, word, sum(n) OVER (PARTITION BY many) AS total FROM {wide}"
        check(sql, f"SELECT count(*), sum(total * n), max(word) FROM ({windows}) t")
        ranked = f"SELECT n, row_number() OVER (ORDER BY word) AS place FROM {wide}"
        check(sql, f"SELECT sum(n * place) FROM ({ranked}) t")
        ordered = f"SELECT n, word FROM {wide} ORDER BY few, n"
        check(sql, ordered)
        assert figures(sql, ordered, "Sort:")["Spilled"] != "-"


def test_a_window_sees_whole_partitions(shared_server):
    for key in ["few", "many, few", "n - n % 8192"]:
        windows = f"SELECT n, count(*) OVER w AS size, sum(n) OVER w AS total FROM big WINDOW w AS (PARTITION BY {key})"
        check(client(shared_server), f"SELECT count(*), sum(size * n), sum(total % (n + 1)) FROM ({windows}) t")


def figures(sql, query, operator):
    """Those on the first line of that operator in EXPLAIN ANALYZE."""
    header, *lines = (re.split(r"\s{2,}", line.strip(), maxsplit=5) for (line,) in sql(f"EXPLAIN ANALYZE {query}"))
    return next(dict(zip(header, line, strict=True)) for line in lines if re.match(operator, line[-1]))


def test_explain_analyze_has_rows_estimates_time_and_memory(shared_server):
    sql = client(shared_server)
    query = "SELECT a.word FROM big a JOIN (SELECT n FROM small WHERE few = 0) b ON a.n = b.n"
    join = figures(sql, query, "Join")
    scan, sort = (figures(sql, "SELECT n FROM small WHERE few = 0 ORDER BY word", name) for name in ["Scan", "Sort"])
    for found in (join, sort, scan):
        assert found["Rows"] == "15,000"
        assert float(found["Time"].removesuffix(" ms")) > 0
    assert 10_000 <= int(scan["Estimated"].replace(",", "")) <= 20_000
    assert sort["Estimated"] == scan["Estimated"]
    assert 10_000 <= int(join["Estimated"].replace(",", "")) < ROWS
    assert join["Memory"].endswith("iB")
    assert sort["Memory"].endswith("iB")
    assert "Checkpoint" not in sql.text(f"EXPLAIN {query}")


@pytest.mark.parametrize("disabled", ["", "sorting"])
def test_rows_are_sorted_whatever_their_number(shared_server, disabled):
    sql = client(shared_server)
    sql(f"SET disabled_optimizations = '{disabled}'")
    # Half of these are -0, which ties with 0.
    zero = "(few - 0.5e0) * 0e0"
    orders = ["many DESC NULLS FIRST, n", "many NULLS LAST, word DESC", f"{zero}, n DESC", "few, n * 0.37, word"]
    limits = ["", "LIMIT 5", "LIMIT 5 OFFSET 30", "LIMIT 5 OFFSET 70000"]
    for order, rows, limit in itertools.product(orders, [0, 40, 900, 15_000, ROWS], limits):
        if limit or rows < ROWS:
            check(sql, f"SELECT n, many FROM big WHERE n < {rows} ORDER BY {order} {limit}")
    assert ("Sort:" in sql.text("EXPLAIN SELECT n FROM big ORDER BY word")) == (not disabled)
