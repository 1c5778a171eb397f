"""Registers tables in a Hive Metastore through Thrift, in the forms that Hive and Spark give them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any
from urllib.parse import urlparse

import pyarrow as pa
from hive_metastore import ThriftHiveMetastore
from hive_metastore.ttypes import Database, FieldSchema, GetTableRequest, Partition, SerDeInfo, StorageDescriptor, Table
from pyiceberg.catalog.hive import HiveCatalog
from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.transport.TSocket import TSocket
from thrift.transport.TTransport import TBufferedTransport

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_HIVE_TYPES = {
    pa.bool_(): "boolean",
    pa.int8(): "tinyint",
    pa.int16(): "smallint",
    pa.int32(): "int",
    pa.int64(): "bigint",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.string(): "string",
    pa.string_view(): "string",
    pa.binary(): "binary",
    pa.date32(): "date",
}


def _get_table(client: Any, dbname: str, tbl_name: str) -> Any:
    return client.get_table_req(GetTableRequest(dbname, tbl_name)).table


# Hive 4.0.1 dropped this method, which pyiceberg still calls.
ThriftHiveMetastore.Client.get_table = _get_table


class Metastore:
    def __init__(self, address: str) -> None:
        self.address = address

    @contextmanager
    def client(self) -> Iterator[Any]:
        url = urlparse(self.address)
        with closing(TBufferedTransport(TSocket(url.hostname, url.port))) as transport:
            transport.open()
            yield ThriftHiveMetastore.Client(TBinaryProtocol(transport))

    def iceberg(self, properties: Mapping[str, str]) -> HiveCatalog:
        return HiveCatalog("metastore", uri=self.address, **{"hive.hive2-compatible": "true", **properties})

    def create_database(self, name: str, location: str) -> None:
        with self.client() as client:
            client.create_database(Database(name=name, locationUri=location))

    def create_hive_table(
        self, database: str, name: str, location: str, schema: pa.Schema, partition_by: Sequence[str]
    ) -> None:
        keys = [hive_column(schema.field(key)) for key in partition_by]
        columns = [hive_column(field) for field in schema if field.name not in partition_by]
        package = "org.apache.hadoop.hive.ql.io.parquet"
        storage = StorageDescriptor(
            cols=columns,
            location=location,
            inputFormat=f"{package}.MapredParquetInputFormat",
            outputFormat=f"{package}.MapredParquetOutputFormat",
            serdeInfo=SerDeInfo(serializationLib=f"{package}.serde.ParquetHiveSerDe", parameters={}),
        )
        self._create_table(database, name, storage, keys, {})

    def create_delta_table(self, database: str, name: str, location: str) -> None:
        """Spark gives it a placeholder schema, and keeps the location among the SerDe's parameters."""
        storage = StorageDescriptor(
            cols=[FieldSchema("col", "array<string>")],
            location=f"{location}-__PLACEHOLDER__",
            inputFormat="org.apache.hadoop.mapred.SequenceFileInputFormat",
            outputFormat="org.apache.hadoop.hive.ql.io.HiveSequenceFileOutputFormat",
            serdeInfo=SerDeInfo(
                serializationLib="org.apache.hadoop.hive.serde2.lazy.LazySimpleSerDe", parameters={"path": location}
            ),
        )
        self._create_table(database, name, storage, [], {"spark.sql.sources.provider": "delta"})

    def add_partition(self, database: str, table: str, values: Sequence[str], location: str) -> None:
        with self.client() as client:
            storage = client.get_table(database, table).sd
            storage.location = location
            client.add_partition(Partition(list(values), database, table, sd=storage, parameters={}))

    def _create_table(
        self, database: str, name: str, storage: Any, keys: list[Any], parameters: Mapping[str, str]
    ) -> None:
        parameters = {"EXTERNAL": "TRUE", **parameters}
        table = Table(name, database, sd=storage, partitionKeys=keys, parameters=parameters, tableType="EXTERNAL_TABLE")
        with self.client() as client:
            client.create_table(table)


def hive_column(field: pa.Field) -> Any:
    return FieldSchema(field.name.lower(), _hive_type(field.type))


def _hive_type(arrow: pa.DataType) -> str:
    if pa.types.is_decimal(arrow):
        return f"decimal({arrow.precision},{arrow.scale})"
    if pa.types.is_timestamp(arrow):
        return "timestamp"
    if pa.types.is_list(arrow):
        return f"array<{_hive_type(arrow.value_type)}>"
    if pa.types.is_map(arrow):
        return f"map<{_hive_type(arrow.key_type)},{_hive_type(arrow.item_type)}>"
    if pa.types.is_struct(arrow):
        fields = ",".join(f"{field.name.lower()}:{_hive_type(field.type)}" for field in arrow)
        return f"struct<{fields}>"
    return _HIVE_TYPES[arrow]
