"""Copies of `lineitem` from which Spark has deleted 1% of the rows, scattered over every file, in each delete form."""

import multiprocessing
import os
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

import copies
from harness.answers import open_duckdb
from harness.spark import directory_spark, java_table
from harness.tpch import TABLES, DemoLake

DELETED = "l_partkey % 100 = 0"
FORMS = {
    "positions": "Iceberg position deletes",
    "equality": "Iceberg equality deletes",
    "puffin": "Iceberg deletion vectors",
    "vectors": "Delta deletion vectors",
    "logs": "Hudi delete blocks",
}


def prepare(lake: DemoLake, form: str) -> None:
    """Makes the databases `FORM` and `FORM_before`."""
    copies.copy(lake, "plain")
    # A JVM keeps the class path that it started with.
    arguments = (copies.warehouse(lake) / form, partial(_build, lake, form))
    worker = multiprocessing.get_context("spawn").Process(target=copies.build_once, args=arguments)
    worker.start()
    worker.join()
    if worker.exitcode:
        raise RuntimeError(f"Spark could not write {FORMS[form]}")


def _build(lake: DemoLake, form: str) -> None:
    folder = copies.warehouse(lake) / form
    for other in set(TABLES) - {"lineitem"}:
        (folder / other).mkdir()
        copies.link(copies.plain_files(lake, other), folder / other)
    source, target = f"parquet.`{copies.copy(lake, 'plain') / 'lineitem'}`", folder / "lineitem"
    rows = f"AS SELECT * FROM {source}"
    with directory_spark(folder.parent, is_hudi=form == "logs") as spark:
        if form == "logs":
            table = "lineitem"
            properties = "type = 'mor', primaryKey = 'l_orderkey,l_linenumber'"
            spark.sql(f"CREATE TABLE {table} USING hudi TBLPROPERTIES ({properties}) LOCATION '{target}' {rows}")
        elif form == "vectors":
            table = f"delta.`{target}`"
            target.mkdir()
            copies.link(copies.plain_files(lake, "lineitem"), target)
            spark.sql(f"CONVERT TO DELTA parquet.`{target}` NO STATISTICS")
            spark.sql(f"ALTER TABLE {table} SET TBLPROPERTIES ('delta.enableDeletionVectors' = 'true')")
        else:
            table = f"iceberg.{form}.lineitem"
            properties = f"'write.delete.mode' = 'merge-on-read', 'format-version' = '{3 if form == 'puffin' else 2}'"
            spark.sql(f"CREATE TABLE {table} USING iceberg TBLPROPERTIES ({properties}) {rows} WHERE false")
            spark.sql(f"CALL iceberg.system.add_files('{form}.lineitem', '{source}')")
        before = folder.with_name(f"{form}_before")
        shutil.rmtree(before, ignore_errors=True)
        shutil.copytree(folder, before, copy_function=os.link)
        if form == "equality":
            _delete_by_key(spark, lake, table, target / "deleted-keys.parquet")
        else:
            spark.sql(f"DELETE FROM {table} WHERE {DELETED}")


def _delete_by_key(spark: Any, lake: DemoLake, table: str, file: Path) -> None:
    """Spark's SQL writes no equality deletes, so this goes through its Iceberg library."""
    files = [str(file) for file in copies.plain_files(lake, "lineitem")]
    keys = open_duckdb().read_parquet(files).filter(DELETED).select("l_orderkey, l_linenumber").to_arrow_table()
    iceberg = spark._jvm.org.apache.iceberg
    target = java_table(spark, table)
    ids = spark.sparkContext._gateway.new_array(spark._jvm.int, 2)
    ids[0], ids[1] = (target.schema().findField(name).fieldId() for name in keys.column_names)
    fields = (field.with_metadata({"PARQUET:field_id": str(id)}) for field, id in zip(keys.schema, ids, strict=True))
    pq.write_table(pa.table(keys.columns, pa.schema(fields)), file)
    entry = iceberg.FileMetadata.deleteFileBuilder(target.spec()).ofEqualityDeletes(ids).withPath(str(file))
    entry = entry.withFileSizeInBytes(file.stat().st_size).withRecordCount(len(keys))
    target.newRowDelta().addDeletes(entry.build()).commit()
