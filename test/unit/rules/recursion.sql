-- WITH RECURSIVE r(n) AS (SELECT customer FROM orders UNION SELECT amount FROM r JOIN payments ON order_id = n) TABLE r

-- stream_table stores c6
-- recursion: changes are pushed through the recursive term until none are left
-- lost, added to doubted: from the changes
SELECT *, pgtrickle_store.key_hash(c6) FROM (
  SELECT c6, 1, NULL::tid
  FROM (
    SELECT c6
    FROM (
      SELECT c1
      FROM (
        SELECT c1, sum(c8) AS c9
        FROM (
          SELECT c1, c8
          FROM (
            SELECT *, 1 * coalesce(c7, 1) AS c8
            FROM (SELECT r.a2 AS c1, r.w AS c7 FROM source_1_delta r) t1) t2) t3(c1, c8)
        GROUP BY c1) t4
      WHERE (c9 < 0)
      UNION ALL
      SELECT c3
      FROM (
        SELECT c3, c4, sum(c12) AS c13
        FROM (
          SELECT c3, c4, c12
          FROM (
            SELECT *, 1 * coalesce(c11, 1) AS c12
            FROM (SELECT r.ctid AS c10, r.c6 AS c4 FROM stream_table r) t5
            CROSS JOIN (SELECT r.a1 AS c2, r.a2 AS c3, r.w AS c11 FROM source_2_delta r) t6) t7
          WHERE (c2 = c4)) t8(c3, c4, c12)
        GROUP BY c3, c4) t9
      WHERE (c13 < 0)) t10(c6)
    GROUP BY c6) t11
) changes(c6, weight, stored)
ORDER BY 4, weight DESC;
-- lost, added to doubted: from the round before, until there are none
SELECT *, pgtrickle_store.key_hash(c6) FROM (
  SELECT c6, 1, NULL::tid
  FROM (
    SELECT c6
    FROM (
      SELECT c3
      FROM lost t1(c4)
      CROSS JOIN (SELECT r.order_id AS c2, r.amount AS c3 FROM payments r) t2
      WHERE (c2 = c4)) t3(c6)
    GROUP BY c6) t4
  WHERE EXISTS (
    SELECT
    FROM LATERAL (
      SELECT *
      FROM (SELECT r.ctid AS c8, r.c6 AS c7 FROM stream_table r) t5
      WHERE (pgtrickle_store.key_hash(c7) = pgtrickle_store.key_hash(c6) AND coalesce(c7 = c6, c7 IS NOT DISTINCT FROM NULL AND c6 IS NOT DISTINCT FROM NULL))
      OFFSET 0) t6)
    AND NOT EXISTS (
    SELECT
    FROM doubted t7(c9)
    WHERE (pgtrickle_store.key_hash(c6) = pgtrickle_store.key_hash(c9) AND coalesce(c6 = c9, c6 IS NOT DISTINCT FROM NULL AND c9 IS NOT DISTINCT FROM NULL)))
) changes(c6, weight, stored)
ORDER BY 4, weight DESC;
-- found, added to derived: from the changes
WITH wanted1 AS MATERIALIZED (
  SELECT c17
  FROM doubted t1(c17)),
wanted2 AS MATERIALIZED (
  SELECT c19
  FROM doubted t1(c19)),
candidates3 AS MATERIALIZED (
  SELECT c6
  FROM (
    SELECT c6
    FROM (
      SELECT c1
      FROM (
        SELECT c1, sum(c8) AS c9
        FROM (
          SELECT c1, c8
          FROM (
            SELECT *, 1 * coalesce(c7, 1) AS c8
            FROM (SELECT r.a2 AS c1, r.w AS c7 FROM source_1_delta r) t1) t2) t3(c1, c8)
        GROUP BY c1) t4
      WHERE (c9 > 0)
      UNION ALL
      SELECT c3
      FROM (
        SELECT c3, c4, sum(c12) AS c13
        FROM (
          SELECT c3, c4, c12
          FROM (
            SELECT *, 1 * coalesce(c11, 1) AS c12
            FROM (SELECT r.ctid AS c10, r.c6 AS c4 FROM stream_table r) t5
            CROSS JOIN (SELECT r.a1 AS c2, r.a2 AS c3, r.w AS c11 FROM source_2_delta r) t6) t7
          WHERE (c2 = c4)) t8(c3, c4, c12)
        GROUP BY c3, c4) t9
      WHERE (c13 > 0)
        AND NOT EXISTS (
        SELECT
        FROM doubted t10(c14)
        WHERE (pgtrickle_store.key_hash(c4) = pgtrickle_store.key_hash(c14) AND coalesce(c4 = c14, c4 IS NOT DISTINCT FROM NULL AND c14 IS NOT DISTINCT FROM NULL)))
      UNION ALL
      SELECT c1
      FROM (SELECT r.customer AS c1 FROM orders r) t11
      WHERE EXISTS (
        SELECT
        FROM wanted1 t12(c18))
        AND EXISTS (
        SELECT
        FROM wanted1 t13(c18)
        WHERE (c1 = c18))
      UNION ALL
      SELECT c1
      FROM (SELECT r.customer AS c1 FROM orders r) t14
      WHERE EXISTS (
        SELECT
        FROM wanted1 t15(c18)
        WHERE (c18 IS NOT DISTINCT FROM NULL))
        AND (c1 IS NOT DISTINCT FROM NULL)
        AND EXISTS (
        SELECT
        FROM wanted1 t16(c18)
        WHERE (pgtrickle_store.key_hash(c1) = pgtrickle_store.key_hash(c18) AND coalesce(c1 = c18, c1 IS NOT DISTINCT FROM NULL AND c18 IS NOT DISTINCT FROM NULL)))
      UNION ALL
      SELECT c3
      FROM (SELECT r.ctid AS c15, r.c6 AS c4 FROM stream_table r) t17
      CROSS JOIN (SELECT r.order_id AS c2, r.amount AS c3 FROM payments r) t19
      WHERE NOT EXISTS (
        SELECT
        FROM doubted t18(c16)
        WHERE (pgtrickle_store.key_hash(c4) = pgtrickle_store.key_hash(c16) AND coalesce(c4 = c16, c4 IS NOT DISTINCT FROM NULL AND c16 IS NOT DISTINCT FROM NULL)))
        AND (c2 = c4)
        AND EXISTS (
        SELECT
        FROM wanted2 t20(c20))
        AND EXISTS (
        SELECT
        FROM wanted2 t21(c20)
        WHERE (c3 = c20))
      UNION ALL
      SELECT c3
      FROM (SELECT r.ctid AS c15, r.c6 AS c4 FROM stream_table r) t22
      CROSS JOIN (SELECT r.order_id AS c2, r.amount AS c3 FROM payments r) t24
      WHERE NOT EXISTS (
        SELECT
        FROM doubted t23(c16)
        WHERE (pgtrickle_store.key_hash(c4) = pgtrickle_store.key_hash(c16) AND coalesce(c4 = c16, c4 IS NOT DISTINCT FROM NULL AND c16 IS NOT DISTINCT FROM NULL)))
        AND (c2 = c4)
        AND EXISTS (
        SELECT
        FROM wanted2 t25(c20)
        WHERE (c20 IS NOT DISTINCT FROM NULL))
        AND (c3 IS NOT DISTINCT FROM NULL)
        AND EXISTS (
        SELECT
        FROM wanted2 t26(c20)
        WHERE (pgtrickle_store.key_hash(c3) = pgtrickle_store.key_hash(c20) AND coalesce(c3 = c20, c3 IS NOT DISTINCT FROM NULL AND c20 IS NOT DISTINCT FROM NULL)))) t27(c6)
    GROUP BY c6) t28)
