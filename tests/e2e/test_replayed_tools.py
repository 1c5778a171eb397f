"""The statements that BI tools send over the MySQL protocol. The tools themselves do not run here."""

from datetime import date, datetime

import pytest

MOMENT = datetime(2024, 2, 29, 13, 45, 10)
EPOCH_SECONDS = 1709214310
# With the first values of the first row, or None for no rows. Expected values follow MySQL's manual.
STATEMENTS = {
    "metabase": [
        ("SET @@session.time_zone = 'UTC';", None),
        ("SHOW VARIABLES LIKE 'partial_revokes';", None),
        ("SHOW GRANTS FOR CURRENT_USER()", ["GRANT ALL PRIVILEGES ON *.* TO `root`@`%`"]),
        (
            "SELECT @@GLOBAL.time_zone AS global_tz, @@system_time_zone AS system_tz, "
            "time_format(timediff(now(), convert_tz(now(), @@GLOBAL.time_zone, '+00:00')), '%H:%i') AS 'offset';",
            ["UTC", "UTC", "00:00"],
        ),
        ("SELECT str_to_date(concat(date_format(at, '%Y-%m'), '-01'), '%Y-%m-%d') FROM visits", [date(2024, 2, 1)]),
        ("SELECT str_to_date(concat(yearweek(at), ' Sunday'), '%X%V %W') FROM visits", [date(2024, 2, 25)]),
        ("SELECT makedate(year(at), 1) FROM visits", [date(2024, 1, 1)]),
        ("SELECT CAST('12' AS SIGNED), CONVERT('2024-02-29 13:45:10', DATETIME)", [12, MOMENT]),
        ("SELECT json_unquote(json_extract(details, '$.\"page\"')) FROM visits", ["home"]),
    ],
    "dbeaver": [
        ("/* ApplicationName=DBeaver */ SHOW CHARSET", ["utf8mb4", "UTF-8 Unicode", "utf8mb4_bin", 4]),
        ("SHOW COLLATION", ["utf8mb4_bin", "utf8mb4", 46]),
        ("SELECT @@GLOBAL.character_set_server,@@GLOBAL.collation_server", ["utf8mb4", "utf8mb4_bin"]),
        ("SHOW VARIABLES LIKE 'lower_case_table_names'", ["lower_case_table_names", "0"]),
        ("SELECT * FROM information_schema.TABLES t WHERE t.TABLE_SCHEMA = 'shop'", ["def", "shop", "visits"]),
        ("SELECT WORD FROM information_schema.KEYWORDS WHERE RESERVED=1 AND WORD = 'SELECT'", ["SELECT"]),
        ("SHOW ENGINES", ["StarRocks", "DEFAULT"]),
        ("SHOW PLUGINS", ["caching_sha2_password", "ACTIVE"]),
        ("SHOW TABLE STATUS FROM `shop` LIKE 'visits'", ["visits", "StarRocks", None, None, 1]),
        ("SHOW CREATE DATABASE shop", ["shop", "CREATE DATABASE `shop`"]),
        ("SHOW TRIGGERS FROM shop", None),
        ("SHOW WARNINGS", None),
        ("SELECT * FROM shop.visits LIMIT 0, 200", [MOMENT]),
        ("SET CATALOG default_catalog", None),
        ("SHOW DATABASES", ["information_schema"]),
        ("SHOW FULL TABLES FROM shop", ["visits", "BASE TABLE"]),
        ("SHOW FULL COLUMNS FROM visits FROM shop", ["at", "datetime"]),
    ],
    "tableau": [
        ("SET NAMES utf8", None),
        ("SET character_set_results = NULL", None),
        ("SET SQL_AUTO_IS_NULL = 0", None),
        ("SELECT SUM(1) AS `cnt` FROM `visits` HAVING (COUNT(1) > 0)", [1]),
        (
            "SELECT ADDDATE(DATE_FORMAT(`visits`.`at`, '%Y-%m-01 00:00:00'), INTERVAL 0 SECOND) AS `tmn`, COUNT(1) "
            "FROM `visits` WHERE `visits`.`at` >= TIMESTAMP('2024-01-01 00:00:00') GROUP BY 1",
            [datetime(2024, 2, 1), 1],
        ),
    ],
    "grafana": [
        ("SELECT DISTINCT TABLE_SCHEMA from information_schema.TABLES where TABLE_TYPE != 'SYSTEM VIEW'", ["shop"]),
        (
            'SELECT UNIX_TIMESTAMP(at) DIV 60 * 60 AS "time", count(*) FROM visits '
            f"WHERE at BETWEEN FROM_UNIXTIME({EPOCH_SECONDS}) AND FROM_UNIXTIME({EPOCH_SECONDS + 9}) GROUP BY 1",
            [EPOCH_SECONDS - 10, 1],
        ),
        ("SELECT at FROM visits WHERE at BETWEEN '2024-02-29T13:00:00Z' AND '2024-02-29T14:00:00Z'", [MOMENT]),
    ],
}


@pytest.mark.parametrize("tool", STATEMENTS)
def test_a_tools_statements_are_answered(shop, tool):
    shop("CREATE TABLE visits (at DATETIME, details JSON)")
    shop("INSERT INTO visits VALUES (%s, %s)", [MOMENT, '{"page": "home"}'])
    for statement, expected in STATEMENTS[tool]:
        rows = shop(statement)
        assert (list(rows[0][: len(expected or [])]) if rows else None) == expected, statement


def test_tableaus_probe_of_temporary_tables(shop):
    shop("CREATE TEMPORARY TABLE `#Tableau_1_Connect` (`COL` INTEGER)")
    assert shop("SELECT * FROM `#Tableau_1_Connect`") == []
    shop("DROP TABLE IF EXISTS `#Tableau_1_Connect`")
