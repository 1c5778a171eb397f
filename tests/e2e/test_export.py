"""The CSV download and INSERT INTO FILES(), read back by Python's csv module and by pyarrow."""

import csv
import io
import socket
from contextlib import closing
from http.client import IncompleteRead

import pyarrow.parquet as pq
import pytest

from harness.services import S3_SECRET_KEY
from harness.trino_protocol import Protocol
from harness.waiting import wait_until
from lakes import Store
from test_files import COMMAS, call
from trino_cases import NUMBER_COUNT

NUMBERS = "SELECT n, label FROM memory.big.numbers"
# Its last rows overflow.
FAILING_LATE = f"SELECT n + {2**63 - NUMBER_COUNT + 5} AS n, label FROM memory.big.numbers"
AWKWARD = ["plain", "", "a,b", 'say "x"', "two\r\nlines", "\\N", "tab\t;", "é", " padded "]
FORMULAS = ["=1+1", "+1", "-2+3", "@SUM(A1)", "\t=1", "  =1", "\uff1d1", '=HYPERLINK("x","y")']


def download(server, query, options=""):
    return Protocol(server.http_port).request("POST", f"/api/export?{options}", query)


def parsed(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def texts(sql, values):
    rows = ", ".join(f"({number}, {sql.connection.escape(value)})" for number, value in enumerate(values))
    return f"SELECT * FROM (VALUES {rows}) AS t (n, s) ORDER BY n"


def test_a_download_keeps_text_and_defuses_formulas(shop_server):
    sql = shop_server.client()
    reply = download(shop_server, texts(sql, AWKWARD + FORMULAS))
    assert reply.headers["content-type"] == "text/csv; charset=utf-8"
    assert [text for _, text in parsed(reply.body.decode())] == ["s", *AWKWARD, *(f"'{text}" for text in FORMULAS)]
    query = "SELECT tiny AS `=x`, price, day, bytes, tags, NULL AS none, '' AS empty FROM items WHERE id = 1"
    assert download(shop_server, query, "database=memory.shop&bom=true").body.decode() == (
        "\ufeff'=x,price,day,bytes,tags,none,empty\r\n" + '-8,-0.05,2024-02-29,0x00ff10,"[""a"",null]",,""\r\n'
    )
    assert download(shop_server, 'SELECT 7 / 2 AS "n"', "sql_dialect=trino").body == b"n\r\n3\r\n"


def test_no_formula_starts_after_a_semicolon_or_a_line_break(shop_server):
    reply = download(shop_server, texts(shop_server.client(), ["a;=1+1;b", "\r=1", "\n=1", "a\r\n\r\nb"]))
    assert [text for _, text in parsed(reply.body.decode())] == ["s", "a;'=1+1;b", "'\r'=1", "'\n'=1", "a\r\n\r\nb"]


def test_http_1_0_gets_no_download(shop_server):
    with socket.create_connection((shop_server.host, shop_server.http_port)) as client:
        client.sendall(b"POST /api/export HTTP/1.0\r\nHost: localhost\r\nContent-Length: 8\r\n\r\nSELECT 1")
        assert client.makefile("rb").readline().split()[1] == b"505"


def test_an_unfinished_export_is_not_read(shop_server, tmp_path):
    (tmp_path / "data_0.csv").write_text("1\n")
    (tmp_path / "data_1.csv#1").write_text("2\n")
    files = f"FILES('path' = '{tmp_path.as_uri()}/*', 'format' = 'csv')"
    assert shop_server.client().value(f"SELECT count(*) FROM {files}") == 1


@pytest.mark.parametrize("path", ["s3://key:hunter/2@b/x/", "oss://key:hunter2@b/x/"])
def test_a_refused_location_does_not_show_its_secret(shop_server, path):
    message = shop_server.client().error(f"SELECT * FROM FILES('path' = '{path}', 'format' = 'csv')")
    assert "not a location" in message
    assert "hunter" not in message


def test_a_download_is_whole_or_broken_off(shop_server):
    rows = parsed(download(shop_server, NUMBERS).body.decode())
    assert sorted(int(n) for n, _ in rows[1:]) == list(range(NUMBER_COUNT))
    with pytest.raises(IncompleteRead):
        download(shop_server, FAILING_LATE)
    for query, options, cause in [
        ("SELECT nope", "", b"nope"),
        ("SELECT 1", "databse=x", b"databse"),
        ("CREATE DATABASE made", "", b"was not run"),
    ]:
        reply = download(shop_server, query, options)
        assert (reply.status, cause in reply.body) == (400, True)
    assert ("made",) not in shop_server.client()("SHOW DATABASES")
    assert Protocol(shop_server.http_port).request("GET", "/api/export").status == 405


@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_download_that_is_not_read_ends_its_query(shop_server, hangs_up):
    sql = shop_server.client()
    with closing(Protocol(shop_server.http_port).connection) as connection:
        options = "" if hangs_up else "?net_write_timeout=2"
        connection.request(
            "POST", f"/api/export{options}", f"SELECT b.label FROM ({NUMBERS}) a CROSS JOIN ({NUMBERS}) b"
        )
        response = connection.getresponse()
        assert response.read(5) == b"label"
        assert "CROSS JOIN" in sql.text("SHOW PROCESSLIST")
        if hangs_up:
            response.close()
            connection.close()
        wait_until(lambda: "CROSS JOIN" not in sql.text("SHOW PROCESSLIST"), "the query to end", 30)


@pytest.mark.parametrize(("storage", "compression"), [("local", "snappy"), ("s3", "zstd")])
def test_parquet_files_hold_every_type(shop_server, services, tmp_path, storage, compression):
    store = Store.s3(services.address("s3")) if storage == "s3" else Store.local(tmp_path)
    target = call(store.url(f"{store.root}/out/"), "parquet", store.for_hydrofoil, {"compression": compression})
    sql = shop_server.client()
    for _ in range(2):
        assert (
            sql.connection.cursor().execute(f"INSERT INTO {target} SELECT * FROM memory.shop.items WHERE id <> 2") == 2
        )
    written = pq.read_table(f"{store.root}/out", filesystem=store.filesystem).sort_by("id").to_pylist()
    first, _, last = pq.read_table(shop_server.directory / "lake/shop/items/0.parquet").to_pylist()
    assert written == [first, first, last, last]
    if storage == "s3":
        message = sql.error(f"INSERT INTO {target.replace(S3_SECRET_KEY, 'wrong-secret')} SELECT 1 AS n")
        assert "cannot write to s3://" in message
        assert "wrong-secret" not in message


def test_csv_files_read_back_as_they_were(shop_server, tmp_path):
    sql, values = shop_server.client(), [*AWKWARD, "=1+1", None]
    sql(f"INSERT INTO {call(tmp_path / 'part', 'csv', COMMAS, {'csv.include_header': 'true'})} {texts(sql, values)}")
    [file] = tmp_path.glob("part_*.csv")
    assert [text for _, text in parsed(file.read_bytes().decode())] == ["s", *values[:-1], "\\N"]
    assert sql(f"SELECT * FROM {call(file, 'csv', COMMAS, {'csv.skip_header': '1'})}") == list(enumerate(values))
    for value in ["a\tb", "a\nb", "\\N"]:
        assert "csv.enclose" in sql.error(f"INSERT INTO {call(f'{tmp_path}/plain/', 'csv')} {texts(sql, [value])}")
    sql(f"INSERT INTO {call(f'{tmp_path}/plain/', 'csv')} {texts(sql, ['a,b', None])}")
    assert [file.read_text() for file in (tmp_path / "plain").iterdir()] == ["0\ta,b\n1\t\\N\n"]


def test_files_are_cut_at_a_size_and_a_failure_leaves_none(shop_server, tmp_path):
    sql, small = shop_server.client(), {"target_max_file_size": "1000000"}
    assert "overflows" in sql.error(f"INSERT INTO {call(f'{tmp_path}/', 'csv', small)} {FAILING_LATE}")
    assert not list(tmp_path.iterdir())
    sql(f"INSERT INTO {call(f'{tmp_path}/many/', 'csv', small)} {NUMBERS}")
    files = list((tmp_path / "many").iterdir())
    assert len(files) > 2
    assert sorted(int(line.split()[0]) for file in files for line in file.read_text().splitlines()) == list(
        range(NUMBER_COUNT)
    )
    sql(f"INSERT INTO {call(f'{tmp_path}/one/', 'parquet', small, {'single': 'true'})} {NUMBERS}")
    assert [pq.read_table(file)["n"].to_pylist() for file in (tmp_path / "one").iterdir()] == [
        list(range(NUMBER_COUNT))
    ]
    sql(f"INSERT INTO {call(f'{tmp_path}/none/', 'parquet')} {NUMBERS} WHERE n < 0")
    assert pq.read_table(tmp_path / "none").to_pydict() == {"n": [], "label": []}


def test_what_cannot_be_written_is_refused_by_name(shop_server, tmp_path):
    sql, private = shop_server.client(), shop_server.data_dir
    (tmp_path / "link").symlink_to(private)
    for target, cause in [
        (call(f"{private}/", "csv"), "data directory"),
        (call(f"{tmp_path}/link/new/deeper/", "csv"), "data directory"),
        (call(f"{tmp_path}/new/../link/", "csv"), ".."),
        (call(f"{tmp_path}/*.csv", "csv"), "wildcard"),
        (call("hdfs://127.0.0.1:1/out/", "csv"), "HDFS"),
        (call(f"{tmp_path}/", "orc"), "parquet, csv"),
        (call(f"{tmp_path}/", "parquet", {"partition_by": "a"}), "partition_by"),
        (call(f"{tmp_path}/", "parquet"), "two columns are named"),
    ]:
        assert cause in sql.error(f"INSERT INTO {target} SELECT 1 AS a, 2 AS A")
    assert [file.name for file in tmp_path.iterdir()] == ["link"]
    assert not list(private.glob("*.csv"))
