"""Stream Load: formats, options, rejected rows, labels, and `hydrofoil load`."""

import bz2
import csv
import gzip
import io
import json
import os
import random
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import date, datetime
from decimal import Decimal
from functools import partial
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from harness.loading import Loader, rejected_rows
from harness.server import Server
from harness.waiting import wait_until
from relay import Relay

ROWS = [(1, "Zoë", Decimal("1.50"), date(2024, 1, 2)), (2, "", None, None)]
TSV = "1\tZoë\t1.5\t2024-01-02\n2\t\t\\N\t\n"
COMMAS = {"column_separator": ",", "enclose": '"'}
SHOP_TABLES = [
    "t (id INT NOT NULL, name VARCHAR(20), amount DECIMAL(6, 2), day DATE) DUPLICATE KEY (id)",
    "pk (id INT, name STRING NOT NULL DEFAULT 'nobody', version INT) PRIMARY KEY (id)",
]


def take(sql, table="t"):
    rows = sql(f"SELECT * FROM {table} ORDER BY id")
    sql(f"TRUNCATE TABLE {table}")
    return rows


def test_files_as_people_save_them_load_like_clean_ones(shop, load):
    reply = load.ok("t", TSV)
    assert (reply["NumberTotalRows"], reply["NumberLoadedRows"], reply["LoadBytes"]) == (2, 2, len(TSV.encode()))
    assert take(shop) == ROWS
    named = {"format": "csv_with_names", **COMMAS}
    for body, headers in [
        ("\ufeff" + TSV.replace("\n", "\r\n") + "\r\n\r\n", {}),
        (TSV.replace("\n", "\r"), {}),
        (TSV.rstrip("\n"), {"format": "CSV"}),
        (TSV.replace("\t", "\x01").replace("\n", "\x02"), {"column_separator": r"\x01", "row_delimiter": r"\x02"}),
        (TSV.replace("\t", "|").replace("\n", "|\n"), {"column_separator": "|", "row_delimiter": r"|\n"}),
        (TSV.replace("\t", " ¦¦ "), {"column_separator": "¦¦", "trim_space": "true"}),
        ("A title\nID\tName\tAmount\tDay\n" + TSV, {"skip_header": 2}),
        ('\ufeff"DAY", Id ,name,Amount\r\n2024-01-02,1,"Zoë",1.50\r\n,2,"",\r\n', named),
        (
            '{"ID": 1, "name": "Zo\\u00eb", "amount": 1.5, "day": "2024-01-02", "x": 1}\n{"id": 2, "name": ""}',
            {"format": "json"},
        ),
    ]:
        load.ok("t", body, **headers)
        assert take(shop) == ROWS, headers
    assert load.ok("t", "")["NumberTotalRows"] == 0


def test_an_ambiguous_file_gets_its_cause(shop, load):
    commas, named = {"column_separator": ","}, {"format": "csv_with_names", **COMMAS}
    for body, headers, cause in [
        ("1;a;2;\n", commas, 'separator seems to be ";"'),
        ('1,"a",2,\n', commas, '"enclose"'),
        ('1\t"a"\t2\t\n' * 3, {}, "in quotes in every row"),
        ("id\tname\tamount\tday\n" + TSV, {}, "line 1: it is a header"),
        ("id\tamount\tname\tday\n1\t2\t3\t\n", {"skip_header": 1}, "another order"),
        ("id,nmae\n1,a\n", named, "did you mean `name`"),
        ("id, name\n1, a\n", named, "trim_space"),
        ("1\ta\t2\t10/11/12\n", {}, "not a valid date"),
        ("id;name\n1;a\n", named, 'separator seems to be ";"'),
        ("1,a,2,,\n", commas, "ends with a separator"),
        ("1,a,2,\n,,,\n", commas, "line 2: every field is empty"),
        ('1,a,2,\n2,"a,2,\n3,a,2,\n', COMMAS, "line 2: a quote is never closed"),
        (TSV.encode("latin1"), {}, "line 1: it is not UTF-8"),
        ('{"id": 1}\n{"id": 2,}', {"format": "json"}, "line 2: it is not valid JSON"),
        ('[{"id": 1}', {"format": "json"}, "never closed"),
        ('{"data": {"id": 1}}', {"format": "json"}, "none of its keys is a column"),
        ('{"id": 1, "ID": 2}', {"format": "json"}, "twice"),
        (TSV, {"column-separator": ","}, "did you mean `column_separator`"),
        (TSV, {"columns": "id, nmae, amount, day"}, "did you mean `name`"),
        (TSV, {"columns": "a, name, amount, day"}, "`id` is NOT NULL"),
        (TSV, {"temporary_partitions": "p"}, "has no temporary partitions"),
        (TSV, {"jsonpaths": '["$.id"]'}, "for JSON"),
        (TSV, {"partial_update": "true"}, "needs a PRIMARY KEY"),
    ]:
        assert cause in load.error("t", body, **headers), body
    assert take(shop) == []


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_NONE])
def test_a_body_of_many_pieces_keeps_its_rows_their_order_and_their_lines(shop, load, quoting):
    chance, text = random.Random(1), io.StringIO()
    letters = 'abé, "\n' if quoting == csv.QUOTE_MINIMAL else "abé "
    rows = [
        (chance.randrange(9000), "".join(chance.choices(letters, k=chance.randrange(400))), n) for n in range(15_000)
    ]
    csv.writer(text, quoting=quoting).writerows(rows)
    reply = load.ok("pk", text.getvalue() + "x,y,1\r\n", max_filter_ratio=0.01, **COMMAS)
    assert shop("SELECT * FROM pk ORDER BY id") == sorted({row[0]: row for row in rows}.values())
    last_line = text.getvalue().count("\n") + 1
    assert rejected_rows(reply["ErrorURL"]) == [f"line {last_line}: column `id`: 'x' is not a valid int. Row: x,y,1"]


