"""What an object store does wrong gives a retry or an error that names the file, and never some of the rows."""

import json
import uuid
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

from front import Front, Response, first
from lakes import FORMATS
from sales import TOTALS, sales
from test_faults import assert_mentions

ALL = "SELECT * FROM sales"


@pytest.fixture
def s3(services):
    with Front(services.port("s3")) as front:
        yield front


@pytest.fixture
def attached(new_lake, s3, sql):
    def attached(format, rows=None, partition_by=("day",)):
        lake = new_lake(format, storage="s3")
        lake.create("sales", rows or sales(1, 2, 3), partition_by)
        lake.attach(sql, overrides={"aws.s3.endpoint": s3.address})
        return lake

    return attached


def is_last_day(request):
    return request.method == "GET" and "2024-01-03/" in request.path


def faults(s3):
    return {
        "SlowDown": lambda request: Response.s3_error(503, "SlowDown"),
        "429": lambda request: Response(429),
        "cut": lambda request: replace(s3.forward(request), is_cut_short=True),
    }


@pytest.mark.parametrize("format", FORMATS)
def test_every_request_may_be_throttled_or_cut_short_once(attached, s3, sql, format):
    lake = attached(format)
    for number, fault in enumerate(faults(s3).values()):
        struck = set()

        def once_each(request, fault=fault, struck=struck):
            target = (request.path, request.query_text)
            if target not in struck:
                struck.add(target)
                return fault(request)

        lake.tables["sales"].append(sales(4 + number))
        s3.fault = once_each
        lake.check(sql, ALL)
        assert any(f"2024-01-0{4 + number}/" in path for path, _ in struck)


@pytest.mark.parametrize("kind", ["SlowDown", "429", "cut"])
def test_a_lasting_fault_in_one_file_fails_the_statement_and_leaves_no_trace(attached, s3, sql, kind):
    lake = attached("iceberg")
    s3.fault = lambda request: faults(s3)[kind](request) if is_last_day(request) else None
    assert_mentions(sql.error(ALL), "2024-01-03", *([] if kind == "cut" else [kind, "throttling"]))
    s3.fault = lambda request: None
    lake.check(sql, ALL)


def test_a_redirect_is_not_followed(attached, services, s3, sql):
    attached("iceberg")
    with Front(services.port("s3")) as elsewhere:
        moved = Response(307, headers={"location": f"{elsewhere.address}/moved"})
        s3.fault = lambda request: moved if is_last_day(request) else None
        message = sql.error(ALL)
        assert elsewhere.exchanges == []
    assert_mentions(message, "2024-01-03", "307", "aws.s3.endpoint")


def data_file(lake, request):
    return lake.store.filesystem, request.path.lstrip("/").replace("%3D", "=")


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_deleted_or_truncated_in_a_scan_is_named(attached, s3, sql, format):
    lake, saved = attached(format), {}

    def truncate(request):
        if is_last_day(request):
            filesystem, path = data_file(lake, request)
            saved[path] = filesystem.open_input_file(path).read()
            with filesystem.open_output_stream(path) as file:
                file.write(saved[path][:-100])
            return s3.forward(request)

    def delete(request):
        if is_last_day(request):
            filesystem, path = data_file(lake, request)
            filesystem.delete_file(path)
            return s3.forward(request)

    s3.fault = first(1, truncate)
    assert_mentions(sql.error(ALL), "2024-01-03")
    assert_mentions(sql.error(ALL), "2024-01-03")
    [(path, content)] = saved.items()
    with lake.store.filesystem.open_output_stream(path) as file:
        file.write(content)
    s3.fault = first(1, delete)
    assert_mentions(sql.error(ALL), "2024-01-03", "does not exist")


@pytest.mark.parametrize("is_in_mid_body", [False, True])
def test_a_hive_file_overwritten_in_a_scan_is_not_mixed_with_the_old_one(attached, s3, sql, is_in_mid_body):
    def numbers(start):
        return pa.table({"n": range(start, start + 300_000)})

    lake = attached("hive", numbers(0), [])
    sql("DESCRIBE sales")

    def overwrite(request):
        if request.path.endswith("000000_0"):
            old = replace(s3.forward(request), is_cut_short=True)
            lake.tables["sales"].overwrite(numbers(1))
            return old if is_in_mid_body else s3.forward(request)

    s3.fault = first(1, overwrite)
    assert_mentions(sql.error("SELECT sum(n) FROM sales"), "000000_0", "changed", "again")
    lake.check(sql, "SELECT sum(n) FROM sales")


def write_actions(path, *actions):
    path.write_text("".join(f"{json.dumps(action)}\n" for action in actions))


@pytest.mark.parametrize("place", ["sidecar", "data file", "deletion vector"])
def test_a_delta_log_cannot_make_the_server_fetch_a_url(new_lake, s3, sql, place):
    lake = new_lake("deltalake")
    log = Path(lake.create("sales", sales()).path) / "_delta_log"
    created = [json.loads(line) for line in (log / f"{0:020}.json").read_text().splitlines()]
    [metadata] = [action for action in created if "metaData" in action]
    features = {f"{side}Features": ["v2Checkpoint", "deletionVectors"] for side in ["reader", "writer"]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7} | features}
    url = f"{s3.address}/fetched.parquet?X-Amz-Signature=hush"
    file = {"path": url, "modificationTime": 0}
    add = file | {"size": 9, "partitionValues": {}, "dataChange": True}
    vector = {"storageType": "p", "pathOrInlineDv": url, "offset": 1, "sizeInBytes": 9, "cardinality": 1}
    commit = {"data file": [{"add": add}], "deletion vector": [{"add": add | {"path": "a", "deletionVector": vector}}]}
    write_actions(log / f"{1:020}.json", protocol, *commit.get(place, []))
    if place == "sidecar":
        actions = [{"checkpointMetadata": {"version": 1}}, protocol, metadata, {"sidecar": file | {"sizeInBytes": 9}}]
        write_actions(log / f"{1:020}.checkpoint.{uuid.uuid4()}.json", *actions)
    lake.attach(sql)
    s3.fault = lambda request: Response(404)
    message = sql.error(TOTALS)
    assert s3.exchanges == []
    assert_mentions(message, "sales", "http://")
    assert "hush" not in message
