"""Spark on the real metastore."""

from contextlib import contextmanager

from harness.server import Server, directory_catalog, metastore_catalog
from harness.spark import delta_and_iceberg, start_spark


@contextmanager
def spark_session(services, warehouse, database, overrides=None):
    """A session in a new database, whose folder is in `warehouse`."""
    settings = {
        **delta_and_iceberg(),
        "spark.master": "local[1]",
        "spark.sql.catalogImplementation": "hive",
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Duser.timezone=UTC",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.session.timeZone": "UTC",
        # Tables STORED AS PARQUET or ORC are then written by Hive's own SerDe.
        "spark.sql.hive.convertMetastoreParquet": "false",
        "spark.sql.hive.convertMetastoreOrc": "false",
        "spark.sql.warehouse.dir": warehouse.as_uri(),
        "spark.hadoop.hive.metastore.uris": services.address("metastore"),
        "spark.hadoop.hive.exec.dynamic.partition.mode": "nonstrict",
        "spark.hadoop.hive.exec.scratchdir": str(warehouse.parent / "scratch"),
        "spark.sql.catalog.iceberg.type": "hive",
        **(overrides or {}),
    }
    with start_spark(settings) as session:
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