def test_compressed_bodies_must_be_whole(shop, load):
    zstd, lz4 = (partial(pa.compress, codec=codec, asbytes=True) for codec in ("zstd", "lz4"))
    for name, compress in [("gzip", gzip.compress), ("bzip2", bz2.compress), ("zstd", zstd), ("lz4_frame", lz4)]:
        two_frames = b"".join(compress(line.encode()) for line in TSV.splitlines(keepends=True))
        for header in [
            {"compression": name.upper()},
            {"Content-Encoding": name},
            {"format": name.removesuffix("_frame")},
        ]:
            load.ok("t", two_frames, **header)
            assert take(shop) == ROWS
        for damaged in [two_frames[:-4], TSV.encode()]:
            assert "cannot uncompress" in load.error("t", damaged, compression=name)
    assert take(shop) == []


def test_a_value_that_does_not_fit_rejects_its_row(shop, load):
    bad = [
        "3\tx\t10000\t",
        "4\tx\t1.234\t",
        "2147483648\tx\t1\t",
        "\\N\tx\t1\t",
        f"5\t{'x' * 21}\t1\t",
        "6\tx\t1\t2024-02-30",
        "7\t<b>\x1b",
    ]
    body = TSV + "\n".join(bad)
    reply = load("t", body)
    assert (reply["Status"], reply["NumberTotalRows"], reply["NumberFilteredRows"]) == ("Fail", 9, 7)
    assert "too many filtered rows" in reply["Message"]
    reasons = [
        "out of range",
        "decimal places",
        "out of range",
        "NOT NULL",
        "too long",
        "not a valid date",
        "fields is 2",
    ]
    for number, (line, reason, row) in enumerate(zip(rejected_rows(reply["ErrorURL"]), reasons, bad, strict=True), 3):
        assert line.startswith(f"line {number}: ")
        assert reason in line
        assert line.endswith(row.replace("\x1b", r"\u{1b}"))
    assert "too many" in load.error("t", body, max_filter_ratio=0.7)
    assert take(shop) == []
    assert load.ok("t", body, max_filter_ratio=0.8)["NumberLoadedRows"] == 2
    assert take(shop) == ROWS
    load.ok("t", body, max_filter_ratio=0.5, strict_mode="false")
    assert take(shop)[2:] == [(3, "x", None, None), (4, "x", None, None), (6, "x", 1, None)]
    for name in ["0" * 32, "../hydrofoil.lock", ""]:
        assert load.request("GET", f"/api/_load_error_log?file={name}")[0] == 404


