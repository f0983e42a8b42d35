-- SELECT customer, sum(id) FROM orders GROUP BY customer

-- stage_1 stores c1, c4, c7, c10
-- accumulate: changes are added to each group's stored counts, sums and extremes
WITH merged1 AS MATERIALIZED (
  SELECT c23, c4, c7, c10, c16, c13, c8, c11, c15, c20, c24
  FROM (
    SELECT *, CASE WHEN c20 IS NULL THEN c15 ELSE c16 END AS c23, (coalesce(c8, 0) + coalesce(c9, 0)) AS c7, (coalesce(c11, 0) + coalesce(c12, 0)) AS c10, CASE WHEN (coalesce(c11, 0) + coalesce(c12, 0)) > 0 THEN coalesce(c13 + c14, c13, c14) END AS c4, (false) IS TRUE AS c24
    FROM (
      SELECT c1, c6, c9, c12, c14
      FROM (
        SELECT c1, bool_or(c5 < 0) AS c6, sum(c5) AS c9, sum(c5) FILTER (WHERE c0 IS DISTINCT FROM NULL) AS c12, sum(c0::bigint * c5)::bigint AS c14
        FROM (
          SELECT *, c22 AS c5
          FROM (
            SELECT c0, c1, c22
            FROM (
              SELECT *, 1 * coalesce(c21, 1) AS c22
              FROM (SELECT r.a1 AS c0, r.a2 AS c1, r.w AS c21 FROM source_1_delta r) t1) t2) t3(c0, c1, c22)) t4
        GROUP BY c1) t5) t6(c15, c6, c9, c12, c14)
    LEFT JOIN LATERAL (
      SELECT *
      FROM (SELECT r.ctid AS c20, r.s1 AS c16, r.s2 AS c13, r.s3 AS c8, r.s4 AS c11 FROM stage_1 r) t7
      WHERE (pgtrickle_store.key_hash(c16) = pgtrickle_store.key_hash(c15) AND coalesce(c16 = c15, c16 IS NOT DISTINCT FROM NULL AND c15 IS NOT DISTINCT FROM NULL))
      LIMIT 1) t8 ON true) t9)
SELECT *, pgtrickle_store.key_hash(c1) FROM (
  SELECT c16, c13, c8, c11, -1, c20
  FROM merged1 t1(c23, c4, c7, c10, c16, c13, c8, c11, c15, c20, c24)
  WHERE (c20 IS NOT NULL)
  UNION ALL
  SELECT c23, c4, c7, c10, 1, NULL::tid
  FROM merged1 t1(c23, c4, c7, c10, c16, c13, c8, c11, c15, c20, c24)
  WHERE (c7 > 0)
    AND (NOT c24)
) changes(c1, c4, c7, c10, weight, stored)
ORDER BY 7, weight DESC;

-- stream_table stores c1, c4
-- weights: it only filters, projects, joins and unions, so changed rows are all it reads
SELECT *, c1 FROM (
  SELECT c1, c4, 1 * coalesce(c15, 1), NULL::tid
  FROM (SELECT r.s1 AS c1, r.s2 AS c4, r.w AS c15 FROM stage_1_delta r) t1
) changes(c1, c4, weight, stored)
ORDER BY 5, weight DESC;
