-- SELECT id, lag(customer) OVER (ORDER BY id) FROM orders

-- stream_table stores c0, c4
-- frames: the window is evaluated again around the positions that changed
-- tagged_changes:
SELECT c0, false, c8, CASE WHEN c7 OR (SELECT 1
    FROM (
      SELECT *
      FROM (SELECT r.ctid AS c11, r.c0 AS c9, r.c4 AS c10 FROM stream_table r) t1
      WHERE (c9 IS NOT DISTINCT FROM NULL)
      ORDER BY c9
      LIMIT 1) t2) IS NOT NULL THEN -1 ELSE 0 END
FROM (
  SELECT *, lead(false, 1, true) OVER (ORDER BY c0) AS c8, bool_or(c0 IS NOT DISTINCT FROM NULL) OVER () AS c7
  FROM (
    SELECT c0
    FROM (
      SELECT c0, c1, c6
      FROM (
        SELECT *, 1 * coalesce(c5, 1) AS c6
        FROM (SELECT r.a1 AS c0, r.a2 AS c1, r.w AS c5 FROM source_1_delta r) t1) t2) t3(c0, c1, c6)
    GROUP BY c0) t4) t5;
WITH islands1 AS MATERIALIZED (
  SELECT c18, c19, c10, c10
  FROM (
    SELECT *, CASE WHEN c15 THEN c12 ELSE c17 END AS c19
    FROM (
      SELECT *, CASE WHEN c15 THEN c5 ELSE c16 END AS c18
      FROM (
        SELECT *, lag(c5) OVER (ORDER BY c5) AS c16, lag(c12) OVER (ORDER BY c5) AS c17
        FROM (
          SELECT *, lag(c14, 1, true) OVER (ORDER BY c5) AS c15
          FROM (
            SELECT *, c6 OR NOT c7 AND c10 < c13 AS c14
            FROM (
              SELECT *, lead(c12) OVER (ORDER BY c5) AS c13
              FROM (
                SELECT *, coalesce(c11, c5) AS c12
                FROM (
                  SELECT *, coalesce(c9, c5) AS c10
                  FROM tagged_changes t1(c5, c7, c6, c8)
                  LEFT JOIN LATERAL (
                    SELECT c0
                    FROM LATERAL (
                      SELECT *
                      FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t2
                      WHERE (c5 < c0)
                      ORDER BY c0
                      LIMIT 1) t3) t4(c9) ON true) t5
                LEFT JOIN LATERAL (
                  SELECT c0
                  FROM LATERAL (
                    SELECT *
                    FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t6
                    WHERE (c0 < c5)
                    ORDER BY c0 DESC
                    LIMIT 1) t7) t8(c11) ON true) t9
              WHERE (c8 = 0)) t10) t11) t12
        WHERE (c15 OR c14)) t13) t14) t15
  WHERE (c14))
SELECT *, c0 FROM (
  SELECT c24, c25, -1, c26
  FROM islands1 t1(c20, c21, c22, c23)
  CROSS JOIN LATERAL (
    SELECT *
    FROM (SELECT r.ctid AS c26, r.c0 AS c24, r.c4 AS c25 FROM stream_table r) t2
    WHERE (c20 <= c24)
      AND (c24 <= c22)
    OFFSET 0) t3
  UNION ALL
  SELECT c0, c4, 1, NULL::tid
  FROM islands1 t1(c20, c21, c22, c23)
  CROSS JOIN LATERAL (
    SELECT *
    FROM LATERAL (
      SELECT *
      FROM LATERAL (
        SELECT *, lag(c1) OVER (ORDER BY c0) AS c4
        FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t2
        WHERE (c21 <= c0)
          AND (c0 <= c23)) t3) t4
    WHERE (c20 <= c0)
      AND (c0 <= c22)
    OFFSET 0) t5
) changes(c0, c4, weight, stored)
ORDER BY 5, weight DESC;
