-- A shop with text keys, in which a few customers and products have most of the sales. :rows is their number.
CREATE FUNCTION skewed(seed bigint, range int) RETURNS int LANGUAGE sql IMMUTABLE
  RETURN floor(range * power(abs(hashint8(seed) % 1000000) / 1e6::float8, 3));

CREATE TABLE customer (email text PRIMARY KEY, country text NOT NULL, referrer text, score real);
INSERT INTO customer
SELECT 'c' || n || '@shop.test', 'country ' || skewed(n, 30), 'c' || nullif(n / 4, 0) || '@shop.test', n % 97
FROM generate_series(0, :rows / 10) n;

CREATE TABLE product (sku varchar(16) PRIMARY KEY, category text NOT NULL, price numeric(8, 2) NOT NULL);
INSERT INTO product SELECT 'SKU-' || n, 'category ' || n % 40, 1 + n % 500 FROM generate_series(0, 4999) n;

CREATE TABLE sale (
  id bigint PRIMARY KEY, sold timestamp NOT NULL, email text NOT NULL, sku varchar(16) NOT NULL, channel text,
  quantity int NOT NULL, total numeric(10, 2) NOT NULL, weight float8, shipped timestamp
);
CREATE PROCEDURE add_sales(first bigint, last bigint) LANGUAGE sql AS $$
  INSERT INTO sale
  SELECT n, sold, 'c' || skewed(n, :rows / 10) || '@shop.test', 'SKU-' || skewed(5 * n, 5000),
         (ARRAY['web', 'app', 'phone', 'store'])[1 + skewed(7 * n, 5)], 1 + n % 7,
         abs(hashint8(3 * n) % 5000000) * 0.01, abs(hashint8(11 * n) % 90000) * 0.001,
         CASE WHEN n % 20 > 0 THEN sold + abs(hashint8(13 * n) % 400000) * interval '1 s' END
  FROM generate_series(first, last) n, LATERAL (SELECT timestamp '2025-01-01' + n * interval '1 min' AS sold) stamp
$$;
CALL add_sales(1, :rows);
CREATE INDEX ON sale (email);

CREATE FUNCTION price_of(wanted text) RETURNS numeric LANGUAGE sql STABLE
  AS 'SELECT price FROM product WHERE sku = wanted';

-- Half are added, a quarter of the recent ones shipped again, and a quarter of those before them refunded.
CREATE PROCEDURE change(size int) LANGUAGE plpgsql AS $$
DECLARE
  last bigint := (SELECT max(id) FROM sale);
BEGIN
  UPDATE customer SET country = 'country ' || last % 30 WHERE email = 'c' || :rows / 11 || '@shop.test' AND size > 1;
  UPDATE sale SET shipped = sold + interval '1 day', weight = weight * 1.01 WHERE id > last - size / 4;
  DELETE FROM sale WHERE id IN (SELECT id FROM sale ORDER BY id DESC OFFSET size LIMIT size / 4);
  CALL add_sales(last + 1, last + size - size / 4 * 2);
END $$;

-- views
buyers_by_country: SELECT country, count(DISTINCT email), sum(total) FROM sale JOIN customer USING (email) GROUP BY 1
two_distinct: SELECT channel, count(DISTINCT email) AS buyers, count(DISTINCT sku) AS products, avg(weight) FROM sale GROUP BY 1
distinct_pairs: SELECT channel, count(DISTINCT (sku, quantity)) FROM sale GROUP BY 1
weight_by_category: SELECT category, avg(weight), stddev(weight), corr(weight, total) FROM sale JOIN product USING (sku) GROUP BY 1
trend: SELECT regr_slope(total, quantity), regr_r2(total, quantity), covar_samp(weight, quantity) FROM sale
time_to_ship: SELECT channel, avg(shipped - sold), bool_and(shipped IS NOT NULL) FROM sale GROUP BY 1
quartiles: SELECT channel, percentile_disc(ARRAY[0.25, 0.5, 0.75]) WITHIN GROUP (ORDER BY total) FROM sale GROUP BY 1
median_by_category: SELECT category, percentile_cont(0.5) WITHIN GROUP (ORDER BY total) FROM sale JOIN product USING (sku) GROUP BY 1
range_by_category: SELECT category, min(total), max(sold) FROM sale JOIN product USING (sku) GROUP BY 1
hourly_extremes: SELECT date_trunc('hour', sold) AS hour, min(weight), max(weight), count(*) FROM sale GROUP BY 1
last_purchase: SELECT DISTINCT ON (email) email, sku, sold FROM sale ORDER BY email, sold DESC
top_by_country: SELECT * FROM (SELECT country, id, total, dense_rank() OVER (PARTITION BY country ORDER BY total DESC) FROM sale JOIN customer USING (email)) ranked WHERE dense_rank <= 5
best_sellers: SELECT sku, category, sum(quantity) AS sold FROM sale JOIN product USING (sku) GROUP BY 1, 2 ORDER BY 3 DESC, 1 LIMIT 20
second_page: SELECT id, email, total FROM sale WHERE channel = 'app' ORDER BY total DESC, id LIMIT 25 OFFSET 25
next_purchase: SELECT id, lead(sku) OVER (PARTITION BY email ORDER BY sold) FROM sale
nth_purchase: SELECT id, row_number() OVER (PARTITION BY email ORDER BY sold) FROM sale
past_hour: SELECT id, count(*) OVER (PARTITION BY channel ORDER BY sold RANGE interval '1 hour' PRECEDING) FROM sale
cumulative: SELECT day, sum(revenue) OVER (ORDER BY day) FROM (SELECT sold::date AS day, sum(total) AS revenue FROM sale GROUP BY 1) daily
lifetime_value: SELECT email, (SELECT sum(total) FROM sale s WHERE s.email = c.email) AS spent, (SELECT max(sold) FROM sale s WHERE s.email = c.email) AS seen FROM customer c
never_unshipped: SELECT email FROM customer c WHERE NOT EXISTS (SELECT FROM sale s WHERE s.email = c.email AND shipped IS NULL)
most_recent: SELECT id, total FROM sale WHERE sold > (SELECT max(sold) - interval '1 hour' FROM sale)
list_value: SELECT channel, sum(quantity * price_of(sku)) FROM sale GROUP BY 1
referred_sales: WITH RECURSIVE line AS (SELECT email, email AS root FROM customer WHERE referrer IS NULL UNION ALL SELECT c.email, root FROM customer c JOIN line l ON c.referrer = l.email) SELECT root, sum(total) FROM line JOIN sale USING (email) GROUP BY 1
