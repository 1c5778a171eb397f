"""Connector/J and MariaDB's driver, alone and in a pool."""

import subprocess
from pathlib import Path

import pytest

from harness.tools import tool
from samples import ENDLESS_QUERY

OPTIONS = {
    "mysql": [
        "",
        "&useServerPrepStmts=true&emulateUnsupportedPstmts=false&cachePrepStmts=true&useInformationSchema=false",
        "&useCursorFetch=true&defaultFetchSize=2&defaultAuthenticationPlugin=caching_sha2_password",
    ],
    "mariadb": ["", "&useServerPrepStmts=true"],
}


@pytest.mark.usefixtures("samples")
@pytest.mark.parametrize("driver", OPTIONS)
def test_a_driver_reads_writes_and_browses(java, connector_j, server, shop, driver):
    shop("CREATE TABLE orders (id INT NOT NULL, note VARCHAR(40)) PRIMARY KEY (id) DISTRIBUTED BY HASH(id)")
    shop("SET PASSWORD = 'sesame'")
    url = f"jdbc:{driver}://{server.host}:{server.mysql_port}/lake.db?user=root&password=sesame"
    command = [java, "-cp", f"{connector_j}:{tool('jdbc-clients')}/*", Path(__file__).with_name("Jdbc.java")]
    command += [ENDLESS_QUERY, *(url + options for options in OPTIONS[driver])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.stdout == "passed\n" * len(OPTIONS[driver]), done.stderr
