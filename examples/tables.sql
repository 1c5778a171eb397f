-- Native tables. Run it with: hydrofoil sql --data-dir example-data -f examples/tables.sql

CREATE DATABASE IF NOT EXISTS shop;
USE shop;
DROP TABLE IF EXISTS orders, page_visits;

-- One row for each order. A month's partition appears with its first row.
CREATE TABLE orders (
    id BIGINT,
    day DATE,
    status VARCHAR(10) NOT NULL DEFAULT "new",
    total DECIMAL(10, 2)
)
PRIMARY KEY (id, day)
PARTITION BY date_trunc('month', day)
DISTRIBUTED BY HASH (id) BUCKETS 4;

INSERT INTO orders (id, day, total) VALUES (1, '2025-01-30', 20.00), (2, '2025-01-31', 5.00), (3, '2025-02-01', 7.50);

-- Order 1 is there already, so it keeps its total and gets a new status.
INSERT INTO orders (id, day, status) VALUES (1, '2025-01-30', 'paid');
UPDATE orders SET total = total * 1.05 WHERE status = 'paid';
DELETE FROM orders WHERE id = 2;

-- No file is rewritten, and the old rows show the default.
ALTER TABLE orders ADD COLUMN channel VARCHAR(10) DEFAULT "web";

SELECT id, status, total, channel FROM orders ORDER BY id;
SHOW PARTITIONS FROM orders;

-- Rows for the same page merge as they are written.
CREATE TABLE page_visits (
    page VARCHAR(100),
    visits BIGINT SUM,
    visitors BITMAP BITMAP_UNION
)
AGGREGATE KEY (page);

INSERT INTO page_visits VALUES ('/home', 1, to_bitmap(7)), ('/home', 1, to_bitmap(8)), ('/cart', 1, to_bitmap(7));
INSERT INTO page_visits VALUES ('/home', 1, to_bitmap(7));

SELECT page, visits, bitmap_count(visitors) AS visitors FROM page_visits ORDER BY page;
