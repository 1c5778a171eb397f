"""Records what the real Trino or MySQL answers to the cases. Run it with scripts/ on PYTHONPATH."""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow.parquet as pq
import pymysql
import trino

from cases import TABLE, templates
from harness import tpcds, tpch
from harness.metastore import Metastore
from harness.mysql import mysql_server
from harness.services import Services
from harness.tools import CACHE, tool
from harness.waiting import LOOPBACK

RECORDINGS = CACHE / "dialects"
WAREHOUSE = RECORDINGS / "warehouse"
SCALE = 0.01


def answers(template, ask):
    """One for each case. Expressions are asked together, and apart only if one of them fails."""

    def together(texts):
        answer = ask(f"SELECT {', '.join(texts)}")
        if "error" not in answer:
            columns = zip(texts, answer["types"], answer["rows"][0], strict=True)
            return [{"expression": text, "types": [kind], "rows": [[value]]} for text, kind, value in columns]
        if len(texts) == 1:
            return [{"expression": texts[0], **answer}]
        return [found for start in range(3) if (part := texts[start::3]) for found in together(part)]

    texts = [template.filled(sample) for sample in template.samples]
    if template.is_query:
        return [{"query": text, **ask(f"WITH {TABLE} {text}")} for text in texts]
    return together(texts)


def save(name, groups):
    (RECORDINGS / f"{name}.json").write_text(json.dumps(list(groups)))


def record_trino(state):
    with Services(state) as services, ThreadPoolExecutor(3) as threads:
        port = services.port("trino")

        def ask(text, schema=None):
            options = {"catalog": "hive", "schema": schema, "timezone": "UTC", "legacy_primitive_types": True}
            cursor = trino.dbapi.connect(LOOPBACK, port, "test", **options).cursor()
            try:
                rows = cursor.execute(text).fetchall()
            except trino.exceptions.TrinoQueryError as error:
                return {"error": error.message}
            names, types = zip(*(column[:2] for column in cursor.description), strict=True)
            return {"names": names, "types": types, "rows": rows}

        def answers_with_columns(template):
            found = answers(template, ask)
            answered = {case.get("expression") for case in found if "error" not in case}
            samples = [sample for sample in template.samples if template.filled(sample) in answered]
            return found + [{"query": text, **ask(text)} for text in template.over_columns(samples)]

        save("trino", threads.map(answers_with_columns, templates("trino")))
        register_lakes(Metastore(services.address("metastore")))
        suites = {"tpch": tpch.queries(SCALE), "tpcds": tpcds.queries()}
        queries = [(database, text) for database, texts in suites.items() for text in texts.values()]
        save("trino_tpc", ([{"database": name, "query": text, **ask(text, name)}] for name, text in queries))


def register_lakes(metastore):
    tpcds.Lake.generate(WAREHOUSE, SCALE)
    command = [tool("tpcds") / "bin/tpcgen-cli", "tpch", "parquet", "--quiet", "--parts", "1"]
    subprocess.run([*command, "--scale-factor", str(SCALE), "--output-dir", WAREHOUSE / "tpch"], check=True)
    for database in WAREHOUSE.iterdir():
        metastore.create_database(database.name, database.as_uri())
        for table in database.iterdir():
            schema = pq.read_schema(next(table.glob("*.parquet")))
            metastore.create_hive_table(database.name, table.name, table.as_uri(), schema, [])


def ask_over_mysql_protocol(connection, text):
    """The values are left as the text that the server sent."""
    connection.decoders = {}
    with connection.cursor() as cursor:
        try:
            cursor.execute(text)
        except pymysql.MySQLError as error:
            return {"error": str(error.args[-1]), "code": error.args[0]}
        rows = [[value.decode("latin-1") if isinstance(value, bytes) else value for value in row] for row in cursor]
        names, types = zip(*(column[:2] for column in cursor.description), strict=True)
        return {"names": names, "types": types, "rows": rows}


def record_mysql(state):
    with mysql_server("mysql", state) as server:
        client = server.root()
        client("SET NAMES utf8mb4 COLLATE utf8mb4_0900_bin, time_zone = '+00:00'")
        cases = templates("mysql")
        save("mysql", (answers(case, lambda text: ask_over_mysql_protocol(client.connection, text)) for case in cases))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", choices=["trino", "mysql"])
    parser.add_argument("--state", type=Path, help="the directory of services that are running already")
    arguments = parser.parse_args()
    RECORDINGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        {"trino": record_trino, "mysql": record_mysql}[arguments.server](arguments.state or Path(folder))
