-- 22 questions after CH-benCHmark's, each after a line "-- N: title". As there, no column ties stock to its supplier or a
-- customer to a nation: both follow from an expression. Tables have no order, so none has an ORDER BY.

-- 1: delivered lines by position
SELECT ol_number, sum(ol_quantity) AS quantity, sum(ol_amount) AS amount, avg(ol_quantity) AS mean_quantity,
  avg(ol_amount) AS mean_amount, count(*) AS lines
FROM order_line WHERE ol_delivery_d > '2007-01-02'
GROUP BY ol_number;

-- 2: the European supplier with the least of an item
SELECT su_suppkey, su_name, n_name, i_id, i_name, su_address, su_phone, su_comment
FROM item JOIN stock ON s_i_id = i_id JOIN supplier ON su_suppkey = mod(s_w_id * s_i_id, 10000)
  JOIN nation ON n_nationkey = su_nationkey JOIN region ON r_regionkey = n_regionkey
  JOIN (
    SELECT s_i_id AS scarce_item, min(s_quantity) AS least_held
    FROM stock JOIN supplier ON su_suppkey = mod(s_w_id * s_i_id, 10000)
      JOIN nation ON n_nationkey = su_nationkey JOIN region ON r_regionkey = n_regionkey
    WHERE r_name LIKE 'Europ%'
    GROUP BY s_i_id) scarce ON scarce_item = i_id AND least_held = s_quantity
WHERE i_data LIKE '%b' AND r_name LIKE 'Europ%';

-- 3: the value of open orders from some states
SELECT ol_o_id, ol_w_id, ol_d_id, sum(ol_amount) AS revenue, o_entry_d
FROM customer JOIN oorder ON (o_w_id, o_d_id, o_c_id) = (c_w_id, c_d_id, c_id)
  JOIN new_order ON (no_w_id, no_d_id, no_o_id) = (o_w_id, o_d_id, o_id)
  JOIN order_line ON (ol_w_id, ol_d_id, ol_o_id) = (o_w_id, o_d_id, o_id)
WHERE c_state LIKE 'A%' AND o_entry_d > '2007-01-02'
GROUP BY ol_o_id, ol_w_id, ol_d_id, o_entry_d;

-- 4: delivered orders by size
SELECT o_ol_cnt, count(*) AS orders
FROM oorder
WHERE EXISTS (
  SELECT FROM order_line WHERE (ol_w_id, ol_d_id, ol_o_id) = (o_w_id, o_d_id, o_id) AND ol_delivery_d >= o_entry_d)
GROUP BY o_ol_cnt;

-- 5: revenue through local suppliers
SELECT n_name, sum(ol_amount) AS revenue
FROM customer JOIN oorder ON (o_w_id, o_d_id, o_c_id) = (c_w_id, c_d_id, c_id)
  JOIN order_line ON (ol_w_id, ol_d_id, ol_o_id) = (o_w_id, o_d_id, o_id)
  JOIN stock ON (s_w_id, s_i_id) = (ol_w_id, ol_i_id)
  JOIN supplier ON su_suppkey = mod(s_w_id * s_i_id, 10000) AND su_nationkey = ascii(substr(c_state, 1, 1))
  JOIN nation ON n_nationkey = su_nationkey JOIN region ON r_regionkey = n_regionkey
WHERE r_name = 'Europe' AND o_entry_d >= '2007-01-02'
GROUP BY n_name;

-- 6: delivered revenue
SELECT sum(ol_amount) AS revenue
FROM order_line
WHERE ol_delivery_d >= '1999-01-01' AND ol_delivery_d < '2020-01-01' AND ol_quantity BETWEEN 1 AND 100000;

-- 7: trade between two nations
SELECT su_nationkey AS supplier_nation, substr(c_state, 1, 1) AS customer_nation, extract(year FROM o_entry_d) AS year,
  sum(ol_amount) AS revenue
FROM supplier JOIN stock ON mod(s_w_id * s_i_id, 10000) = su_suppkey
  JOIN order_line ON (ol_supply_w_id, ol_i_id) = (s_w_id, s_i_id)
  JOIN oorder ON (o_w_id, o_d_id, o_id) = (ol_w_id, ol_d_id, ol_o_id)
  JOIN customer ON (c_w_id, c_d_id, c_id) = (o_w_id, o_d_id, o_c_id)
  JOIN nation seller ON seller.n_nationkey = su_nationkey
  JOIN nation buyer ON buyer.n_nationkey = ascii(substr(c_state, 1, 1))
WHERE (seller.n_name = 'Germany' AND buyer.n_name = 'Cambodia') OR (seller.n_name = 'Cambodia' AND buyer.n_name = 'Germany')
GROUP BY 1, 2, 3;

