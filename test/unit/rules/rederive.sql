-- SELECT customer, bit_xor(id) FROM orders GROUP BY customer

-- stream_table stores c1, c4
-- rederive: the groups or partitions that changed are evaluated again
WITH affected1 AS MATERIALIZED (
  SELECT c1
  FROM (
    SELECT c1
    FROM (
      SELECT c1, c6
      FROM (
        SELECT *, 1 * coalesce(c5, 1) AS c6
        FROM (SELECT r.a1 AS c0, r.a2 AS c1, r.w AS c5 FROM source_1_delta r) t1) t2) t3(c1, c6)
    GROUP BY c1) t4)
SELECT *, pgtrickle_store.key_hash(c1) FROM (
  SELECT c8, c9, -1, c10
  FROM affected1 t1(c7)
  CROSS JOIN LATERAL (
    SELECT *
    FROM (SELECT r.ctid AS c10, r.c1 AS c8, r.c4 AS c9 FROM stream_table r) t2
    WHERE (pgtrickle_store.key_hash(c8) = pgtrickle_store.key_hash(c7) AND coalesce(c8 = c7, c8 IS NOT DISTINCT FROM NULL AND c7 IS NOT DISTINCT FROM NULL))
    OFFSET 0) t3
  UNION ALL
  SELECT c1, c4, 1, NULL::tid
  FROM (
    SELECT c1, bit_xor(c0) AS c4
    FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t1
    WHERE EXISTS (
      SELECT
      FROM affected1 t2(c12))
      AND EXISTS (
      SELECT
      FROM affected1 t3(c12)
      WHERE (c1 = c12))
    GROUP BY c1) t4
  WHERE EXISTS (
    SELECT
    FROM affected1 t5(c12))
  UNION ALL
  SELECT c1, c4, 1, NULL::tid
  FROM (
    SELECT c1, bit_xor(c0) AS c4
    FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t1
    WHERE EXISTS (
      SELECT
      FROM affected1 t2(c12)
      WHERE (c12 IS NOT DISTINCT FROM NULL))
      AND (c1 IS NOT DISTINCT FROM NULL)
      AND EXISTS (
      SELECT
      FROM affected1 t3(c12)
      WHERE (pgtrickle_store.key_hash(c1) = pgtrickle_store.key_hash(c12) AND coalesce(c1 = c12, c1 IS NOT DISTINCT FROM NULL AND c12 IS NOT DISTINCT FROM NULL)))
    GROUP BY c1) t4
  WHERE EXISTS (
    SELECT
    FROM affected1 t5(c12)
    WHERE (c12 IS NOT DISTINCT FROM NULL))
) changes(c1, c4, weight, stored)
ORDER BY 5, weight DESC;
