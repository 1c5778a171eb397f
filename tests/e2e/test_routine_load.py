"""Routine Load from real Kafka brokers, which Confluent's client writes to."""

import importlib
import json
import sys
import uuid

import pytest

from harness.kafka import PASSWORD, USER
from harness.loading import rejected_rows
from harness.tools import tool
from harness.waiting import LOOPBACK, free_port, wait_until

FROM_START = {"property.kafka_default_offsets": "OFFSET_BEGINNING"}
SHOP_TABLES = [
    "t (id INT NOT NULL) DUPLICATE KEY (id)",
]


class Topic:
    def __init__(self, kafka, **layout):
        sys.path.append(str(tool("kafka") / "python"))
        self.kafka = importlib.import_module("confluent_kafka")
        self.admin_library = importlib.import_module("confluent_kafka.admin")
        self.broker, self.name = kafka.broker(), uuid.uuid4().hex
        self.admin = self.admin_library.AdminClient({"bootstrap.servers": self.broker})
        self.admin.create_topics([self.admin_library.NewTopic(self.name, **layout)])[self.name].result()
        wait_until(lambda: all(map(self.has_leader, range(layout["num_partitions"]))), "the topic")

    def has_leader(self, partition):
        asked = {self.kafka.TopicPartition(self.name, partition): self.admin_library.OffsetSpec.latest()}
        return not any(answer.exception() for answer in self.admin.list_offsets(asked).values())

    def producer(self, **settings):
        return self.kafka.Producer({"bootstrap.servers": self.broker, "enable.idempotence": True, **settings})

    def send(self, messages, partition=0, producer=None):
        producer = producer if producer is not None else self.producer()
        for message in messages:
            producer.produce(self.name, message, key="key", partition=partition)
        assert producer.flush(60) == 0

    def source(self, properties=FROM_START):
        properties = {"kafka_broker_list": self.broker, "kafka_topic": self.name, **properties}
        return "FROM KAFKA ({})".format(", ".join(f'"{key}" = "{value}"' for key, value in properties.items()))


@pytest.fixture
def topic(kafka):
    return Topic(kafka, num_partitions=2)


def job(sql, name="job"):
    return sql.records(f"SHOW ALL ROUTINE LOAD FOR shop.{name}")[-1]


def paused(sql):
    return wait_until(lambda: (found := job(sql))["State"] == "PAUSED" and found, "the job to pause")


def expect(sql, ids):
    """The table keeps duplicates, so this shows that each message was loaded once."""
    wait_until(lambda: sql.value("SELECT count(*) FROM t") >= len(ids) or job(sql)["State"] != "RUNNING", "the rows")
    assert [id for (id,) in sql("SELECT id FROM t ORDER BY id")] == sorted(ids), job(sql)


def test_each_message_loads_once_across_crashes(server, shop, topic):
    shop(
        f'CREATE ROUTINE LOAD shop.job ON t COLUMNS TERMINATED BY ",", '
        f'COLUMNS (n, word, id = n + 1), WHERE word != "skip" {topic.source()}'
    )
    for round, codec in enumerate(["none", "gzip", "snappy", "lz4", "zstd"]):
        messages = [f"{n},keep\r\n{n},skip" for n in range(round * 500, round * 500 + 500)]
        topic.send(messages, round % 2, topic.producer(**{"compression.type": codec}))
        if round % 2:
            expect(server.client(database="shop"), range(1, round * 500 + 501))
        server.kill()
        server.start()
    sql = server.client(database="shop")
    expect(sql, range(1, 2501))
    assert json.loads(job(sql)["Progress"]) == {"0": "1499", "1": "999"}
    assert json.loads(job(sql)["Statistic"]).items() >= {"loadedRows": 2500, "unselectedRows": 2500}.items()


def test_only_committed_records_load(shop, topic):
    writers = [topic.producer(**{"transactional.id": f"{topic.name}-{number}"}) for number in (0, 1)]
    for writer in writers:
        writer.init_transactions()
        writer.begin_transaction()
    for id in range(4):
        topic.send([str(id)], producer=writers[id % 2])
    writers[0].abort_transaction()
    writers[1].commit_transaction()
    writers[0].begin_transaction()
    topic.send(["4"], producer=writers[0])
    shop(f"CREATE ROUTINE LOAD job ON t {topic.source()}")
    expect(shop, [1, 3])
    writers[0].commit_transaction()
    expect(shop, [1, 3, 4])


def test_pause_alter_resume_and_stop(shop, topic):
    topic.send(["0"])
    create = f"CREATE ROUTINE LOAD job ON t {topic.source({'property.group.id': 'g'})}"
    shop(create)
    assert "exists already" in shop.error(create)
    topic.send(["1"])
    expect(shop, [1])
    assert "PAUSE it first" in shop.error('ALTER ROUTINE LOAD FOR job PROPERTIES ("max_error_number" = "1")')
    shop("PAUSE ROUTINE LOAD FOR job")
    topic.admin.create_partitions([topic.admin_library.NewPartitions(topic.name, 3)])[topic.name].result()
    topic.send(["2", "many", b"\xff", "3"], partition=2)
    shop("RESUME ROUTINE LOAD FOR job")
    halted = paused(shop)
    assert "partition 2, offset 1: column `id`: 'many'" in halted["ReasonOfStateChanged"]
    assert "offset 2: line 1: it is not UTF-8" in rejected_rows(halted["ErrorLogUrls"])[1]
    assert shop("SELECT * FROM t") == [(1,)]

    shop(
        'ALTER ROUTINE LOAD FOR job PROPERTIES ("max_error_number" = "2") '
        'FROM KAFKA ("kafka_partitions" = "0", "kafka_offsets" = "0")'
    )
    shop("RESUME ROUTINE LOAD FOR job")
    expect(shop, [0, 1, 1, 2, 3])
    shop("STOP ROUTINE LOAD FOR job")
    assert (shop("SHOW ROUTINE LOAD"), job(shop)["State"]) == ([], "STOPPED")
    assert "has ended" in shop.error("RESUME ROUTINE LOAD FOR job")
    shop(create)
    shop("DROP TABLE t")
    assert job(shop)["State"] == "CANCELLED"