-- 8: one nation's share of a region's market
SELECT extract(year FROM o_entry_d) AS year,
  sum(CASE WHEN seller.n_name = 'Germany' THEN ol_amount ELSE 0 END) / sum(ol_amount) AS share
FROM item JOIN stock ON s_i_id = i_id JOIN supplier ON su_suppkey = mod(s_w_id * s_i_id, 10000)
  JOIN order_line ON (ol_supply_w_id, ol_i_id) = (s_w_id, s_i_id) AND ol_i_id = i_id
  JOIN oorder ON (o_w_id, o_d_id, o_id) = (ol_w_id, ol_d_id, ol_o_id)
  JOIN customer ON (c_w_id, c_d_id, c_id) = (o_w_id, o_d_id, o_c_id)
  JOIN nation buyer ON buyer.n_nationkey = ascii(substr(c_state, 1, 1))
  JOIN region ON r_regionkey = buyer.n_regionkey JOIN nation seller ON seller.n_nationkey = su_nationkey
WHERE ol_i_id < 1000 AND r_name = 'Europe' AND i_data LIKE '%b'
GROUP BY 1;

-- 9: revenue from some items, by nation and year
SELECT n_name, extract(year FROM o_entry_d) AS year, sum(ol_amount) AS revenue
FROM item JOIN order_line ON ol_i_id = i_id JOIN stock ON (s_w_id, s_i_id) = (ol_supply_w_id, ol_i_id)
  JOIN supplier ON su_suppkey = mod(s_w_id * s_i_id, 10000) JOIN nation ON n_nationkey = su_nationkey
  JOIN oorder ON (o_w_id, o_d_id, o_id) = (ol_w_id, ol_d_id, ol_o_id)
WHERE i_data LIKE '%bb'
GROUP BY 1, 2;

-- 10: delivered revenue by customer
SELECT c_id, c_last, sum(ol_amount) AS revenue, c_city, c_phone, n_name
FROM customer JOIN oorder ON (o_w_id, o_d_id, o_c_id) = (c_w_id, c_d_id, c_id)
  JOIN order_line ON (ol_w_id, ol_d_id, ol_o_id) = (o_w_id, o_d_id, o_id)
  JOIN nation ON n_nationkey = ascii(substr(c_state, 1, 1))
WHERE o_entry_d >= '2007-01-02' AND o_entry_d <= ol_delivery_d
GROUP BY c_id, c_last, c_city, c_phone, n_name;

-- 11: a nation's most ordered stock
SELECT s_i_id, sum(s_order_cnt) AS orders
FROM stock JOIN supplier ON su_suppkey = mod(s_w_id * s_i_id, 10000) JOIN nation ON n_nationkey = su_nationkey
WHERE n_name = 'Germany'
GROUP BY s_i_id
HAVING sum(s_order_cnt) > (
  SELECT sum(s_order_cnt) * 0.005
  FROM stock JOIN supplier ON su_suppkey = mod(s_w_id * s_i_id, 10000) JOIN nation ON n_nationkey = su_nationkey
  WHERE n_name = 'Germany');

-- 12: delivered lines by carrier
SELECT o_ol_cnt, sum(CASE WHEN o_carrier_id IN (1, 2) THEN 1 ELSE 0 END) AS express_lines,
  sum(CASE WHEN o_carrier_id NOT IN (1, 2) THEN 1 ELSE 0 END) AS other_lines
FROM oorder JOIN order_line ON (ol_w_id, ol_d_id, ol_o_id) = (o_w_id, o_d_id, o_id)
WHERE o_entry_d <= ol_delivery_d AND ol_delivery_d < '2020-01-01'
GROUP BY o_ol_cnt;

-- 13: customers by their number of orders
SELECT orders, count(*) AS customers
FROM (
  SELECT c_id, count(o_id) AS orders
  FROM customer LEFT JOIN oorder ON (o_w_id, o_d_id, o_c_id) = (c_w_id, c_d_id, c_id) AND o_carrier_id > 8
  GROUP BY c_id) counted
GROUP BY orders;

-- 14: the share of promoted items
SELECT 100.00 * sum(CASE WHEN i_data LIKE 'PR%' THEN ol_amount ELSE 0 END) / (1 + sum(ol_amount)) AS promoted
FROM order_line JOIN item ON i_id = ol_i_id
WHERE ol_delivery_d >= '2007-01-02' AND ol_delivery_d < '2020-01-02';

-- 15: the top supplier
WITH sales AS (
  SELECT mod(s_w_id * s_i_id, 10000) AS seller, sum(ol_amount) AS revenue
  FROM order_line JOIN stock ON (s_w_id, s_i_id) = (ol_supply_w_id, ol_i_id)
  WHERE ol_delivery_d >= '2007-01-02'
  GROUP BY 1)
