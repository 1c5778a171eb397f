"""Spark on loopback, with the libraries of the table formats. A JVM keeps the class path that it started with."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from pyspark.sql import SparkSession

from harness.tools import tool
from harness.waiting import LOOPBACK


def delta_and_iceberg() -> dict[str, str]:
    """The caller gives the catalog `iceberg` its type."""
    return {
        "spark.driver.extraClassPath": f"{tool('spark-formats')}/*",
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.catalog.iceberg": "org.apache.iceberg.spark.SparkCatalog",
        "spark.databricks.delta.snapshotPartitions": "1",
    }


def hudi() -> dict[str, str]:
    return {
        "spark.driver.extraClassPath": f"{tool('hudi')}/*",
        "spark.serializer": "org.apache.spark.serializer.KryoSerializer",
        "spark.sql.extensions": "org.apache.spark.sql.hudi.HoodieSparkSessionExtension",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.hudi.catalog.HoodieCatalog",
        # It would listen on every address.
        "hoodie.embed.timeline.server": "false",
        "hoodie.write.markers.type": "DIRECT",
        "hoodie.metadata.enable": "false",
    }


def start_spark(settings: Mapping[str, str]) -> SparkSession:
    local: dict[str, Any] = {
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.host": LOOPBACK,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
    }
    environment = {"JAVA_HOME": str(tool("java")), "SPARK_LOCAL_IP": LOOPBACK, "PYSPARK_PYTHON": sys.executable}
    with mock.patch.dict(os.environ, environment):
        os.environ.pop("SPARK_HOME", None)
        return SparkSession.builder.config(map={**local, **settings}).getOrCreate()


def directory_spark(warehouse: Path, *, is_hudi: bool) -> SparkSession:
    """On all cores and without a metastore, for the large tables of the benchmarks."""
    settings = {
        "spark.master": "local[*]",
        "spark.driver.memory": "4g",
        "spark.sql.shuffle.partitions": "4",
        "spark.sql.warehouse.dir": (warehouse / ".spark").as_uri(),
        "spark.sql.catalog.iceberg.type": "hadoop",
        "spark.sql.catalog.iceberg.warehouse": warehouse.as_uri(),
        "hoodie.parquet.compression.codec": "snappy",
    }
    return start_spark(settings | (hudi() if is_hudi else delta_and_iceberg()))


def java_table(spark: Any, table: str) -> Any:
    """For what Iceberg's Java library can do and Spark's SQL cannot."""
    return spark._jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(spark._jsparkSession, table)
