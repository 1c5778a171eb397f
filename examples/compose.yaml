# A server and three workers. Root needs a password before the server listens beyond loopback:
#   export HYDROFOIL_CLUSTER_TOKEN=$(openssl rand -hex 32)
#   docker compose run --rm server sql --data-dir /data/server -e "SET PASSWORD = '...'"
#   docker compose up
x-node: &node
  build: { context: .., dockerfile: examples/Dockerfile }
  environment:
    HYDROFOIL_CLUSTER_TOKEN: ${HYDROFOIL_CLUSTER_TOKEN:?set it to a long random secret}
  mem_limit: 4g

services:
  server:
    <<: *node
    command: serve --data-dir /data/server --bind 0.0.0.0 --cluster-port 9020
    ports: ["127.0.0.1:9030:9030", "127.0.0.1:8030:8030"]
    volumes: ["server:/data"]
  worker1: &worker
    <<: *node
    command: worker --coordinator server:9020 --data-dir /data/worker
    stop_grace_period: 5m
    # A worker's folder may hold the only copies of tables.
    volumes: ["worker1:/data"]
  worker2: { <<: *worker, volumes: ["worker2:/data"] }
  worker3: { <<: *worker, volumes: ["worker3:/data"] }

volumes: { server: {}, worker1: {}, worker2: {}, worker3: {} }
