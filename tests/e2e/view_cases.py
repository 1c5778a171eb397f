"""A table, and views over it for other engines to create."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
from hive_metastore.ttypes import FieldSchema, SerDeInfo, StorageDescriptor, Table

COLUMNS = {
    "id": (pa.int32(), [1, 2, 3, 4, 5]),
    "n": (pa.int32(), [7, -7, None, 0, 7]),
    "big": (pa.int64(), [2**40, -3, 5, None, 9]),
    "price": (pa.decimal128(10, 2), [Decimal("2.50"), Decimal("-2.55"), Decimal("0.05"), None, Decimal("99.99")]),
    "d": (pa.float64(), [2.5, -1.75, None, 0.5, 1e10]),
    "s": (pa.string(), ["\t Straße ", "a\\b", "ΟΔΟΣ İᾳ", None, "a_b%"]),
    "digits": (pa.string(), ["007", "-1", None, "12", "3"]),
    "dt": (pa.string(), ["2024-01-31", "2023-12-31", None, "2024-02-29", "2024-02-29"]),
    "day": (pa.date32(), [dt.date(2024, 1, 31), dt.date(2023, 1, 1), None, dt.date(2024, 2, 29), dt.date(1999, 9, 9)]),
    "ts": (
        pa.timestamp("us"),
        [dt.datetime(2024, 1, 31, 23, 30, 5, micros) for micros in (0, 499, 500, 999999)] + [None],
    ),
    "tags": (pa.list_(pa.string()), [["x", "y"], ["z", None], None, ["p", "q", "r"], ["u", "v"]]),
    "m": (pa.map_(pa.string(), pa.int32()), [[("k", 1)], [("k", None)], None, [("k", 4), ("j", 0)], [("k", 5)]]),
    "st": (pa.struct([("a", pa.int32())]), [{"a": 1}, {"a": None}, None, {"a": 4}, {"a": 5}]),
}


def select(expressions):
    """Takes one expression for each `;`."""
    return f"SELECT id, {', '.join(f'{item.strip()} AS c{i}' for i, item in enumerate(expressions.split(';')))} FROM t"


# Spark and Trino both take these texts, and answer many of them differently.
SHARED = {
    "numbers": select(
        """n / 2; n % 4; -n * 1000 + big; price * (1 - price) * 1.05; price + n; d / 4; n / 2e0; -d; abs(n);
        round(price, 1); round(price); floor(price); ceil(price); floor(d) / 4; CAST(price AS integer);
        CAST(n AS decimal(5, 1)); CAST(price AS decimal(5, 1)); CAST(big AS double); CAST(digits AS bigint);
        CAST(n > 0 AS integer); year(day) / 7"""
    ),
    "texts": select(
        """upper(s); lower(s); trim(s); ltrim(s); length(s); s || '-' || digits; concat(s, 'x'); concat_ws('-', s, dt);
        substr(s, 2, 3); substring(s, 40); replace(s, 'a', ''); s LIKE 'a\\_%'; s NOT LIKE '_\\%'; s < 'b'; 'a\\tb'"""
    ),
    "dates": select(
        """month(day); quarter(day); hour(ts); extract(DAY FROM day); CAST(ts AS date); CAST(dt AS date); date(dt);
        day + INTERVAL '1' MONTH; day - INTERVAL '30' DAY; date_trunc('week', day); date_trunc('month', ts); ts;
        CAST(day AS timestamp); day < DATE '2024-01-31'; ts > day; ts >= TIMESTAMP '2024-01-31 23:00:00'"""
    ),
    "conditions": select(
        """coalesce(n, big, 0); nullif(n, 7); if(n > 0, price, 0); CASE n WHEN 7 THEN 'x' END; n IN (7, NULL);
        CASE WHEN d > 1 THEN d ELSE n END; n NOT BETWEEN 0 AND 6.5; n IS DISTINCT FROM 7; NOT (n = 7 OR s IS NULL);
        tags[1]; m['k']; st.a"""
    ),
    "windows": select(
        """row_number() OVER (ORDER BY n, id); rank() OVER (ORDER BY n DESC); lag(n, 1, 0) OVER (ORDER BY id);
        sum(n) OVER (ORDER BY n); last_value(id) OVER (PARTITION BY n ORDER BY id); ntile(2) OVER (ORDER BY id);
        max(big) OVER (ORDER BY id ROWS BETWEEN 1 PRECEDING AND 1 FOLLOWING)"""
    ),
    "groups": """SELECT n, count(*) AS k, count(DISTINCT dt) AS days, sum(price) AS total, avg(id) AS mean,
        min(s) AS least, sum(id) / count(*) AS ratio, count_if(d > 0) AS positive
        FROM t GROUP BY 1 HAVING count(*) < 3""",
    "lowest": "SELECT id FROM t ORDER BY n, id LIMIT 2",
    "highest": "SELECT id FROM t ORDER BY n DESC, id LIMIT 4",
    "joins": """WITH Rich AS (SELECT id, n FROM T WHERE price > 0)
        SELECT A.id, rich.ID AS other, (SELECT max(id) FROM t) AS most FROM t a LEFT JOIN RICH ON a.n = Rich.n
        WHERE a.id IN (SELECT id FROM t WHERE big > 0) AND EXISTS (SELECT 1 FROM t b WHERE b.id = a.id) -- note""",
    "sets": "SELECT n FROM t UNION SELECT big FROM t EXCEPT SELECT 5",
    "nested": "SELECT id, c0 + 1 AS c FROM numbers WHERE id > 1",
    "containers": "SELECT id, tags, m, st FROM t",
}
# What the tests read of a view, if not all its columns.
READ = {"containers": "id, cardinality(tags), m['k'], st.a"}

# Each with what its refusal must name.
SHARED_REFUSED = {
    "decimal_quotient": (select("price / 3"), "decimal(10,2) / int"),
    "decimal_mean": ("SELECT avg(price) AS mean FROM t", "avg(decimal(10,2))"),
    "long_product": (select("price * price * price * price"), " * decimal"),
    "double_rounding": (select("round(d, 1)"), "round(double, int)"),
    "position_zero": (select("substr(s, 0, 2)"), "substring(varchar, int, int)"),
    "sample_deviation": ("SELECT stddev(d) AS spread FROM t", "stddev(double)"),
    "other_function": (select("regexp_replace(s, 'a', 'b')"), "regexp_replace"),
    "cut_text": (select("concat(CAST(s AS varchar(2)), 'x')"), "CAST AS VARCHAR(2)"),
    "odd_text": (select("CAST(s AS integer)"), "engines differ on such text"),
    "computed_subscript": (select("tags[id]"), "array subscript"),
}


def create_table(metastore, database, folder, columns=COLUMNS):
    rows = pa.table({name: pa.array(values, arrow_type) for name, (arrow_type, values) in columns.items()})
    folder.mkdir(parents=True)
    pq.write_table(rows, folder / "0.parquet", use_deprecated_int96_timestamps=True)
    metastore.create_hive_table(database, folder.name, folder.as_uri(), rows.schema, [])


def register_view(metastore, database, name, columns, original, expanded, parameters=None):
    """Replaces what has that name. `columns` are Hive's types, by name."""
    storage = StorageDescriptor(cols=[FieldSchema(*column) for column in columns.items()], serdeInfo=SerDeInfo())
    view = Table(name, database, sd=storage, partitionKeys=[], parameters=parameters or {}, tableType="VIRTUAL_VIEW")
    view.viewOriginalText, view.viewExpandedText = original, expanded
    with metastore.client() as client:
        if name in client.get_all_tables(database):
            client.drop_table(database, name, False)
        client.create_table(view)


def comparable(rows):
    """As sorted text, which keeps a decimal's scale, and tells 3 from 3.0."""

    def text(value):
        if isinstance(value, dt.datetime):
            value = value.replace(tzinfo=None)
        return str(int(value) if isinstance(value, bool) else value)

    return sorted(" | ".join(map(text, row)) for row in rows)
