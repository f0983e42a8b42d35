-- SELECT id, lag(customer) OVER (ORDER BY id) FROM orders

-- stream_table stores c0, c4
-- frames: the window is evaluated again around the positions that changed
-- tagged_changes:
SELECT c0, false, c7, CASE WHEN 0 = -1 THEN -1 ELSE 0 + c11 END
FROM (
  SELECT *, bit_or((c0 IS NOT DISTINCT FROM NULL OR (SELECT 1
    FROM (
      SELECT *
      FROM (SELECT r.ctid AS c10, r.c0 AS c8, r.c4 AS c9 FROM stream_table r) t1
      WHERE (c8 IS NOT DISTINCT FROM NULL)
      ORDER BY c8
      LIMIT 1) t2) IS NOT NULL)::int * 16) OVER () AS c11
  FROM (
    SELECT *, lead(false, 1, true) OVER (ORDER BY c0) AS c7
    FROM (
      SELECT c0
      FROM (
        SELECT c0, c1, c6
        FROM (
          SELECT *, 1 * coalesce(c5, 1) AS c6
          FROM (SELECT r.a1 AS c0, r.a2 AS c1, r.w AS c5 FROM source_1_delta r) t1) t2) t3(c0, c1, c6)
      GROUP BY c0) t4) t5) t6;
WITH islands1 AS MATERIALIZED (
  SELECT c22, c23, c12, c12
  FROM (
    SELECT *, CASE WHEN c19 THEN c16 ELSE c21 END AS c23
    FROM (
      SELECT *, CASE WHEN c19 THEN c5 ELSE c20 END AS c22
      FROM (
        SELECT *, lag(c5) OVER (ORDER BY c5) AS c20, lag(c16) OVER (ORDER BY c5) AS c21
        FROM (
          SELECT *, lag(c18, 1, true) OVER (ORDER BY c5) AS c19
          FROM (
            SELECT *, c6 OR NOT c7 AND CASE WHEN (c12 IS NOT DISTINCT FROM NULL) <> (c17 IS NOT DISTINCT FROM NULL) THEN c17 IS NOT DISTINCT FROM NULL WHEN NOT c12 = c17 THEN c12 < c17 ELSE false END AS c18
            FROM (
              SELECT *, lead(c16) OVER (ORDER BY c5) AS c17
              FROM (
                SELECT *, CASE WHEN c15 THEN c14 ELSE c5 END AS c16
                FROM (
                  SELECT *, CASE WHEN c11 THEN c10 ELSE c5 END AS c12
                  FROM tagged_changes t1(c5, c7, c6, c8)
                  LEFT JOIN LATERAL (
                    SELECT c0, c9
                    FROM LATERAL (
                      SELECT *
                      FROM (
                        SELECT *, true AS c9
                        FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t2) t3
                      WHERE (c5 < c0)
                      ORDER BY c0
                      LIMIT 1) t4) t5(c10, c11) ON true) t6
                LEFT JOIN LATERAL (
                  SELECT c0, c13
                  FROM LATERAL (
                    SELECT *
                    FROM (
                      SELECT *, true AS c13
                      FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t7) t8
                    WHERE (c0 < c5)
                    ORDER BY c0 DESC
                    LIMIT 1) t9) t10(c14, c15) ON true) t11
              WHERE (c8 = 0)) t12) t13) t14
        WHERE (c19 OR c18)) t15) t16) t17
  WHERE (c18))
SELECT *, c0 FROM (
  SELECT c28, c29, -1, c30
  FROM islands1 t1(c24, c25, c26, c27)
  CROSS JOIN LATERAL (
    SELECT *
    FROM (SELECT r.ctid AS c30, r.c0 AS c28, r.c4 AS c29 FROM stream_table r) t2
    WHERE (c24 <= c28)
      AND (c28 <= c26)
    OFFSET 0) t3
  UNION ALL
  SELECT c0, c4, 1, NULL::tid
  FROM islands1 t1(c24, c25, c26, c27)
  CROSS JOIN LATERAL (
    SELECT *
    FROM LATERAL (
      SELECT *
      FROM LATERAL (
        SELECT *, lag(c1) OVER (ORDER BY c0) AS c4
        FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t2
        WHERE (c25 <= c0)
          AND (c0 <= c27)) t3) t4
    WHERE (NOT CASE WHEN (c0 IS NOT DISTINCT FROM NULL) <> (c24 IS NOT DISTINCT FROM NULL) THEN c24 IS NOT DISTINCT FROM NULL WHEN NOT c0 = c24 THEN c0 < c24 ELSE false END AND NOT CASE WHEN (c26 IS NOT DISTINCT FROM NULL) <> (c0 IS NOT DISTINCT FROM NULL) THEN c0 IS NOT DISTINCT FROM NULL WHEN NOT c26 = c0 THEN c26 < c0 ELSE false END)
    OFFSET 0) t5
) changes(c0, c4, weight, stored)
ORDER BY 5, weight DESC;
