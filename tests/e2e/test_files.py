"""FILES(), over what pyarrow and Python's own csv and json modules write."""

import bz2
import csv
import gzip
import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from harness.server import Server
from harness.services import S3_SECRET_KEY
from harness.waiting import wait_until
from lakes import Store

COMMAS = {"csv.column_separator": ",", "csv.enclose": '"'}
FILL = {"fill_mismatch_column_with": "null"}


def call(path, format, *more):
    properties = {"path": str(path), "format": format} | {key: value for part in more for key, value in part.items()}
    pairs = (f"{json.dumps(key)} = {json.dumps(value)}" for key, value in properties.items())
    return f"FILES({', '.join(pairs)})"


@pytest.fixture
def over(tmp_path):
    """Writes one file, and returns the call that reads it."""

    def over(name, content, *more):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return call(tmp_path / name, name.split(".")[1], *more)

    return over


def types(sql, files):
    return [(name, kind.lower()) for name, kind, *_ in sql(f"DESC {files}")]


@pytest.mark.parametrize(("format", "storage"), [("parquet", "s3"), ("orc", "local")])
def test_wildcards_merge_columns_and_take_more_from_the_path(sql, services, tmp_path, format, storage):
    store = Store.s3(services.address("s3")) if storage == "s3" else Store.local(tmp_path / "lake")
    for folder, rows in {
        "year=2023/city=a%2Fb": {"id": pa.array([1, 2], "int32")},
        "year=2024/city=c": {"ID": [2**40], "name": ["x"]},
        "year=1999/city=d": {"id": ["not matched"]},
    }.items():
        store.filesystem.create_dir(f"{store.root}/{folder}")
        with store.filesystem.open_output_stream(f"{store.root}/{folder}/part-0") as file:
            (pq if format == "parquet" else orc).write_table(pa.table(rows), file)
        with store.filesystem.open_output_stream(f"{store.root}/{folder}/_SUCCESS") as file:
            file.write(b"done")

    def files(pattern, *more, format=format):
        return call(store.url(f"{store.root}/{pattern}"), format, store.for_hydrofoil, *more)

    both = files("year=20[0-9]?/*/*", FILL, {"columns_from_path": "city, year"})
    assert sql(f"SELECT * FROM {both} ORDER BY id") == [
        (1, None, "a/b", "2023"),
        (2, None, "a/b", "2023"),
        (2**40, "x", "c", "2024"),
    ]
    assert types(sql, both)[0] == ("id", "bigint")
    assert sql.scan_counter(f"SELECT id FROM {both} WHERE city = 'c'", "files_read") == 1
    one = files("year=2024/city=c/part-0")
    assert sql(f"SELECT a.city, b.label FROM {both} a JOIN {one} b (n, label) ON a.id = b.n") == [("c", "x")]
    first = files("year={2023,2024}/*/*", {"auto_detect_sample_files": "1"})
    assert types(sql, first) == [("id", "int")]
    assert "cannot be read as" in sql.error(f"SELECT * FROM {first}")

    assert "fill_mismatch_column_with" in sql.error(f"SELECT * FROM {files('year=20*/*/*')}")
    assert "rewrite the files with one type" in sql.error(f"SELECT * FROM {files('*/*/*', FILL)}")
    assert "end it with /*" in sql.error(f"SELECT * FROM {files('year=2024')}")
    assert "no folder named day=" in sql.error(f"DESC {files('year=2024/*/*', {'columns_from_path': 'day'})}")
    other = "orc" if format == "parquet" else "parquet"
    assert 'correct "format"' in sql.error(f"DESC {files('year=2024/*/*', format=other)}")


