"""The TPC-H lake once in each format, as the databases of one warehouse. All but ORC share one set of data files."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.orc as orc
import pyarrow.parquet as pq
from pyiceberg.catalog.sql import SqlCatalog

from common import progress
from harness.metastore import Metastore
from harness.tpch import PARTITION_COLUMNS, TABLES, DemoLake

HUDI_INSTANT = "20240101000000000"


def warehouse(lake: DemoLake) -> Path:
    return lake.directory / "copies"


def build_once(folder: Path, build: Callable[[], object]) -> Path:
    """Starts again if an earlier run was interrupted."""
    marker = folder.with_name(f".{folder.name}.complete")
    if not marker.exists():
        progress(f"Writing {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        build()
        marker.touch()
    return folder


def copy(lake: DemoLake, form: str) -> Path:
    """The folder of the database `form`: plain, iceberg, delta, hudi or orc."""
    folder = warehouse(lake) / form

    def build() -> None:
        for table in TABLES:
            (folder / table).mkdir()
            if form == "plain":
                _write_plain(lake, table, folder / table)
            else:
                _WRITERS[form](plain_files(lake, table), folder / table)

    return build_once(folder, build)


def plain_files(lake: DemoLake, table: str) -> list[Path]:
    return sorted((copy(lake, "plain") / table).iterdir())


def table_schema(file: Path) -> pa.Schema:
    """With the types that every writer takes, and no field ids."""
    return pa.schema(
        (field.name, pa.string() if field.type == pa.string_view() else field.type) for field in pq.read_schema(file)
    )


def link(files: list[Path], folder: Path) -> list[Path]:
    for file in files:
        os.link(file, folder / file.name)
    return [folder / file.name for file in files]


def register(lake: DemoLake, metastore: Metastore, database: str, location: str, *, is_orc: bool = False) -> None:
    """Makes Hive tables of the folders in `location`."""
    metastore.create_database(database, location)
    for table in TABLES:
        schema = table_schema(plain_files(lake, table)[0])
        metastore.create_hive_table(database, table, f"{location}/{table}", schema, [])
        if is_orc:
            with metastore.client() as client:
                record, package = client.get_table(database, table), "org.apache.hadoop.hive.ql.io.orc"
                record.sd.inputFormat, record.sd.outputFormat = (
                    f"{package}.OrcInputFormat",
                    f"{package}.OrcOutputFormat",
                )
                record.sd.serdeInfo.serializationLib = f"{package}.OrcSerde"
                client.alter_table(database, table, record)


def _write_plain(lake: DemoLake, table: str, folder: Path) -> None:
    if table not in PARTITION_COLUMNS:
        link(lake.files(table), folder)
        return
    rows = ds.dataset(lake.folder(table), partitioning="hive").to_table()
    pq.write_table(rows, folder / "part-00000.parquet", row_group_size=1 << 17, store_schema=False)


def _write_iceberg(files: list[Path], folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        catalog = SqlCatalog("copies", uri=f"sqlite:///{scratch}/catalog", warehouse=folder.parent.as_uri())
        catalog.create_namespace("copies")
        table = catalog.create_table(("copies", folder.name), table_schema(files[0]), location=folder.as_uri())
        table.add_files([file.as_uri() for file in link(files, folder)])


def _write_delta(files: list[Path], folder: Path) -> None:
    link(files, folder)
    deltalake.convert_to_deltalake(folder)


def _write_hudi(files: list[Path], folder: Path) -> None:
    """A copy-on-write table of version 6 without meta columns, so that its base files can be the shared ones."""
    written = []
    for number, file in enumerate(files):
        name = f"00000000-0000-0000-0000-{number:012}-0_0-0-0_{HUDI_INSTANT}.parquet"
        os.link(file, folder / name)
        written.append({"path": name, "totalWriteBytes": file.stat().st_size})
    fields = [{"name": field.name, "type": ["null", _avro_type(field)]} for field in table_schema(files[0])]
    schema = json.dumps({"type": "record", "name": folder.name, "fields": fields})
    commit = {"partitionToWriteStats": {"": written}, "extraMetadata": {"schema": schema}}
    properties = {"table.name": folder.name, "table.version": "6", "populate.meta.fields": "false"}
    (folder / ".hoodie").mkdir()
    (folder / ".hoodie/hoodie.properties").write_text("".join(f"hoodie.{k}={v}\n" for k, v in properties.items()))
    (folder / f".hoodie/{HUDI_INSTANT}.commit").write_text(json.dumps(commit))
    (folder / ".hoodie_partition_metadata").write_text(f"commitTime={HUDI_INSTANT}\npartitionDepth=0\n")


def _avro_type(field: pa.Field) -> object:
    if pa.types.is_decimal(field.type):
        return {"type": "bytes", "logicalType": "decimal", "precision": field.type.precision, "scale": field.type.scale}
    date = {"type": "int", "logicalType": "date"}
    return {pa.int32(): "int", pa.int64(): "long", pa.string(): "string", pa.date32(): date}[field.type]


def _write_orc(files: list[Path], folder: Path) -> None:
    """With dictionaries as Hive's writer chooses them."""
    for file in files:
        rows = pq.read_table(file).cast(table_schema(file))
        orc.write_table(rows, folder / f"{file.stem}.orc", compression="snappy", dictionary_key_size_threshold=0.8)


_WRITERS = {"iceberg": _write_iceberg, "delta": _write_delta, "hudi": _write_hudi, "orc": _write_orc}
