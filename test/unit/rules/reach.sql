-- SELECT id FROM orders WHERE NOT EXISTS (SELECT FROM payments WHERE order_id = id)

-- stream_table stores c0
-- reach: rows whose outer join or subquery reaches a changed row are evaluated again
WITH pg_trickle_changed_1 AS MATERIALIZED (
  SELECT c2
  FROM (
    SELECT c2
    FROM (
      SELECT c2
      FROM (SELECT r.a1 AS c2, r.w AS c4 FROM source_2_delta r) t1) t2(c2)
    GROUP BY c2) t3)
SELECT *, c0 FROM (
  SELECT c0, 1, NULL::tid
  FROM (SELECT r.id AS c0 FROM orders r) t1
  WHERE NOT EXISTS (
    SELECT
    FROM (SELECT r.order_id AS c2 FROM payments r) t2
    WHERE (c2 = c0))
    AND EXISTS (
    SELECT
    FROM pg_trickle_changed_1 t3(c2))
    AND EXISTS (
    SELECT
    FROM pg_trickle_changed_1 t4(c2)
    WHERE (c2 = c0))
  UNION ALL
  SELECT c0, -1, c6
  FROM (SELECT r.ctid AS c6, r.c0 AS c0 FROM stream_table r) t1
  WHERE EXISTS (
    SELECT
    FROM pg_trickle_changed_1 t2(c2))
    AND EXISTS (
    SELECT
    FROM pg_trickle_changed_1 t3(c2)
    WHERE (c2 = c0))
  UNION ALL
  SELECT c0, 1 * coalesce(c7, 1), NULL::tid
  FROM (SELECT r.a1 AS c0, r.w AS c7 FROM source_1_delta r) t1
  WHERE NOT EXISTS (
    SELECT
    FROM (SELECT r.order_id AS c2 FROM payments r) t2
    WHERE (c2 = c0))
    AND NOT EXISTS (
    SELECT
    FROM pg_trickle_changed_1 t3(c2)
    WHERE (c2 = c0))
) changes(c0, weight, stored)
ORDER BY 4, weight DESC;
