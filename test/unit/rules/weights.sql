-- SELECT customer, amount FROM orders JOIN payments ON order_id = id

-- stream_table stores c1, c3
-- weights: it only filters, projects, joins and unions, so changed rows are all it reads
SELECT *, pgtrickle_store.row_hash(c1, c3) FROM (
  SELECT c1, c3, 1 * coalesce(c5, 1), NULL::tid
  FROM (SELECT r.id AS c0, r.customer AS c1 FROM orders r) t1
  CROSS JOIN (SELECT r.a1 AS c2, r.a2 AS c3, r.w AS c5 FROM source_2_delta r) t2
  WHERE (c2 = c0)
  UNION ALL
  SELECT c1, c3, 1 * coalesce(c4, 1), NULL::tid
  FROM (SELECT r.a1 AS c0, r.a2 AS c1, r.w AS c4 FROM source_1_delta r) t1
  CROSS JOIN (SELECT r.order_id AS c2, r.amount AS c3 FROM payments r) t2
  WHERE (c2 = c0)
  UNION ALL
  SELECT c1, c3, -1 * coalesce(c4, 1) * coalesce(c5, 1), NULL::tid
  FROM (SELECT r.a1 AS c0, r.a2 AS c1, r.w AS c4 FROM source_1_delta r) t1
  CROSS JOIN (SELECT r.a1 AS c2, r.a2 AS c3, r.w AS c5 FROM source_2_delta r) t2
  WHERE (c2 = c0)
) changes(c1, c3, weight, stored)
ORDER BY 5, weight DESC;
