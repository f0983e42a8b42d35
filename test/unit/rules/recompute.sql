-- SELECT id FROM orders WHERE random() < 0.5

-- stream_table stores c0
-- recompute: because of random()
SELECT *, c0 FROM (
  SELECT c0, 1, NULL::tid
  FROM (SELECT r.id AS c0 FROM orders r) t1
  WHERE (random() < 0.5)
  UNION ALL
  SELECT c0, -1, c4
  FROM (SELECT r.ctid AS c4, r.c0 AS c0 FROM stream_table r) t1
) changes(c0, weight, stored)
ORDER BY 4, weight DESC;