def test_expressions_and_where(shop, load):
    columns = "`id`, skipped, cents, at, amount = cast(cents AS decimal(9, 0)) / 100, "
    columns += "day = date(from_unixtime(at)), name = coalesce(nullif(skipped, '-'), 'x')"
    body = "1\t-\t150\t1704150000\n2\ta\t\t\\N\n3\tb\t99999999\t0\n"
    reply = load.ok("t", body, columns=columns, where="id < 3", timezone="Asia/Shanghai")
    assert (reply["NumberLoadedRows"], reply["NumberUnselectedRows"], reply["NumberFilteredRows"]) == (2, 1, 0)
    assert take(shop) == [(1, "x", Decimal("1.50"), date(2024, 1, 2)), (2, "a", None, None)]

    body = "1\t2\n2\tabc\n3\t9223372036854775807\nx\t2\n\\N\t2\n"
    reply = load.ok("t", body, columns="id, n, amount = cast(n AS bigint) * 2", where="id > 0", max_filter_ratio=1)
    assert [line.split(":")[0] for line in rejected_rows(reply["ErrorURL"])] == ["line 2", "line 3", "line 4"]
    assert (take(shop), reply["NumberUnselectedRows"]) == ([(1, None, 4, None)], 1)
    assert "'31/02' is not a valid" in load.error("t", "1\t31/02", columns="id, d, day = str_to_date(d, '%d/%m/%Y')")
    assert "unknown column" in load.error("t", "1", columns="id, name = upper(missing)")


def test_an_expression_loses_no_value_silently(shop, load):
    shop("CREATE TABLE e (id INT, n BIGINT, at DATETIME, doc JSON)")
    for expression, good, bad, cause in [
        ("n = if(a = '-', NULL, cast(a AS int))", "-", "x", "'x' is not a valid int"),
        ("n = CASE a WHEN '-' THEN NULL WHEN 'y' THEN 1 ELSE a + 1 END", "-", "x", "'x' is not a valid double"),
        ("n = nullif(cast(a AS int), 0)", "0", "x", "'x' is not a valid int"),
        ("n = greatest(cast(a AS int), 0)", "\\N", "x", "'x' is not a valid int"),
        ("n = a + 0", "9007199254740991", "9007199254740993", "has lost digits"),
        ("at = coalesce(str_to_date(a, '%d/%m/%Y'), str_to_date(a, '%Y.%m.%d'))", "2024.01.02", "x", "'x' is not"),
        ("n = unix_timestamp(a)", "2024-01-02", "x", "'x' is not a valid datetime"),
        ("at = from_unixtime(a)", "", "1700000000000", "takes seconds"),
        ("at = convert_tz('2024-01-02 00:00:00', 'UTC', a)", "\\N", "Asia/Nowhere", "time zones"),
        ("doc = parse_json(a)", "", "{1", "'{1' is not JSON"),
    ]:
        message = load.error("e", f"1\t{good}\n2\t{bad}\n3\t{good}\n", columns=f"id, a, {expression}")
        assert "1 of 3, the first at line 2" in message, expression
        assert cause in message
    load.ok("e", "1\tx\n", columns="id, a, n = if(cast(a AS int) IS NULL, NULL, a + 1)")
    load.ok("e", "2\tx\n", columns="id, a, n = ifnull(cast(a AS int), 0)")
    load.ok("e", "3\t9007199254740993\n", columns="id, a, n = cast(a AS bigint) + 0")
    assert shop("SELECT n FROM e ORDER BY id") == [(None,), (0,), (9007199254740993,)]


def test_a_negative_load_subtracts(shop, load):
    shop("CREATE TABLE sums (id INT, n INT SUM) AGGREGATE KEY (id)")
    load.ok("sums", "1\t5")
    load.ok("sums", "1\t2", negative="true")
    assert shop("SELECT * FROM sums") == [(1, 3)]
    assert "table of sums" in load.error("t", TSV, negative="true")


def test_json_paths_roots_and_nested_types(shop, load):
    shop(
        "CREATE TABLE n (id INT, tags ARRAY<STRING>, doc JSON, exact DECIMAL(38, 10), at DATETIME DEFAULT '2020-01-01')"
    )
    exact = "1234567890123456789012345678.0123456789"
    load.ok(
        "n",
        f'[{{"id": 1, "tags": ["a", null], "doc": {{"k": [1]}}, "exact": {exact}}},\n'
        '{"id": 2, "doc": "text", "at": null}]',
        format="json",
        strip_outer_array="true",
    )
    assert shop("SELECT id, tags[1], exact, at FROM n ORDER BY id") == [
        (1, "a", Decimal(exact), datetime(2020, 1, 1)),
        (2, None, None, None),
    ]
    assert [json.loads(doc) for (doc,) in shop("SELECT doc FROM n ORDER BY id")] == [{"k": [1]}, "text"]

    body = json.dumps({"data": [{"k": {"id": 1, "a.b": ["x", "Zoë"]}}, {"k": {"id": 2}}]})
    paths = json.dumps(["$.k.id", "$.k['a.b'][1]"])
    load.ok("t", body, format="json", json_root="$.data", jsonpaths=paths, columns="n, name, id = n + 10")
    assert take(shop) == [(11, "Zoë", None, None), (12, None, None, None)]
    assert "2 paths for 4 fields" in load.error("t", body, format="json", jsonpaths=paths)


