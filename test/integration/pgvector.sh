#!/usr/bin/env bash
# pgvector columns in sources and outputs.
# shellcheck source=test/integration/common.sh
source "$(dirname "$0")/common.sh"

near="SELECT id, embedding FROM item WHERE embedding <-> '[0,0,0]' < 20"
centroids='SELECT topic, avg(embedding) FROM item GROUP BY topic'

sql "CREATE EXTENSION pg_trickle; CREATE EXTENSION vector;
     CREATE TABLE item(id int PRIMARY KEY, topic int, embedding vector(3));
     INSERT INTO item SELECT i, i % 3, ARRAY[i, 1, 2] FROM generate_series(1, 30) i"
create near "$near"
create centroids "$centroids"
sql 'CREATE INDEX ON near USING hnsw (embedding vector_l2_ops)'

sql "UPDATE item SET embedding = '[0,0,1]' WHERE id = 25; DELETE FROM item WHERE id < 4;
     INSERT INTO item VALUES (31, 4, NULL), (32, 4, '[5,5,5]')"
expect_delta near "$near"
expect_delta centroids "$centroids"
expect 25 sql "SET enable_seqscan = off; SELECT id FROM near ORDER BY embedding <-> '[0,0,0]' LIMIT 1"
echo "pgvector: tables follow"
