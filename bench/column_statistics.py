"""Gives the metastore the statistics that ANALYZE would. Trino orders joins by them, and Hydrofoil ignores them."""

from typing import Any

from hive_metastore import ttypes

from harness.metastore import Metastore
from harness.tpch import TABLES, DemoLake


def publish(lake: DemoLake, metastore: Metastore, databases: list[str]) -> None:
    with lake.open_duckdb() as connection, metastore.client() as client:
        for table in TABLES:
            columns = client.get_table(databases[0], table).sd.cols
            kinds = {column.name: column.type.partition("(")[0] for column in columns if "comment" not in column.name}
            measures = ", ".join(_measures(name, kind) for name, kind in kinds.items())
            [(rows, *measured)] = connection.execute(f"SELECT count(*), {measures} FROM {table}").fetchall()
            entries = [
                ttypes.ColumnStatisticsObj(column.name, column.type, _data(kinds[column.name], *values))
                for column, values in zip([each for each in columns if each.name in kinds], measured, strict=True)
            ]
            for database in databases:
                record = client.get_table(database, table)
                record.parameters["numRows"] = str(rows)
                keep = ttypes.EnvironmentContext({"DO_NOT_UPDATE_STATS": "true"})
                client.alter_table_with_environment_context(database, table, record, keep)
                place = ttypes.ColumnStatisticsDesc(True, database, table)
                client.update_table_column_statistics(ttypes.ColumnStatistics(place, entries))


def _measures(name: str, kind: str) -> str:
    numbers = {"string": f"strlen({name})", "date": f"{name} - DATE '1970-01-01'", "decimal": f"{name} * 100"}
    value = numbers.get(kind, name)
    return f"[approx_count_distinct({name}), min({value})::BIGINT, max({value})::BIGINT]"


def _data(kind: str, distinct: int, low: int, high: int) -> Any:
    if kind == "string":
        return ttypes.ColumnStatisticsData(
            stringStats=ttypes.StringColumnStatsData(high, (low + high) / 2, 0, distinct)
        )
    if kind == "date":
        days = ttypes.DateColumnStatsData(ttypes.Date(low), ttypes.Date(high), 0, distinct)
        return ttypes.ColumnStatisticsData(dateStats=days)
    if kind == "decimal":
        ends = (ttypes.Decimal(unscaled=end.to_bytes(8, signed=True), scale=2) for end in (low, high))
        return ttypes.ColumnStatisticsData(decimalStats=ttypes.DecimalColumnStatsData(*ends, 0, distinct))
    return ttypes.ColumnStatisticsData(longStats=ttypes.LongColumnStatsData(low, high, 0, distinct))
