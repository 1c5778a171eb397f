-- The statements that made the data directory `v2-computed`. Keep that folder as it is: it stands for users' data.
CREATE DATABASE db;
USE db;
CREATE TABLE t (k INT, id BIGINT AUTO_INCREMENT, twice BIGINT AS k * 2) PRIMARY KEY (k)
PARTITION BY RANGE (k) (PARTITION p VALUES LESS THAN ("10")) DISTRIBUTED BY HASH (k) BUCKETS 1;
INSERT INTO t (k) VALUES (1);
ALTER TABLE t ADD TEMPORARY PARTITION next VALUES LESS THAN ("10");
INSERT INTO t TEMPORARY PARTITION (next) (k) VALUES (2);
