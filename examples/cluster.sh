#!/usr/bin/env bash
# Starts a server and three workers on this machine, runs a query on the demo's lake, and stops them again.
# Usage: examples/cluster.sh [FOLDER]    (HYDROFOIL names the binary; SCALE, MYSQL_PORT and CLUSTER_PORT are optional)
set -euo pipefail
hydrofoil=${HYDROFOIL:-hydrofoil}
folder=$(realpath -m "${1:-hydrofoil-cluster}")
mysql_port=${MYSQL_PORT:-9030}
cluster_port=${CLUSTER_PORT:-9020}
HYDROFOIL_CLUSTER_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export HYDROFOIL_CLUSTER_TOKEN

"$hydrofoil" demo --lake-only --scale "${SCALE:-0.1}" --dir "$folder/demo"
echo 'memory_limit = "1 GiB"' > "$folder/worker.toml"

trap 'kill $(jobs -p); wait' EXIT
"$hydrofoil" serve --data-dir "$folder/server" --mysql-port "$mysql_port" --http-port 0 --cluster-port "$cluster_port" &
for worker in 1 2 3; do
    "$hydrofoil" worker --coordinator "127.0.0.1:$cluster_port" --data-dir "$folder/worker$worker" --config "$folder/worker.toml" &
done

sql() { "$hydrofoil" sql --host 127.0.0.1 --port "$mysql_port" "$@"; }
for _ in $(seq 300); do
    (($(sql --format csv -e "SHOW COMPUTE NODES" 2> /dev/null | grep -c ,true,) == 3)) && break
    sleep 0.1
done

sql -e "
    CREATE EXTERNAL CATALOG IF NOT EXISTS lake PROPERTIES (
        'type' = 'unified', 'unified.metastore.type' = 'directory', 'warehouse' = '$folder/demo/warehouse');
    SET distributed_scan_rows = 10000;
    EXPLAIN ANALYZE SELECT o_orderpriority, sum(l_quantity)
    FROM lake.tpch.orders JOIN lake.tpch.lineitem ON l_orderkey = o_orderkey GROUP BY 1;"
