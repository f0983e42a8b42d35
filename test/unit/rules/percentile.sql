-- SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY amount) FROM payments

-- stage_1 stores c4, c5, c6, c7, c8, c9
-- percentile: each group walks from its old percentile to its new one
-- tagged_changes:
SELECT c23, c24, c25, c26, CASE WHEN c27 THEN -1 ELSE 0 END
FROM (
  SELECT coalesce(sum(c15) FILTER (WHERE true), 0) AS c23, coalesce(sum(c15) FILTER (WHERE NOT (c3 IS NOT DISTINCT FROM NULL)), 0) AS c24, coalesce(sum(c15) FILTER (WHERE c3 < c21), 0) AS c25, coalesce(sum(c15) FILTER (WHERE c3 = c21), 0) AS c26, bool_or(c21 IS NOT DISTINCT FROM NULL) AS c27
  FROM (
    SELECT c3, c15
    FROM (
      SELECT *, 1 * coalesce(c14, 1) AS c15
      FROM (SELECT r.a2 AS c3, r.w AS c14 FROM source_2_delta r) t1) t2) t3(c3, c15)
  LEFT JOIN (
    SELECT *
    FROM (SELECT r.ctid AS c22, r.s1 AS c16, r.s2 AS c17, r.s3 AS c18, r.s4 AS c19, r.s5 AS c20, r.s6 AS c21 FROM stage_1 r) t4
    LIMIT 1) t5 ON true
  GROUP BY ()) t6
WHERE (c27 IS NOT NULL);
SELECT *, (0::bigint) FROM (
  SELECT c18, c19, c20, c21, c22, c23, -1, c24
  FROM tagged_changes t1
  CROSS JOIN (
    SELECT *
    FROM (SELECT r.ctid AS c24, r.s1 AS c18, r.s2 AS c19, r.s3 AS c20, r.s4 AS c21, r.s5 AS c22, r.s6 AS c23 FROM stage_1 r) t2
    OFFSET 0) t3
  UNION ALL
  SELECT c39, c33, c34, c40, c41, c39, 1, NULL::tid
  FROM (
    SELECT *
    FROM (
      SELECT *, CASE WHEN c34 = 0 THEN 0 WHEN c38 < c35 THEN (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c3 = c39)) WHEN c38 < c35 + c36 THEN c36 ELSE (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c3 = c39)) END AS c41
      FROM (
        SELECT *
        FROM (
          SELECT *, CASE WHEN c34 = 0 THEN 0 WHEN c38 < c35 THEN c35 - (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c39 <= c3)
      AND (c3 < c31)) WHEN c38 < c35 + c36 THEN c35 ELSE c35 + c36 + (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c31 < c3)
      AND (c3 < c39)) END AS c40
          FROM (
            SELECT *
            FROM (
              SELECT *, CASE WHEN c34 = 0 THEN NULL WHEN c38 < c35 THEN (SELECT c3
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.amount AS c3 FROM payments r) t1
      WHERE (c3 < c31)
      ORDER BY c3 DESC
      OFFSET c35 - c38 - 1 LIMIT 1) t2) WHEN c38 < c35 + c36 THEN (SELECT c3
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.amount AS c3 FROM payments r) t1
      WHERE (c31 <= c3)
      ORDER BY c3
      OFFSET 0 LIMIT 1) t2) ELSE (SELECT c3
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.amount AS c3 FROM payments r) t1
      WHERE (c31 < c3)
      ORDER BY c3
      OFFSET c38 - c35 - c36 LIMIT 1) t2) END AS c39
              FROM (
                SELECT *, floor(c37)::bigint AS c38
                FROM (
                  SELECT *, greatest(ceil(0.5 * c34::float8), 1) - 1 AS c37
                  FROM (
                    SELECT *, c30 + c17 AS c36
                    FROM (
                      SELECT *, c29 + c16 AS c35
                      FROM (
                        SELECT *, c28 + c15 AS c34
                        FROM (
                          SELECT *, c27 + c14 AS c33
                          FROM tagged_changes t1(c14, c15, c16, c17, c25)
                          CROSS JOIN (
                            SELECT *
                            FROM (SELECT r.ctid AS c32, r.s1 AS c26, r.s2 AS c27, r.s3 AS c28, r.s4 AS c29, r.s5 AS c30, r.s6 AS c31 FROM stage_1 r) t2
                            LIMIT 1) t3) t4) t5) t6) t7) t8) t9) t10
            WHERE (c25 = 0)
            OFFSET 0) t11) t12
        OFFSET 0) t13) t14
    OFFSET 0) t15
) changes(c4, c5, c6, c7, c8, c9, weight, stored)
ORDER BY 9, weight DESC;

-- stream_table stores c4
-- weights: it only filters, projects, joins and unions, so changed rows are all it reads
SELECT *, (0::bigint) FROM (
  SELECT c4, 1 * coalesce(c14, 1), NULL::tid
  FROM (SELECT r.s1 AS c4, r.w AS c14 FROM stage_1_delta r) t1
) changes(c4, weight, stored)
ORDER BY 4, weight DESC;
