-- The statements that made the data directory `v2`. Keep that folder as it is: it stands for users' data.
CREATE DATABASE db;
USE db;
CREATE VIEW digits (d) AS SELECT * FROM (VALUES (0), (1), (2), (3), (4), (5), (6), (7), (8), (9)) AS t;
CREATE VIEW numbers (n) AS SELECT 1000 * a.d + 100 * b.d + 10 * c.d + e.d FROM digits a, digits b, digits c, digits e WHERE a.d < 5;

CREATE TABLE events (n INT, kind VARCHAR(8), code BIGINT, gone INT, INDEX on_kind (kind) USING BITMAP) DUPLICATE KEY (n)
PARTITION BY RANGE (n) (PARTITION low VALUES LESS THAN ("4000"), PARTITION high VALUES LESS THAN (MAXVALUE))
DISTRIBUTED BY RANDOM PROPERTIES ("bloom_filter_columns" = "code");
INSERT INTO events SELECT n, concat('k', n % 5), 7 * n, 0 FROM numbers;
DELETE FROM events WHERE n < 10;
ALTER TABLE events ADD COLUMN source VARCHAR(8) DEFAULT "old", DROP COLUMN gone;
INSERT INTO events VALUES (10, 'k0', 70, 'new');

CREATE TABLE orders (id BIGINT, amount INT, note STRING DEFAULT "none") PRIMARY KEY (id) DISTRIBUTED BY HASH (id) BUCKETS 2 ORDER BY (amount);
INSERT INTO orders SELECT n, n % 10, 'first' FROM numbers;
CREATE MATERIALIZED VIEW by_note REFRESH DEFERRED MANUAL PROPERTIES ("refresh_mode" = "incremental")
AS SELECT note, count(*) AS orders FROM orders GROUP BY note;
REFRESH MATERIALIZED VIEW by_note WITH SYNC MODE;
INSERT INTO orders VALUES (1, 100, 'second'), (5000, 0, 'second');
ALTER TABLE orders COMPACT;
DELETE FROM orders WHERE id = 2;

CREATE TABLE things (
  name VARCHAR(16), day DATE, flag BOOLEAN, big LARGEINT, exact DECIMAL(20, 3), half DOUBLE, moment DATETIME,
  document JSON, items ARRAY<INT>, pairs MAP<VARCHAR(4), INT>, point STRUCT<x INT, y VARCHAR(4)>
) UNIQUE KEY (name, day) PARTITION BY date_trunc('month', day);
INSERT INTO things VALUES ('héllo', '2024-02-29', true, '-12345678901234567890123', 1.5, 0.5, '9999-12-31 23:59:59.999999',
  '{"a": 1}', [1, NULL], map{'k': 1}, row(1, 'y'));
INSERT INTO things (name, day) VALUES (NULL, '2024-03-01');

CREATE TABLE visits (
  page INT, hits BIGINT SUM, first INT MIN, last INT MAX, title STRING REPLACE_IF_NOT_NULL, users BITMAP BITMAP_UNION, sketch HLL HLL_UNION
) AGGREGATE KEY (page) DISTRIBUTED BY HASH (page) BUCKETS 1;
INSERT INTO visits SELECT n % 2, 1, n, n, 'title', to_bitmap(n), hll_hash(n) FROM numbers WHERE n < 100;
ALTER TABLE events ADD ROLLUP kinds (kind, code);

-- Then two transactions on `orders` were prepared through Stream Load, and their `expires` was set to the year 9999:
--   whole     columns: id, amount, note, __op     3,30,third,0 and 4,0,,1
--   partial   columns: id, amount; partial_update: true; merge_condition: amount     5,50 and 6,0 and 6000,1
