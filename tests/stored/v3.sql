-- The statements that made the data directory `v3`. Keep that folder as it is: it stands for users' data.
-- The volume's folder was then moved into it.
CREATE STORAGE VOLUME cold TYPE = LOCAL LOCATIONS = ("file:///tmp/cold");
SET cold AS DEFAULT STORAGE VOLUME;
CREATE DATABASE db PROPERTIES ("storage_volume" = "builtin_storage_volume");
USE db;
CREATE TABLE t (day DATE, id INT, n INT) PRIMARY KEY (day, id) PARTITION BY (day) DISTRIBUTED BY HASH (id) BUCKETS 1
PROPERTIES ("storage_cooldown_volume" = "cold", "storage_cooldown_ttl" = "1 YEAR", "datacache.partition_duration" = "1 MONTH");
INSERT INTO t VALUES ("2020-01-01", 1, 1), ("2020-01-01", 2, 2), ("2020-01-01", 3, 3), ("9000-01-01", 4, 4);
DELETE FROM t WHERE id = 1;
