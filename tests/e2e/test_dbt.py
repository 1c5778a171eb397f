"""A dbt-starrocks project, built twice."""

import json
import os
import subprocess

from harness.tools import tool

MODELS = {
    "stock": ("materialized='table'", "select id, shop, amount from shop.sales"),
    "latest": (
        "materialized='incremental', table_type='PRIMARY', keys=['id'], distributed_by=['id'], unique_key='id'",
        "select id, amount from {{ ref('stock') }}"
        "{% if is_incremental() %} where id >= (select max(id) from {{ this }}){% endif %}",
    ),
    "totals": (
        "materialized='materialized_view', distributed_by=['shop'], refresh_method='manual'",
        "select shop, sum(amount) as total from shop.sales group by shop",
    ),
    "large": ("materialized='view'", "select id from {{ ref('latest') }} where amount > 10"),
}


def test_a_project_builds_and_builds_again(server, shop, tmp_path):
    output = {"type": "starrocks", "host": server.host, "port": server.mysql_port, "schema": "marts"}
    output |= {"username": "root", "password": "", "use_pure": "true"}
    files = {
        "dbt_project.yml": json.dumps({"name": "marts", "profile": "marts", "version": "1.0.0"}),
        "profiles.yml": json.dumps({"marts": {"target": "test", "outputs": {"test": output}}}),
        **{f"models/{name}.sql": "{{ config(" + config + ") }}\n" + text for name, (config, text) in MODELS.items()},
    }
    (tmp_path / "models").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    def build():
        command = [tool("dbt") / "bin/dbt", "run", "--no-send-anonymous-usage-stats", "--no-version-check"]
        done = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"DO_NOT_TRACK": "1"}
        )
        assert done.returncode == 0, done.stdout + done.stderr
        shop("REFRESH MATERIALIZED VIEW marts.totals WITH SYNC MODE")

    shop("CREATE TABLE sales (id INT NOT NULL, shop VARCHAR(9), amount INT) PRIMARY KEY (id) DISTRIBUTED BY HASH(id)")
    shop("INSERT INTO sales VALUES (1, 'north', 5), (2, 'south', 7)")
    build()
    assert shop("SELECT * FROM marts.latest ORDER BY id") == [(1, 5), (2, 7)]
    shop("INSERT INTO sales VALUES (1, 'north', 6), (2, 'south', 20), (3, 'north', 1)")
    build()
    assert shop("SELECT amount FROM marts.stock ORDER BY id") == [(6,), (20,), (1,)]
    # The first row is older than the increment, so its change is not picked up.
    assert shop("SELECT * FROM marts.latest ORDER BY id") == [(1, 5), (2, 20), (3, 1)]
    assert shop("SELECT * FROM marts.totals ORDER BY shop") == [("north", 7), ("south", 20)]
    assert shop("SELECT * FROM marts.large") == [(2,)]
    assert shop.uses_view("SELECT shop, sum(amount) FROM sales GROUP BY shop")