SELECT su_suppkey, su_name, su_address, su_phone, revenue
FROM supplier JOIN sales ON seller = su_suppkey
WHERE revenue = (SELECT max(revenue) FROM sales);

-- 16: how many reliable suppliers each item has
SELECT i_name, substr(i_data, 1, 3) AS brand, i_price, count(DISTINCT mod(s_w_id * s_i_id, 10000)) AS suppliers
FROM stock JOIN item ON i_id = s_i_id
WHERE i_data NOT LIKE 'zz%' AND mod(s_w_id * s_i_id, 10000) NOT IN (SELECT su_suppkey FROM supplier WHERE su_comment LIKE '%bad%')
GROUP BY 1, 2, 3;

-- 17: revenue from small lines
SELECT sum(ol_amount) / 2.0 AS yearly
FROM order_line JOIN (
  SELECT i_id, avg(ol_quantity) AS usual FROM item JOIN order_line ON ol_i_id = i_id WHERE i_data LIKE '%b' GROUP BY i_id
) sizes ON i_id = ol_i_id
WHERE ol_quantity < usual;

-- 18: large orders
SELECT c_last, c_id, o_id, o_entry_d, o_ol_cnt, sum(ol_amount) AS amount
FROM customer JOIN oorder ON (o_w_id, o_d_id, o_c_id) = (c_w_id, c_d_id, c_id)
  JOIN order_line ON (ol_w_id, ol_d_id, ol_o_id) = (o_w_id, o_d_id, o_id)
GROUP BY o_id, o_w_id, o_d_id, c_id, c_last, o_entry_d, o_ol_cnt
HAVING sum(ol_amount) > 200;

-- 19: revenue from three kinds of line
SELECT sum(ol_amount) AS revenue
FROM order_line, item
WHERE (ol_i_id = i_id AND i_data LIKE '%a' AND ol_quantity BETWEEN 1 AND 10 AND i_price BETWEEN 1 AND 400000 AND ol_w_id IN (1, 2, 3))
  OR (ol_i_id = i_id AND i_data LIKE '%b' AND ol_quantity BETWEEN 1 AND 10 AND i_price BETWEEN 1 AND 400000 AND ol_w_id IN (1, 2, 4))
  OR (ol_i_id = i_id AND i_data LIKE '%c' AND ol_quantity BETWEEN 1 AND 10 AND i_price BETWEEN 1 AND 400000 AND ol_w_id IN (1, 5, 3));

-- 20: a nation's suppliers with too much stock
SELECT su_name, su_address
FROM supplier JOIN nation ON n_nationkey = su_nationkey
WHERE n_name = 'Germany' AND su_suppkey IN (
  SELECT mod(s_i_id * s_w_id, 10000)
  FROM stock JOIN item ON i_id = s_i_id JOIN order_line ON ol_i_id = s_i_id
  WHERE ol_delivery_d > '2010-05-23' AND i_data LIKE 'c%'
  GROUP BY s_i_id, s_w_id, s_quantity
  HAVING 2 * s_quantity > sum(ol_quantity));

-- 21: a nation's suppliers whose line came last
SELECT su_name, count(*) AS late_lines
FROM supplier JOIN nation ON n_nationkey = su_nationkey JOIN stock ON mod(s_w_id * s_i_id, 10000) = su_suppkey
  JOIN order_line late ON (late.ol_w_id, late.ol_i_id) = (s_w_id, s_i_id)
  JOIN oorder ON (o_w_id, o_d_id, o_id) = (late.ol_w_id, late.ol_d_id, late.ol_o_id)
WHERE n_name = 'Germany' AND late.ol_delivery_d > o_entry_d AND NOT EXISTS (
  SELECT FROM order_line later
  WHERE (later.ol_w_id, later.ol_d_id, later.ol_o_id) = (late.ol_w_id, late.ol_d_id, late.ol_o_id)
    AND later.ol_delivery_d > late.ol_delivery_d)
GROUP BY su_name;

-- 22: customers in credit who have never ordered
SELECT substr(c_state, 1, 1) AS country, count(*) AS customers, sum(c_balance) AS balance
FROM customer
WHERE substr(c_phone, 1, 1) IN ('1', '2', '3', '4', '5', '6', '7')
  AND c_balance > (
    SELECT avg(c_balance) FROM customer WHERE c_balance > 0 AND substr(c_phone, 1, 1) IN ('1', '2', '3', '4', '5', '6', '7'))
  AND NOT EXISTS (SELECT FROM oorder WHERE (o_w_id, o_d_id, o_c_id) = (c_w_id, c_d_id, c_id))
GROUP BY 1;
