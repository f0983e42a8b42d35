-- SELECT percentile_disc(0.5) WITHIN GROUP (ORDER BY amount) FROM payments

-- stage_1 stores c4, c5, c6, c7, c8, c9
-- percentile: each group walks from its old percentile to its new one
-- tagged_changes:
SELECT c25, c26, c27, c28, c30, 0
FROM (
  SELECT coalesce(sum(c15) FILTER (WHERE true), 0) AS c25, coalesce(sum(c15) FILTER (WHERE NOT (c3 IS NOT DISTINCT FROM NULL)), 0) AS c26, coalesce(sum(c15) FILTER (WHERE c3 < c24), 0) AS c27, coalesce(sum(c15) FILTER (WHERE c3 = c24), 0) AS c28, pgtrickle_store.any_value(c24) AS c30, count(*) > 0 AS c29
  FROM (
    SELECT *, coalesce(c21, c23) AS c24
    FROM (
      SELECT *, pgtrickle_store.any_value(c3) OVER () AS c23
      FROM (
        SELECT c3, c15
        FROM (
          SELECT *, 1 * coalesce(c14, 1) AS c15
          FROM (SELECT r.a2 AS c3, r.w AS c14 FROM source_2_delta r) t1) t2) t3(c3, c15)) t4
    LEFT JOIN (
      SELECT *
      FROM (SELECT r.ctid AS c22, r.s1 AS c16, r.s2 AS c17, r.s3 AS c18, r.s4 AS c19, r.s5 AS c20, r.s6 AS c21 FROM stage_1 r) t5
      LIMIT 1) t6 ON true) t7
  GROUP BY ()) t8
WHERE (c29);
SELECT *, (0::bigint) FROM (
  SELECT c19, c20, c21, c22, c23, c24, -1, c25
  FROM tagged_changes t1
  CROSS JOIN (
    SELECT *
    FROM (SELECT r.ctid AS c25, r.s1 AS c19, r.s2 AS c20, r.s3 AS c21, r.s4 AS c22, r.s5 AS c23, r.s6 AS c24 FROM stage_1 r) t2
    OFFSET 0) t3
  UNION ALL
  SELECT c40, c34, c35, c41, c42, c40, 1, NULL::tid
  FROM (
    SELECT *
    FROM (
      SELECT *, CASE WHEN c35 = 0 THEN 0 WHEN c39 < c36 THEN (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c3 = c40)) WHEN c39 < c36 + c37 THEN c37 ELSE (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c3 = c40)) END AS c42
      FROM (
        SELECT *
        FROM (
          SELECT *, CASE WHEN c35 = 0 THEN 0 WHEN c39 < c36 THEN c36 - (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c40 <= c3)
      AND (c3 < c18)) WHEN c39 < c36 + c37 THEN c36 ELSE c36 + c37 + (SELECT count(*)
    FROM (SELECT r.amount AS c3 FROM payments r) t1
    WHERE (c18 < c3)
      AND (c3 < c40)) END AS c41
          FROM (
            SELECT *
            FROM (
              SELECT *, CASE WHEN c35 = 0 THEN NULL WHEN c39 < c36 THEN (SELECT c3
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.amount AS c3 FROM payments r) t1
      WHERE (c3 < c18)
      ORDER BY c3 DESC
      OFFSET c36 - c39 - 1 LIMIT 1) t2) WHEN c39 < c36 + c37 THEN (SELECT c3
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.amount AS c3 FROM payments r) t1
      WHERE (c18 <= c3)
      ORDER BY c3
      OFFSET 0 LIMIT 1) t2) ELSE (SELECT c3
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.amount AS c3 FROM payments r) t1
      WHERE (c18 < c3)
      ORDER BY c3
      OFFSET c39 - c36 - c37 LIMIT 1) t2) END AS c40
              FROM (
                SELECT *, floor(c38)::bigint AS c39
                FROM (
                  SELECT *, greatest(ceil(0.5 * c35::float8), 1) - 1 AS c38
                  FROM (
                    SELECT *, coalesce(c31, 0) + c17 AS c37
                    FROM (
                      SELECT *, coalesce(c30, 0) + c16 AS c36
                      FROM (
                        SELECT *, coalesce(c29, 0) + c15 AS c35
                        FROM (
                          SELECT *, coalesce(c28, 0) + c14 AS c34
                          FROM tagged_changes t1(c14, c15, c16, c17, c18, c26)
                          LEFT JOIN (
                            SELECT *
                            FROM (SELECT r.ctid AS c33, r.s1 AS c27, r.s2 AS c28, r.s3 AS c29, r.s4 AS c30, r.s5 AS c31, r.s6 AS c32 FROM stage_1 r) t2
                            LIMIT 1) t3 ON true) t4) t5) t6) t7) t8) t9) t10
            WHERE (c26 = 0)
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
