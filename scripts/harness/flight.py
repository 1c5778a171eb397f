"""Arrow's ADBC driver, as a client of the Flight SQL port."""

from typing import Any

from harness.server import Server
from harness.tools import client_library


def connect(server: Server, scheme: str = "grpc", **options: str) -> Any:
    """A DB-API connection, as root unless `options` say otherwise. `cursor.fetch_arrow_table()` gives a result."""
    driver = client_library("adbc_driver_flightsql.dbapi")
    address = f"{scheme}://{server.host}:{server.flight_port}"
    return driver.connect(address, db_kwargs={"username": "root", "password": "", **options}, autocommit=True)
