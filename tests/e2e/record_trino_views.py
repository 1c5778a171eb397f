"""Has Trino create and answer the test views, and writes trino_views.json. Trino is too large to start in every run.

Run it with scripts/ on PYTHONPATH.
"""

import base64
import json
import tempfile
from pathlib import Path

import trino

from harness.metastore import Metastore
from harness.services import Services
from harness.waiting import LOOPBACK, wait_until
from view_cases import READ, SHARED, SHARED_REFUSED, comparable, create_table, select

DATABASE = "trino_views"
RECORDING = Path(__file__).with_name("trino_views.json")

ANSWERED = {
    **SHARED,
    "own_forms": select(
        """strpos(s, 'a'); greatest(n, 1); date_add('month', 1, day); date_diff('day', day, DATE '2024-03-01');
        CAST(day AS varchar); CAST(n AS varchar); "S" || 'it''s é'; round(price, 4)"""
    ),
    "rollup": "SELECT n, grouping(n) AS level, count(*) AS k FROM t GROUP BY ROLLUP (n)",
    "empty_rollup": "SELECT n, count(*) AS k FROM t WHERE id < 0 GROUP BY ROLLUP (n)",
    "qualified": f"SELECT x.id FROM hive.{DATABASE}.t x, t y LEFT JOIN t z USING (id) WHERE x.id = y.n - 5",
    **{name: text for name, (text, _) in SHARED_REFUSED.items() if name not in ("odd_text", "computed_subscript")},
    "doubles": select("d / (id - 1); CAST(d AS bigint); CAST(d AS varchar)"),
    "unnested": "SELECT id, tag FROM t CROSS JOIN UNNEST(tags) AS u (tag)",
    "lambda": select("array_join(transform(tags, x -> upper(x)), ',')"),
}
REFUSED = {
    "odd_text": (select("CAST(s AS integer)"), "cannot cast"),
    "computed_subscript": (select("tags[id]"), "past the end"),
    "unknown_function": (select("soundex(s)"), "unknown function `soundex`"),
    "other_catalog": ("SELECT node_id FROM system.runtime.nodes", "catalog `system`"),
}


def record(services, folder):
    metastore = Metastore(services.address("metastore"))
    metastore.create_database(DATABASE, folder.as_uri())
    create_table(metastore, DATABASE, folder / "t")
    port = services.port("trino")
    cursor = trino.dbapi.connect(LOOPBACK, port, "test", catalog="hive", schema=DATABASE, timezone="UTC").cursor()
    wait_until(lambda: cursor.execute("SELECT 1 FROM system.runtime.nodes WHERE state = 'active'").fetchall(), "a node")
    views = {}
    for name, text in {**ANSWERED, **{name: text for name, (text, _) in REFUSED.items()}}.items():
        cursor.execute(f'CREATE VIEW "{name}" AS {text}').fetchall()
        with metastore.client() as client:
            encoded = client.get_table(DATABASE, name).viewOriginalText.split()[3]
        views[name] = {"document": base64.b64decode(encoded).decode()}
        if name in ANSWERED:
            views[name]["rows"] = comparable(cursor.execute(f'SELECT {READ.get(name, "*")} FROM "{name}"').fetchall())
    RECORDING.write_text(json.dumps(views, indent=1, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Services(Path(folder) / "services") as services:
        record(services, Path(folder) / "warehouse")