SELECT *, pgtrickle_store.key_hash(c6) FROM (
  SELECT c6, 1, NULL::tid
  FROM (
    SELECT c6
    FROM candidates3 t1(c6)
    WHERE EXISTS (
      SELECT
      FROM doubted t2(c21)
      WHERE (pgtrickle_store.key_hash(c6) = pgtrickle_store.key_hash(c21) AND coalesce(c6 = c21, c6 IS NOT DISTINCT FROM NULL AND c21 IS NOT DISTINCT FROM NULL)))
    UNION ALL
    SELECT c6
    FROM candidates3 t3(c6)
    WHERE NOT EXISTS (
      SELECT
      FROM LATERAL (
        SELECT *
        FROM (SELECT r.ctid AS c23, r.c6 AS c22 FROM stream_table r) t4
        WHERE (pgtrickle_store.key_hash(c22) = pgtrickle_store.key_hash(c6) AND coalesce(c22 = c6, c22 IS NOT DISTINCT FROM NULL AND c6 IS NOT DISTINCT FROM NULL))
        OFFSET 0) t5)) t6(c6)
) changes(c6, weight, stored)
ORDER BY 4, weight DESC;
-- found, added to derived: from the round before, until there are none
WITH candidates1 AS MATERIALIZED (
  SELECT c6
  FROM (
    SELECT c6
    FROM (
      SELECT c3
      FROM found t1(c4)
      CROSS JOIN (SELECT r.order_id AS c2, r.amount AS c3 FROM payments r) t2
      WHERE (c2 = c4)) t3(c6)
    GROUP BY c6) t4)
SELECT *, pgtrickle_store.key_hash(c6) FROM (
  SELECT c6, 1, NULL::tid
  FROM (
    SELECT c6
    FROM candidates1 t1(c6)
    WHERE EXISTS (
      SELECT
      FROM doubted t2(c7)
      WHERE (pgtrickle_store.key_hash(c6) = pgtrickle_store.key_hash(c7) AND coalesce(c6 = c7, c6 IS NOT DISTINCT FROM NULL AND c7 IS NOT DISTINCT FROM NULL)))
    UNION ALL
    SELECT c6
    FROM candidates1 t3(c6)
    WHERE NOT EXISTS (
      SELECT
      FROM LATERAL (
        SELECT *
        FROM (SELECT r.ctid AS c9, r.c6 AS c8 FROM stream_table r) t4
        WHERE (pgtrickle_store.key_hash(c8) = pgtrickle_store.key_hash(c6) AND coalesce(c8 = c6, c8 IS NOT DISTINCT FROM NULL AND c6 IS NOT DISTINCT FROM NULL))
        OFFSET 0) t5)) t6(c6)
  WHERE NOT EXISTS (
    SELECT
    FROM derived t7(c10)
    WHERE (pgtrickle_store.key_hash(c6) = pgtrickle_store.key_hash(c10) AND coalesce(c6 = c10, c6 IS NOT DISTINCT FROM NULL AND c10 IS NOT DISTINCT FROM NULL)))
) changes(c6, weight, stored)
ORDER BY 4, weight DESC;
SELECT *, pgtrickle_store.key_hash(c6) FROM (
  SELECT c6, c7, NULL::tid
  FROM derived t1(c6, c7)
  UNION ALL
  SELECT c6, -1, NULL::tid
  FROM doubted t1(c6)
) changes(c6, weight, stored)
ORDER BY 4, weight DESC;