def test_csv_is_read_as_it_was_written(sql, over):
    generator = random.Random(1)
    pieces = [*'ab ,"\né', "\r\n", "x" * 200]
    rows = [(n, n / 4, n % 2 == 0, "".join(generator.choices(pieces, k=n % 12)), f"{n:07}") for n in range(40_000)]
    text = io.StringIO()
    csv.writer(text).writerows([("a title",), ("id", "size", "flag", "note", "code"), *rows])
    content, options = text.getvalue().encode("utf-8-sig"), COMMAS | {"csv.skip_header": "2"}
    files = over("a.csv", content, options)
    assert types(sql, files)[:3] == [("$1", "bigint"), ("$2", "double"), ("$3", "boolean")]
    assert sql.scan_counter(f"SELECT $1 FROM {files}", "row_groups_read") == 2
    assert sql(f"SELECT * FROM {files} ORDER BY $1") == rows
    assert sql(f"SELECT $4 FROM {over('a.csv.gz', gzip.compress(content, 1), options)} WHERE $1 = 39999") == [
        (rows[-1][3],)
    ]


def test_csv_options_and_nulls(sql, over):
    assert sql("SELECT * FROM " + over("a.csv", "1\t\\N\t\n\t\tx\n")) == [(1, None, ""), (None, "", "x")]
    hive = {"csv.column_separator": r"\x01", "auto_detect_types": "false"}
    assert sql("SELECT * FROM " + over("b.csv.bz2", bz2.compress(b"1\x012.50\n"), hive)) == [("1", "2.50")]
    loose = {"csv.column_separator": "||", "csv.escape": "\\", "csv.trim_space": "true", "csv.enclose": ""}
    assert sql("SELECT * FROM " + over("c.csv", ' a\\||b || "c" \nd\n', loose, FILL)) == [("a||b", '"c"'), ("d", None)]


def test_json_is_read_in_lines_or_as_an_array(sql, over):
    objects = [
        {"id": 1, "size": 1, "tags": [], "at": {"City": "é\n"}, "mixed": 1},
        {"size": 2.5, "id": 2**63 - 1, "tags": [1, None], "at": {"zip": 7}, "mixed": {"a": [1]}, "late": True},
    ]
    for text in ["\n\n".join(map(json.dumps, objects)), json.dumps(objects, indent=2, ensure_ascii=False)]:
        files = over("a.json", text)
        assert sql(f"SELECT id, size, tags, at.city, at.zip, mixed, late FROM {files} ORDER BY id") == [
            (1, 1.0, "[]", "é\n", None, "1", None),
            (2**63 - 1, 2.5, "[1,null]", None, 7, '{"a":[1]}', 1),
        ]


