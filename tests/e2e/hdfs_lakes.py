"""Lakes on HDFS. Writers fill a local folder, and `sync` copies it to the same path in the cluster."""

from dataclasses import dataclass
from types import SimpleNamespace

import deltalake
import pyarrow.fs
from pyiceberg.io.pyarrow import PyArrowFileIO

from harness.hadoop import Hdfs
from lakes import Store


class LocalFileIO(PyArrowFileIO):
    def _initialize_fs(self, scheme, netloc=None):
        return super()._initialize_fs("file")


@dataclass
class HdfsStore(Store):
    cluster: Hdfs = None
    authority: str = ""

    @classmethod
    def of(cls, cluster, authority, directory, properties):
        for_iceberg = {"py-io-impl": "hdfs_lakes.LocalFileIO"}
        local = pyarrow.fs.LocalFileSystem()
        return cls("hdfs", str(directory), local, properties, for_iceberg, cluster=cluster, authority=authority)

    def url(self, path):
        return f"hdfs://{self.authority}{path}"

    def sync(self):
        self.cluster.order("mirror", self.root, self.root)


def write_delta(lake, name, rows):
    """Its log names files by relative paths, so the writer need not know where the table will be."""
    path = f"{lake.path}/{name}"
    deltalake.write_deltalake(path, rows, mode="overwrite", partition_by=["day"])
    if lake.metastore and name not in lake.tables:
        lake.metastore.create_delta_table(lake.database, name, lake.store.url(path))
    lake.tables[name] = SimpleNamespace(rows=rows)
    return deltalake.DeltaTable(path)
