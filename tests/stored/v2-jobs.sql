-- The statements that made the data directory `v2-jobs`. Keep that folder as it is: it stands for users' data.
-- `january.csv` had the rows 1,a and 2,b; `broken.csv` had x,c; partition 0 of the topic had 10,k and 11,l and 12,skip.
-- Each load and run had ended before the next statement.
CREATE DATABASE db;
USE db;
CREATE TABLE t (id INT, word STRING) PRIMARY KEY (id) DISTRIBUTED BY HASH (id) BUCKETS 1;
LOAD LABEL january (DATA INFILE ("file://FOLDER/january.csv") INTO TABLE t COLUMNS TERMINATED BY ",") WITH BROKER;
LOAD LABEL broken (DATA INFILE ("file://FOLDER/broken.csv") INTO TABLE t COLUMNS TERMINATED BY ",") WITH BROKER;
CREATE ROUTINE LOAD feed ON t COLUMNS TERMINATED BY ",", WHERE word != "skip" PROPERTIES ("max_error_number" = "7") FROM KAFKA ("kafka_broker_list" = "BROKER_ADDRESS", "kafka_topic" = "words", "property.kafka_default_offsets" = "OFFSET_BEGINNING");
PAUSE ROUTINE LOAD FOR feed;
SET time_zone = 'Asia/Tokyo';
SUBMIT TASK once AS INSERT INTO t VALUES (20, 'task');
SUBMIT TASK yearly SCHEDULE START('2100-01-01 00:00:00') EVERY(INTERVAL 365 DAY) AS DELETE FROM t WHERE id = 20;
