"""Spark with Hudi. It has a process of its own, since a JVM keeps the class path that it started with."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager

from pyspark.sql import SparkSession

from harness.spark import hudi
from spark_session import spark_session

_open_in_worker = ExitStack()


@contextmanager
def hudi_spark(services, warehouse, database):
    """A function that runs a statement in a new database, and returns its rows."""
    settings = {
        **hudi(),
        # Lists may then hold NULL.
        "spark.hadoop.parquet.avro.write-old-list-structure": "false",
        # Changes then stay in logs.
        "hoodie.compact.inline": "false",
        "hoodie.parquet.small.file.limit": "0",
        "hoodie.datasource.hive_sync.metastore.uris": services.address("metastore"),
    }
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        worker.submit(_start, services, warehouse, database, settings).result()
        try:
            yield lambda statement: worker.submit(_run, statement).result()
        finally:
            worker.submit(_stop).result()


def _start(*arguments):
    _open_in_worker.enter_context(spark_session(*arguments))


def _stop():
    _open_in_worker.close()


def _run(statement):
    try:
        return [tuple(row) for row in SparkSession.active().sql(statement).collect()]
    except Exception as error:
        # Spark's errors hold Java objects, which cannot leave the process.
        raise RuntimeError(f"{statement}\n{error}") from None