@pytest.mark.parametrize(
    ("name", "content", "options", "named"),
    [
        ("a.csv", "1,a\n2,b\n", {}, '"csv.column_separator" = ","'),
        ("a.csv", "1;a\n2;b\n", COMMAS, '"csv.column_separator" = ";"'),
        ("a.csv", "1;a\n2;b,c\n", COMMAS, '"csv.column_separator" = ";"'),
        ("a.csv", "id\n1\n2\n", {}, "line 1: `id` is not a number"),
        ("a.csv", '1\n"1,234.5"\n2\n', COMMAS, "line 2: `1,234.5` is not a number"),
        ("a.csv", '1\t"a"\n', {}, "csv.enclose"),
        ("a.csv", "Report\n1,a\n", COMMAS, "line 2: the number of fields is 2 here and 1"),
        ("a.csv", '1,"a\n2,b\n', COMMAS, "line 1: a quote is never closed"),
        ("a.csv", "1,a\n2,é\n".encode("latin-1"), COMMAS, "line 2: it is not UTF-8"),
        ("a.csv", "1,a\n".encode("utf-16"), COMMAS, "line 1: it is not UTF-8"),
        ("a.csv", "1\n1.5\n", {"auto_detect_sample_rows": "1"}, "line 2: `1.5` in $1"),
        ("a.csv", "", {}, "is empty"),
        ("a.csv", "id\n", {"csv.skip_header": "1"}, "no row"),
        ("a.csv", "1\n", {"csv.row_delimiter": ";"}, "csv.row_delimiter"),
        ("a.csv", "1\n", {"list_files_only": "true"}, "list_files_only"),
        ("a.csv.gz", gzip.compress(b"1\n" * 99)[:-9], {}, "damaged"),
        ("a.json", '{"a": 1}\n{"a": 1.5}', {"auto_detect_sample_rows": "1"}, "line 2: `$.a`"),
        ("a.json", '{"a": {"b": 1}}\n{"a": {"c": 1}}', {"auto_detect_sample_rows": "1"}, "line 2: `$.a.c`"),
        ("a.json", '{"a": 1}\n{"a": 1,}', {}, "line 2: it is not valid JSON"),
        ("a.json", '[{"a": 1},\n{"a": 2}', {}, "never closed"),
        ("a.json", '{"a": 1, "A": 2}', {}, "differ only in case"),
        ("a.json", "{}", COMMAS, "csv.column_separator"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_text_that_cannot_be_read_exactly_names_the_cause(shared_sql, over, name, content, options, named):
    assert named in shared_sql.error(f"SELECT * FROM {over(name, content, options)}")


@pytest.fixture(scope="module")
def shared_sql(binary, tmp_path_factory):
    with Server(binary, tmp_path_factory.mktemp("files")) as server:
        yield server.client()
    assert "panicked" not in server.log()


def test_each_statement_sees_the_files_as_they_are(sql, over):
    for content, expected in [("1\n", [(1,)]), ("2\n3\n", [(2,), (3,)]), ("a\tb\n", [("a", "b")])]:
        assert sql(f"SELECT * FROM {over('a.csv', content)}") == expected


def test_secrets_are_shown_nowhere(server, sql, services):
    store = Store.s3(services.address("s3"))
    with store.filesystem.open_output_stream(f"{store.root}/a") as file:
        file.write(b"7\n")
    files = call(store.url(f"{store.root}/a"), "csv", store.for_hydrofoil)
    sql("CREATE DATABASE db")
    named_by_its_text = f"SELECT (SELECT max($1) FROM {files})"
    assert sql(named_by_its_text) == [(7,)]
    shown = [
        str(sql.records(named_by_its_text)),
        sql.text(f"EXPLAIN ANALYZE {named_by_its_text}"),
        sql.error(f"SELECT * FROM {files.replace('/a', '/missing')}"),
        sql.error(f"SELECT * FROM {files.replace(S3_SECRET_KEY, S3_SECRET_KEY + 'x')}"),
        sql.error(f"SELECT * FROM {files.replace('secret_key', 'secret')}"),
        sql.error("SELECT * FROM " + files.replace(json.dumps(S3_SECRET_KEY), f"`{S3_SECRET_KEY}`")),
        sql.error(f"SELECT 1 = ANY (SELECT * FROM {files}) COLLATE x"),
    ]
    for kind in ["VIEW db.v", "MATERIALIZED VIEW db.v REFRESH DEFERRED MANUAL"]:
        shown.append(sql.error(f"CREATE {kind} AS SELECT * FROM {files}"))
        assert "a view cannot read FILES()" in shown[-1]
    assert sql("SHOW TABLES FROM db") == []

    with ThreadPoolExecutor() as pool:
        slow = pool.submit(server.client(), f"SELECT sleep(2) FROM {files}")
        wait_until(lambda: shown.append(sql.text("SHOW FULL PROCESSLIST")) or "FILES" in shown[-1], "the query")
        slow.result()
    assert not [text for text in [*shown, server.log()] if S3_SECRET_KEY in text]


def test_the_data_directory_is_not_read(server, sql, tmp_path):
    (server.data_dir / "note").write_text("1\n")
    (tmp_path / "link").symlink_to(server.data_dir / "note")
    assert "data directory" in sql.error(f"SELECT * FROM {call(tmp_path / 'link', 'csv')}")