def test_an_offset_out_of_range_pauses_the_job(shop, topic):
    topic.send(map(str, range(5)))
    for future in topic.admin.delete_records([topic.kafka.TopicPartition(topic.name, 0, 3)]).values():
        future.result()
    shop(f"CREATE ROUTINE LOAD job ON t {topic.source({'kafka_partitions': '0', 'kafka_offsets': '1'})}")
    assert "offset 1 is out of range, which is 3 to 5" in paused(shop)["ReasonOfStateChanged"]
    shop('ALTER ROUTINE LOAD FOR job FROM KAFKA ("kafka_partitions" = "0", "kafka_offsets" = "OFFSET_BEGINNING")')
    shop("RESUME ROUTINE LOAD FOR job")
    expect(shop, [3, 4])


def test_change_records_and_tombstones(shop, topic):
    shop("CREATE TABLE orders (id INT, status STRING) PRIMARY KEY (id)")
    records = [{"op": "c", "after": {"id": id, "status": "new"}} for id in (1, 2)]
    records += [{"op": "d", "before": {"id": 1}}, None, {"op": "u", "after": {"id": 2, "status": "paid"}}]
    topic.send(record and json.dumps(record) for record in records)
    shop(
        f'CREATE ROUTINE LOAD job ON orders PROPERTIES ("format" = "json", "envelope" = "debezium", '
        f'"desired_concurrent_number" = "3") {topic.source()}'
    )
    wait_until(lambda: json.loads(job(shop)["Progress"])["0"] == "4", "the records")
    assert shop("SELECT * FROM orders") == [(2, "paid")]


def test_tls_and_sasl(server, shop, kafka, topic):
    def create(name, protocol, **more):
        properties = {"security.protocol": protocol} | {key.replace("_", "."): value for key, value in more.items()}
        properties = {f"property.{key}": value for key, value in properties.items()}
        source = topic.source(FROM_START | properties | {"kafka_broker_list": kafka.broker(protocol)})
        return f"CREATE ROUTINE LOAD {name} ON t {source}"

    topic.send(["1"])
    login, trust = (
        {"sasl_username": USER, "sasl_password": PASSWORD},
        {"ssl_ca_location": kafka.certificate("authority.pem")},
    )
    own = {
        "ssl_certificate_location": kafka.certificate("server.pem"),
        "ssl_key_location": kafka.certificate("server.key"),
    }
    shop(create("job", "SASL_PLAINTEXT", sasl_mechanism="PLAIN", **login))
    shop(create("b", "SASL_PLAINTEXT", sasl_mechanism="SCRAM-SHA-256", **login))
    shop(create("c", "SASL_SSL", sasl_mechanism="SCRAM-SHA-512", **login, **trust))
    shop(create("d", "SSL", **trust, **own))
    expect(shop, [1] * 4)
    assert PASSWORD not in shop.text("SHOW ROUTINE LOAD") + server.log()
    for mechanism in ("PLAIN", "SCRAM-SHA-512"):
        assert "cannot log in" in shop.error(
            create("e", "SASL_PLAINTEXT", sasl_mechanism=mechanism, sasl_username=USER, sasl_password="wrong")
        )
    assert "certificate" in shop.error(create("e", "SSL", **own))
    assert "GSSAPI" in shop.error(create("e", "SASL_PLAINTEXT", sasl_mechanism="GSSAPI", **login))


def test_mistakes_are_refused_at_the_start(shop, topic):
    for properties, cause in [
        ({"kafka_topic": "missing"}, "topic `missing`"),
        ({"kafka_partitions": "7"}, "partition 7"),
        ({"kafka_broker_list": f"{LOOPBACK}:{free_port()}"}, "cannot talk to Kafka broker"),
        ({"property.isolation.level": "read_uncommitted"}, "read_committed"),
    ]:
        assert cause in shop.error(f"CREATE ROUTINE LOAD job ON t {topic.source(properties)}")
    assert "avro" in shop.error(f'CREATE ROUTINE LOAD job ON t PROPERTIES ("format" = "avro") {topic.source()}')
    assert shop("SHOW ALL ROUTINE LOAD") == []


def test_a_job_follows_a_partition_to_its_next_leader(shop, kafka):
    kafka.port("kafka2")
    topic = Topic(kafka, num_partitions=2, replica_assignment=[[1, 2], [2, 1]])
    shop(f"CREATE ROUTINE LOAD job ON t {topic.source()}")
    topic.send(["0"], 0)
    topic.send(["1"], 1)
    expect(shop, [0, 1])
    kafka.stop(["kafka2"])
    wait_until(lambda: "cannot talk" in job(shop)["OtherMsg"], "the job to say what is wrong")
    topic.send(["2"], 1)
    expect(shop, [0, 1, 2])
