"""A query on one partition of a table with many, each of ten small files. Every call reads another partition."""

import json
import random
import statistics
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake.transaction import AddAction, RemoveAction
from hive_metastore.ttypes import Partition, StorageDescriptor
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record

from common import Run, new_server, new_services, open_trino, option_parser, print_table, progress, timed
from copies import build_once
from harness.answers import assert_same_rows
from harness.metastore import Metastore
from harness.server import metastore_catalog

FILES_PER_PARTITION = 10
ROWS_PER_FILE = 100
PARTITIONS_PER_COMMIT = 100
SMALL_TABLE_PARTITIONS = 100
SCHEMA = pa.schema([("amount", pa.int64()), ("shop", pa.string())])
TABLES = {"hive": "Hive, string key", "hive_int": "Hive, integer key", "iceberg": "Iceberg", "delta": "Delta"}


def main() -> None:
    parser = option_parser(__doc__, ["hydrofoil", "trino"])
    parser.add_argument("--partitions", type=int, default=10_000, help="of the large table")
    parser.add_argument("--calls", type=int, default=50, help="timed calls, after as many untimed")
    options = parser.parse_args()
    sizes = [SMALL_TABLE_PARTITIONS, options.partitions]
    rows = {(table, size): [name, f"{size:,}"] for table, name in TABLES.items() for size in sizes}
    header = ["Table", "Partitions"]
    with new_services(options) as services:
        metastore = Metastore(services.address("metastore"))
        for size in sizes:
            folder = options.data.resolve() / f"partitions-{size}"
            register(metastore, f"p{size}", build_once(folder, partial(write_tables, folder, size)), size)
        for table, size in rows if "hydrofoil" in options.engines else []:
            with new_server(options) as server:
                server.client().create_catalog("lake", metastore_catalog(metastore.address))
                before = server.memory_bytes("RssAnon")
                seconds = measure(server.client(database=f"lake.p{size}"), table, size, options.calls)
                median = statistics.median(seconds[options.calls :])
                rows[table, size] += [
                    f"{seconds[0] * 1e3:.1f}",
                    f"{median * 1e3:.1f}",
                    f"{(server.memory_bytes('RssAnon') - before) >> 20}",
                ]
        header += ["First, ms", "Median, ms", "Memory added, MiB"] * ("hydrofoil" in options.engines)
        for table, size in rows if "trino" in options.engines else []:
            seconds = measure(open_trino(services, f"p{size}"), table, size, options.calls)
            rows[table, size].append(f"{statistics.median(seconds[options.calls :]) * 1e3:.0f}")
        header += ["Trino, median, ms"] * ("trino" in options.engines)
    print_table(header, rows.values())


def measure(run: Run, table: str, partitions: int, calls: int) -> list[float]:
    seconds = []
    for shop in random.Random(0).choices(range(partitions), k=2 * calls):
        value = shop if table == "hive_int" else f"'{shop_name(shop)}'"
        elapsed, rows = timed(run, query := f"SELECT count(*), sum(amount) FROM {table} WHERE shop = {value}")
        count = FILES_PER_PARTITION * ROWS_PER_FILE
        assert_same_rows(rows, [(count, count * shop)], query)
        seconds.append(elapsed)
    progress(f"{table}, {partitions} partitions: {statistics.median(seconds) * 1e3:.1f} ms")
    return seconds


def shop_name(shop: int) -> str:
    return f"s{shop:05}"


def shop_number(shop: int) -> str:
    return str(shop)


def batches(partitions: int) -> list[Sequence[int]]:
    return [range(partitions)[at : at + PARTITIONS_PER_COMMIT] for at in range(0, partitions, PARTITIONS_PER_COMMIT)]


def write_tables(folder: Path, partitions: int) -> None:
    """The files lie in the Delta table's folder, and the other tables name the same ones."""
    files: dict[int, list[Path]] = {}
    for shop in range(partitions):
        home, content = folder / "delta" / f"shop={shop_name(shop)}", pa.BufferOutputStream()
        home.mkdir(parents=True)
        pq.write_table(pa.table({"amount": [shop] * ROWS_PER_FILE}), content)
        files[shop], data = [home / f"{number}.parquet" for number in range(FILES_PER_PARTITION)], content.getvalue()
        for file in files[shop]:
            file.write_bytes(data)

    delta = deltalake.DeltaTable.create(folder / "delta", SCHEMA, partition_by="shop")
    statistics = json.dumps({"numRecords": ROWS_PER_FILE})
    actions: list[AddAction | RemoveAction] = [
        AddAction(
            f"{file.parent.name}/{file.name}", file.stat().st_size, {"shop": shop_name(shop)}, 0, True, statistics
        )
        for shop in files
        for file in files[shop]
    ]
    delta.create_write_transaction(actions, "append", delta.schema(), ["shop"])
    deltalake.DeltaTable(folder / "delta").create_checkpoint()

    with tempfile.TemporaryDirectory() as scratch:
        catalog = SqlCatalog("many", uri=f"sqlite:///{scratch}/catalog", warehouse=folder.as_uri())
        catalog.create_namespace("many")
        iceberg = catalog.create_table("many.iceberg", SCHEMA, location=(folder / "iceberg").as_uri())
        iceberg.update_spec().add_identity("shop").commit()
        mapping = iceberg.schema().name_mapping.model_dump_json()
        iceberg.transaction().set_properties({"schema.name-mapping.default": mapping}).commit_transaction()
        for shops in batches(partitions):
            with iceberg.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
                for shop, file in [(each, file) for each in shops for file in files[each]]:
                    entry = DataFile.from_args(
                        content=DataFileContent.DATA,
                        file_path=f"file://{file}",
                        file_format=FileFormat.PARQUET,
                        partition=Record(shop_name(shop)),
                        record_count=ROWS_PER_FILE,
                        file_size_in_bytes=file.stat().st_size,
                    )
                    entry.spec_id = iceberg.spec().spec_id
                    append.append_data_file(entry)


def register(metastore: Metastore, database: str, folder: Path, partitions: int) -> None:
    progress(f"Registering {partitions} partitions")
    metastore.create_database(database, folder.as_uri())
    metastore.create_delta_table(database, "delta", (folder / "delta").as_uri())
    metadata = max((folder / "iceberg").glob("metadata/*.metadata.json"))
    metastore.iceberg({}).register_table((database, "iceberg"), metadata.as_uri())
    for table, key_type, value in [("hive", pa.string(), shop_name), ("hive_int", pa.int32(), shop_number)]:
        schema = SCHEMA.set(1, pa.field("shop", key_type))
        metastore.create_hive_table(database, table, (folder / table).as_uri(), schema, ["shop"])
        with metastore.client() as client:
            storage = vars(client.get_table(database, table).sd)
            for shops in batches(partitions):
                places = ({**storage, "location": f"file://{folder}/delta/shop={shop_name(shop)}"} for shop in shops)
                client.add_partitions(
                    [
                        Partition([value(shop)], database, table, sd=StorageDescriptor(**place), parameters={})
                        for shop, place in zip(shops, places, strict=True)
                    ]
                )


if __name__ == "__main__":
    main()