def test_upserts_deletes_partial_updates_and_conditions(shop, load):
    load.ok("pk", "1\ta\t1\t0\n2\tb\t1\t0\n3\tc\t1\t0\n2\t\\N\t\\N\t1\n1\tz\t5\t0\n", columns="id, name, version, __op")
    assert shop("SELECT * FROM pk ORDER BY id") == [(1, "z", 5), (3, "c", 1)]
    load.ok("pk", '{"id": 3, "__op": 1} {"id": 4}', format="json")
    load.ok("pk", "1\t7\n5\t7\n", columns="id, version", partial_update="true")
    assert shop("SELECT * FROM pk ORDER BY id") == [(1, "z", 7), (4, "nobody", None), (5, "nobody", 7)]
    load.ok("pk", "1\told\t6\n5\tnew\t7\n", merge_condition="version")
    load.ok("pk", "4\n", columns="id, __op = 'delete'")
    assert "use 0 to upsert" in load.error("pk", "1\ta\t1\t2", columns="id, name, version, __op")
    assert take(shop, "pk") == [(1, "z", 7), (5, "new", 7)]
    assert "a delete needs" in load.error("t", '{"id": 1, "__op": 1}', format="json")


def test_rows_outside_the_partitions_are_rejected(shop, load):
    shop(
        "CREATE TABLE p (id INT) PARTITION BY RANGE (id) "
        "(PARTITION a VALUES LESS THAN ('10'), PARTITION b VALUES LESS THAN ('20'))"
    )
    assert "line 2: no partition holds" in load.error("p", "1\n25\n")
    assert load.ok("p", "1\n15\n", partitions="b", max_filter_ratio=0.5)["NumberFilteredRows"] == 1
    assert shop("SELECT * FROM p") == [(15,)]


def test_times_keep_their_zone_and_their_digits(shop, load):
    shop("CREATE TABLE times (id INT, at DATETIME)")
    texts = ["2024-07-01T23:30:00Z", "2024-01-01 01:00:00.25+05:30", "2024-03-10T07:00:00-0000"]
    load.ok("times", "".join(f"{n}\t{text}\n" for n, text in enumerate(texts)), timezone="America/New_York")
    local = [datetime.fromisoformat(text).astimezone(ZoneInfo("America/New_York")) for text in texts]
    assert take(shop, "times") == [(n, at.replace(tzinfo=None)) for n, at in enumerate(local)]

    nanos = "1\t2024-07-01 00:00:00.1234567\n"
    assert "digits past the microsecond" in load.error("times", nanos)
    load.ok("times", nanos, columns="id, text, at = cast(text AS datetime)")
    load.ok("times", nanos, strict_mode=False)
    assert take(shop, "times") == [(1, datetime(2024, 7, 1, microsecond=123456))] * 2


def test_a_line_of_spaces_is_a_value_only_in_one_column_of_text(shop, load, tmp_path):
    shop("CREATE TABLE words (word STRING)")
    load.ok("words", "  \n")
    load.ok("words", " \na\n\n   \n")
    load.ok("words", " \nword\n    \n", format="csv_with_names")
    (tmp_path / "words.csv").write_text("     \nb\n\n")
    shop(f"INSERT INTO words SELECT * FROM FILES('path' = '{(tmp_path / 'words.csv').as_uri()}', 'format' = 'csv')")
    assert sorted(word for (word,) in shop("SELECT * FROM words")) == [" " * n for n in range(1, 6)] + ["a", "b"]
    assert load.ok("t", "  \n1\n \n", columns="id")["NumberLoadedRows"] == 1
    assert load.ok("t", f" \n{TSV} \n")["NumberLoadedRows"] == 2


