"""Spark on the real metastore."""

import sys
from contextlib import contextmanager

import pytest
from pyspark.sql import SparkSession

from harness.server import Server, directory_catalog, metastore_catalog
from harness.tools import tool
from harness.waiting import LOOPBACK


@contextmanager
def spark_session(services, warehouse, database, overrides=None):
    """A session in a new database, whose folder is in `warehouse`."""
    settings = {
        "spark.driver.bindAddress": LOOPBACK,
        "spark.driver.host": LOOPBACK,
        "spark.driver.extraClassPath": f"{tool('spark-formats')}/*",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Duser.timezone=UTC",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.session.timeZone": "UTC",
        # Tables STORED AS PARQUET or ORC are then written by Hive's own SerDe.
        "spark.sql.hive.convertMetastoreParquet": "false",
        "spark.sql.hive.convertMetastoreOrc": "false",
        "spark.sql.warehouse.dir": warehouse.as_uri(),
        "spark.databricks.delta.snapshotPartitions": "1",
        "spark.hadoop.hive.metastore.uris": services.address("metastore"),
        "spark.hadoop.hive.exec.dynamic.partition.mode": "nonstrict",
        "spark.hadoop.hive.exec.scratchdir": str(warehouse.parent / "scratch"),
        "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension,"
        "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
        "spark.sql.catalog.iceberg": "org.apache.iceberg.spark.SparkCatalog",
        "spark.sql.catalog.iceberg.type": "hive",
        **(overrides or {}),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAVA_HOME", str(tool("java")))
        patch.setenv("SPARK_LOCAL_IP", LOOPBACK)
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        patch.delenv("SPARK_HOME", raising=False)
        session = SparkSession.builder.master("local[1]").config(map=settings).enableHiveSupport().getOrCreate()
    with session:
        session.sql(f"CREATE DATABASE {database} LOCATION '{warehouse / database}'")
        session.sql(f"USE {database}")
        yield session


@contextmanager
def client_of_warehouse(binary, services, warehouse, database):
    """A client in `lake`, the metastore's catalog. `files` is the same warehouse as a directory."""
    with Server(binary, warehouse.parent / "server") as server:
        sql = server.client()
        sql.create_catalog("files", directory_catalog(warehouse.as_uri()))
        sql.create_catalog("lake", metastore_catalog(services.address("metastore")))
        sql(f"USE lake.{database}")
        yield sql


def java_table(spark, table):
    """For what Iceberg's Java library can do and Spark's SQL cannot."""
    return spark._jvm.org.apache.iceberg.spark.Spark3Util.loadIcebergTable(spark._jsparkSession, table)
