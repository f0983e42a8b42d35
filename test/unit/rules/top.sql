-- SELECT DISTINCT ON (customer) customer, id FROM orders ORDER BY customer, id

-- stream_table stores c1, c0
-- top: a group's first rows are read again when a change lies among them
-- tagged_changes:
SELECT c1, 0 + (c1 IS NOT DISTINCT FROM NULL)::int * 1
FROM (
  SELECT DISTINCT ON (c1) *
  FROM (
    SELECT c0, c1, c5
    FROM (
      SELECT *, 1 * coalesce(c4, 1) AS c5
      FROM (SELECT r.a1 AS c0, r.a2 AS c1, r.w AS c4 FROM source_1_delta r) t1) t2) t3(c0, c1, c5)
  ORDER BY c1, c0) t4
WHERE NOT EXISTS (
  SELECT
  FROM LATERAL (
    SELECT *
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.ctid AS c8, r.c1 AS c6, r.c0 AS c7 FROM stream_table r) t5
      WHERE (pgtrickle_store.key_hash(c6) = pgtrickle_store.key_hash(c1) AND coalesce(c6 = c1, c6 IS NOT DISTINCT FROM NULL AND c1 IS NOT DISTINCT FROM NULL))
      LIMIT 1) t6
    WHERE (CASE WHEN (c7 IS NOT DISTINCT FROM NULL) <> (c0 IS NOT DISTINCT FROM NULL) THEN c0 IS NOT DISTINCT FROM NULL WHEN NOT c7 = c0 THEN c7 < c0 ELSE false END)
    OFFSET 0) t7);
SELECT *, c1 FROM (
  SELECT c6, c7, -1, c8
  FROM tagged_changes t1(c5)
  CROSS JOIN LATERAL (
    SELECT *
    FROM (SELECT r.ctid AS c8, r.c1 AS c6, r.c0 AS c7 FROM stream_table r) t2
    WHERE (pgtrickle_store.key_hash(c6) = pgtrickle_store.key_hash(c5) AND coalesce(c6 = c5, c6 IS NOT DISTINCT FROM NULL AND c5 IS NOT DISTINCT FROM NULL))
    OFFSET 0) t3
  UNION ALL
  SELECT c1, c0, 1, NULL::tid
  FROM tagged_changes t1(c4, c9)
  CROSS JOIN LATERAL (
    SELECT *
    FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t2
    WHERE (c1 = c4)
    ORDER BY c0
    LIMIT 1) t3
  WHERE (c9 = 0)
) changes(c1, c0, weight, stored)
ORDER BY 5, weight DESC;
