-- SELECT id FROM orders WHERE id > extract(epoch FROM now())::int

-- stage_1 stores c5
-- clock: a value of the time, which later stages see change only when it does
SELECT *, pgtrickle_store.row_hash(c5) FROM (
  SELECT c5, 1, NULL::tid
  FROM (SELECT extract(epoch FROM now())::int) t1(c5)
  UNION ALL
  SELECT c5, -1, c6
  FROM (SELECT r.ctid AS c6, r.s1 AS c5 FROM stage_1 r) t1
) changes(c5, weight, stored)
ORDER BY 4, weight DESC;

-- stream_table stores c0
-- weights: it only filters, projects, joins and unions, so changed rows are all it reads
SELECT *, c0 FROM (
  SELECT c0, 1 * coalesce(c6, 1), NULL::tid
  FROM (
    SELECT *, c0 > (
      SELECT c5
      FROM (SELECT r.s1 AS c5 FROM stage_1 r) t2) AS c4
    FROM (SELECT r.a1 AS c0, r.w AS c6 FROM source_1_delta r) t1) t3
  WHERE (c4)
  UNION ALL
  SELECT c0, 1 * coalesce(c7, 1), NULL::tid
  FROM (
    SELECT *, c0 > c5 AS c4
    FROM (SELECT r.id AS c0 FROM orders r) t1
    CROSS JOIN (SELECT r.s1 AS c5, r.w AS c7 FROM stage_1_delta r) t2) t3
  WHERE (c0 >= (SELECT c5
    FROM (
      SELECT *
      FROM (SELECT r.s1 AS c5, r.w AS c7 FROM stage_1_delta r) t1
      ORDER BY c5
      LIMIT 1) t2) AND c0 <= (SELECT c5
    FROM (
      SELECT *
      FROM (SELECT r.s1 AS c5, r.w AS c7 FROM stage_1_delta r) t1
      ORDER BY c5 DESC
      LIMIT 1) t2))
    AND (c4)
  UNION ALL
  SELECT c0, -1 * coalesce(c8, 1) * coalesce(c7, 1), NULL::tid
  FROM (
    SELECT *, c0 > c5 AS c4
    FROM (
      SELECT c0, c8
      FROM (
        SELECT *, 1 * coalesce(c6, 1) AS c8
        FROM (SELECT r.a1 AS c0, r.w AS c6 FROM source_1_delta r) t1) t2) t3(c0, c8)
    CROSS JOIN (SELECT r.s1 AS c5, r.w AS c7 FROM stage_1_delta r) t4) t5
  WHERE (c0 >= (SELECT c5
    FROM (
      SELECT *
      FROM (SELECT r.s1 AS c5, r.w AS c7 FROM stage_1_delta r) t1
      ORDER BY c5
      LIMIT 1) t2) AND c0 <= (SELECT c5
    FROM (
      SELECT *
      FROM (SELECT r.s1 AS c5, r.w AS c7 FROM stage_1_delta r) t1
      ORDER BY c5 DESC
      LIMIT 1) t2))
    AND (c4)
) changes(c0, weight, stored)
ORDER BY 4, weight DESC;
