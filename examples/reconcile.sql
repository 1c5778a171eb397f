-- Every night, list the orders on which a native table and its copy in the lake disagree.
-- It needs the native table shop.orders and the lake table lake.shop.orders, both with id, status, amount and day.

CREATE TABLE IF NOT EXISTS shop.order_differences (
    id BIGINT NOT NULL,
    problem VARCHAR(20),
    native_status STRING,
    lake_status STRING,
    native_amount DECIMAL(12, 2),
    lake_amount DECIMAL(12, 2),
    checked DATETIME
) DUPLICATE KEY (id);

-- Today's orders are left out, since the lake may not have them yet.
SUBMIT TASK reconcile_orders
SCHEDULE CRON '30 2 * * *'
AS INSERT OVERWRITE shop.order_differences
SELECT
    coalesce(native.id, copy.id),
    CASE WHEN copy.id IS NULL THEN 'missing in the lake' WHEN native.id IS NULL THEN 'only in the lake' ELSE 'differs' END,
    native.status, copy.status, native.amount, copy.amount, now()
FROM (SELECT * FROM shop.orders WHERE day < current_date()) AS native
FULL JOIN (SELECT * FROM lake.shop.orders WHERE day < current_date()) AS copy ON native.id = copy.id
WHERE NOT (native.id <=> copy.id AND native.status <=> copy.status AND native.amount <=> copy.amount);