@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (lambda rows: "1\n" * rows, {"columns": "c0"}),
        (lambda rows: '{"c0":1}' * rows, {"format": "json"}),
        (lambda rows: json.dumps({"all": [{"c0": 1}] * rows}), {"format": "json", "json_root": "$.all"}),
    ],
)
def test_short_records_for_a_wide_table_come_in_small_pieces(binary, tmp_path, body, headers):
    with Server(binary, tmp_path, 'memory_limit = "256 MiB"') as server:
        sql, rows = server.client(), 30_000
        sql("CREATE DATABASE shop")
        sql(f"CREATE TABLE shop.wide (c0 INT, {', '.join(f'c{n} DECIMAL(20)' for n in range(1, 1000))})")
        before = server.memory_bytes("VmHWM")
        Loader(server, "shop").ok("wide", body(rows), **headers)
        # All at once, the values would take 480 MB.
        assert server.memory_bytes("VmHWM") - before < 350 << 20
        assert sql("SELECT sum(c0), count(c999) FROM shop.wide") == [(rows, 0)]


def test_loads_fill_computed_columns_and_temporary_partitions(server, shop, load):
    shop("""CREATE TABLE seen (day INT, name STRING, id BIGINT AUTO_INCREMENT, size INT AS length(name))
        PARTITION BY RANGE (day) (PARTITION p VALUES LESS THAN ("10"))""")
    load.ok("seen", "1\tgone\t\\N\n")
    shop('ALTER TABLE seen ADD TEMPORARY PARTITION next VALUES LESS THAN ("10")')
    load.transaction("begin", "later", table="seen")
    load.transaction("load", "later", "2\tab\n", table="seen", columns="day, name", temporary_partitions="next")
    assert load.transaction("prepare", "later")["Status"] == "OK"
    server.restart()
    shop = server.client(database="shop")
    shop("ALTER TABLE seen ADD COLUMN note STRING")
    load.ok("seen", '{"day": 3, "name": "abc", "size": 0}', format="json", temporary_partitions="next")
    assert load.transaction("commit", "later")["Status"] == "OK"
    assert shop("SELECT name, id, size FROM seen") == [("gone", 1, 4)]
    shop("ALTER TABLE seen REPLACE PARTITION (p) WITH TEMPORARY PARTITION (next)")
    assert shop("SELECT name, id, size FROM seen ORDER BY id") == [("ab", 2, 2), ("abc", 3, 3)]


def test_a_generated_value_that_does_not_fit_rejects_only_its_row(shop, load):
    shop("CREATE TABLE squares (n BIGINT, square INT AS n * n)")
    reply = load.ok("squares", "3\n50000\n4000000000\n4\n", max_filter_ratio=0.5)
    too_large, overflowed = rejected_rows(reply["ErrorURL"])
    assert too_large.startswith("line 2: column `square`")
    assert overflowed.startswith("line 3: column `square`")
    load.ok("squares", "2\n5\n", where="square > 10")
    assert shop("SELECT * FROM squares ORDER BY n") == [(3, 9), (4, 16), (5, 25)]


def test_a_number_that_an_open_partial_update_gave_is_not_given_again(shop, load):
    shop("CREATE TABLE numbered (k INT, id BIGINT AUTO_INCREMENT, v INT) PRIMARY KEY (k)")
    load.transaction("begin", "open", table="numbered")
    load.transaction("load", "open", "1\t1\n", table="numbered", columns="k, id", partial_update="true")
    shop("INSERT INTO numbered VALUES (2, NULL, 0)")
    assert load.transaction("commit", "open")["Status"] == "OK"
    assert shop("SELECT k, id FROM numbered ORDER BY k") == [(1, 1), (2, 2)]


def test_the_load_command_tells_its_label_when_a_commit_gets_no_reply(binary, server, shop, tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n")

    def run(port, *options):
        command = [binary, "load", "--http-port", str(port), "shop.t", tmp_path / "a.csv", *options]
        return subprocess.run(command, capture_output=True, text=True)

    with closing(Relay(server.http_port)) as relay, ThreadPoolExecutor() as pool:
        relay.hold(b"/api/transaction/commit")
        first = pool.submit(run, relay.port)
        assert relay.is_holding.wait(60)
        relay.break_connections()
        option, label = re.search(r"-H '(label: (\S+))'", first.result().stderr).groups()
    Loader(server, "shop").transaction("commit", label)
    assert "has been committed" in run(server.http_port, "-H", option).stderr
    assert shop("SELECT id FROM t") == [(1,)]


def test_a_label_loads_once(server, shop, load):
    load.error("t", "bad", label="once")
    assert load.state("once") == "ABORTED"
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(lambda _: load("t", TSV, label="once")["Status"], range(4))
    assert sorted(replies) == ["Label Already Exists"] * 3 + ["Success"]
    assert shop("SELECT state, sink_rows FROM information_schema.loads WHERE label = 'once' ORDER BY id") == [
        ("CANCELLED", 0),
        ("FINISHED", 2),
    ]
    server.kill()
    server.start()
    # Its sender reads no reply until it has sent all of this.
    assert load("t", TSV * 500_000, label="once")["ExistingJobStatus"] == "FINISHED"
    assert (load.state("once"), load.state("never")) == ("VISIBLE", "UNKNOWN")
    assert take(server.client(database="shop")) == ROWS


@pytest.mark.parametrize(
    ("framing", "ending"),
    [
        ("Content-Length: 9999", "close"),
        ("Transfer-Encoding: chunked", "close"),
        ("Content-Length: 9999\r\ntimeout: 2", "stall"),
        ("Content-Length: 9999", "cancel"),
    ],
)
def test_a_body_that_breaks_off_loads_nothing(server, shop, load, framing, ending):
    head = (
        f"PUT /api/shop/t/_stream_load HTTP/1.1\r\nHost: localhost\r\nAuthorization: {load.login['Authorization']}\r\n"
    )
    with socket.create_connection((server.host, server.http_port)) as client:
        client.sendall(f"{head}label: cut\r\nExpect: 100-continue\r\n{framing}\r\n\r\n".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 100")
        rows = TSV.encode()
        client.sendall(b"%x\r\n%s\r\n" % (len(rows), rows) if "chunked" in framing else rows)
        if ending == "close":
            client.shutdown(socket.SHUT_RDWR)
        if ending == "cancel":
            assert load.call("POST", "/api/shop/t/_cancel?label=cut")["status"] == "OK"
        wait_until(lambda: load.state("cut") == "ABORTED", "the load to fail")
    assert take(shop) == []


def test_a_load_needs_a_login_and_the_servers_own_name(server, shop, load):
    shop("SET PASSWORD = 'pa:ss'")
    calls = [
        ("PUT", "/api/shop/t/_stream_load"),
        ("POST", "/api/transaction/begin"),
        ("GET", "/api/shop/get_load_state?label=a"),
        ("POST", "/api/shop/t/_cancel?label=a"),
    ]
    for login in [None, "root:", "root:wrong", "other:pa:ss"]:
        assert [Loader(server, "shop", login).request(*call)[0] for call in calls] == [401] * 4
    root = Loader(server, "shop", "root:pa:ss")
    assert root.request(*calls[0], TSV, Origin="http://site.example")[0] == 403
    root.ok("t", TSV)
    assert take(shop) == ROWS


@pytest.mark.parametrize("is_embedded", [False, True])
def test_the_load_command_loads_all_files_or_none(binary, server, shop, tmp_path, is_embedded):
    (tmp_path / "a.csv").write_text('\ufeffName,ID,amount,day\r\n"Zoë",1,1.5,2024-01-02\r\n')
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(b'{"id": 2, "name": ""}\n'))
    (tmp_path / "bad.tsv").write_text("id\tamount\n7\t1\n8\tmuch\n")
    place = ["--data-dir", server.data_dir] if is_embedded else ["--http-port", str(server.http_port)]
    if is_embedded:
        server.stop()

    def run(*arguments, stdin=""):
        environment = {key: value for key, value in os.environ.items() if key != "HYDROFOIL_PASSWORD"}
        command = [binary, "load", *place, "shop.t", *arguments]
        return subprocess.run(command, cwd=tmp_path, input=stdin, capture_output=True, text=True, env=environment)

    failed = run("a.csv", "bad.tsv")
    assert failed.returncode == 1
    assert "line 3: column `amount`: 'much' is not a valid decimal(6,2). Row: 8" in failed.stderr
    assert "nothing was loaded, because of bad.tsv" in failed.stderr
    assert "missing.csv" in run("a.csv", "missing.csv").stderr
    assert run("a.csv", "b.jsonl.gz").stdout.startswith("Loaded 2 rows into shop.t")
    assert run("--no-header", "-H", "column_separator: ;", "-", stdin="3;c;;\n").returncode == 0
    if is_embedded:
        server.start()
    assert take(server.client(database="shop")) == [*ROWS, (3, "c", None, None)]
