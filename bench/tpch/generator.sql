-- Data in the shape of TPC-H. It is not the official generator's, so results are not TPC-H results.
-- Every value is a hash of its row's key, a salt for its column and a fixed seed: each run sees the same rows.

CREATE TABLE region (r_regionkey int, r_name text);
CREATE TABLE nation (n_nationkey int, n_name text, n_regionkey int);
CREATE TABLE supplier (s_suppkey int, s_name text, s_address text, s_nationkey int, s_phone text,
  s_acctbal numeric(15, 2), s_comment text);
CREATE TABLE customer (c_custkey int, c_name text, c_address text, c_nationkey int, c_phone text,
  c_acctbal numeric(15, 2), c_mktsegment text, c_comment text);
CREATE TABLE part (p_partkey int, p_name text, p_mfgr text, p_brand text, p_type text, p_size int,
  p_container text, p_comment text);
CREATE TABLE partsupp (ps_partkey int, ps_suppkey int, ps_offer int, ps_availqty int,
  ps_supplycost numeric(15, 2), ps_comment text);
CREATE TABLE orders (o_orderkey int, o_custkey int, o_orderstatus text, o_totalprice numeric(15, 2),
  o_orderdate date, o_orderpriority text, o_shippriority int, o_comment text);
CREATE TABLE lineitem (l_orderkey int, l_linenumber int, l_partkey int, l_suppkey int,
  l_quantity numeric(15, 2), l_extendedprice numeric(15, 2), l_discount numeric(15, 2), l_tax numeric(15, 2),
  l_returnflag text, l_linestatus text, l_shipdate date, l_commitdate date, l_receiptdate date,
  l_shipinstruct text, l_shipmode text, l_comment text);

-- A number from 0 to choices - 1.
CREATE FUNCTION draw(key int, salt int, choices int) RETURNS int LANGUAGE sql IMMUTABLE
  RETURN (hashint8extended(key, 20240229 + salt) & 9223372036854775807) % choices;

CREATE FUNCTION one_of(key int, salt int, VARIADIC words text[]) RETURNS text LANGUAGE sql IMMUTABLE
  RETURN words[1 + draw(key, salt, cardinality(words))];

CREATE FUNCTION phone(key int, nation int) RETURNS text LANGUAGE sql IMMUTABLE
  RETURN (10 + nation)::text || '-' || (1000000 + draw(key, 1, 9000000))::text;

-- A part has four offers, 0 to 3, each from a different quarter of the suppliers.
CREATE FUNCTION offering_supplier(part int, offer int, suppliers int, salt int DEFAULT 2) RETURNS int
  LANGUAGE sql IMMUTABLE
  RETURN 1 + offer * (suppliers / 4) + draw(part * 4 + offer, salt, suppliers / 4);

CREATE PROCEDURE add_orders(amount int) LANGUAGE plpgsql AS $$
DECLARE
  newest int := (SELECT coalesce(max(o_orderkey), 0) FROM orders);
  customers int := (SELECT count(*) FROM customer);
  parts int := (SELECT count(*) FROM part);
  suppliers int := (SELECT count(*) FROM supplier);
  today date := '1995-06-17';
BEGIN
  -- A third of the customers never order.
  INSERT INTO orders
  SELECT k, 3 * draw(k, 10, customers / 3) + 1 + draw(k, 11, 2),
    CASE WHEN placed + 121 <= today THEN 'F' WHEN placed >= today THEN 'O' ELSE 'P' END,
    1000 + draw(k, 13, 30000000) * 0.01, placed,
    one_of(k, 14, '1-URGENT', '2-HIGH', '3-MEDIUM', '4-NOT SPECIFIED', '5-LOW'), 0,
    CASE draw(k, 15, 100) WHEN 0 THEN 'special packing requests ' ELSE 'plain ' END || md5(k::text)
  FROM generate_series(newest + 1, newest + amount) k,
    LATERAL (SELECT date '1992-01-01' + draw(k, 12, 2406) AS placed) dates;

  INSERT INTO lineitem
  SELECT o_orderkey, line, part, offering_supplier(part, draw(k, 21, 3), suppliers),
    quantity, quantity * (900 + part % 1000), draw(k, 23, 11) * 0.01, draw(k, 24, 9) * 0.01,
    CASE WHEN received <= today THEN one_of(k, 25, 'R', 'A') ELSE 'N' END,
    CASE WHEN shipped <= today THEN 'F' ELSE 'O' END,
    shipped, o_orderdate + 30 + draw(k, 28, 61), received,
    one_of(k, 29, 'DELIVER IN PERSON', 'COLLECT COD', 'NONE', 'TAKE BACK RETURN'),
    one_of(k, 30, 'REG AIR', 'AIR', 'RAIL', 'SHIP', 'TRUCK', 'MAIL', 'FOB'), 'handle this line with care'
  FROM orders, generate_series(1, 1 + draw(o_orderkey, 16, 7)) line,
    LATERAL (SELECT o_orderkey * 8 + line AS k) keys,
    LATERAL (SELECT 1 + draw(k, 20, parts) AS part, 1 + draw(k, 22, 50) AS quantity,
      o_orderdate + 1 + draw(k, 26, 121) AS shipped) drawn,
    LATERAL (SELECT shipped + 1 + draw(k, 27, 30) AS received) dates
  WHERE o_orderkey > newest;
END $$;

CREATE PROCEDURE generate(scale numeric) LANGUAGE sql AS $$
  INSERT INTO region
  SELECT k - 1, name FROM unnest('{AFRICA,AMERICA,ASIA,EUROPE,MIDDLE EAST}'::text[]) WITH ORDINALITY r(name, k);

  INSERT INTO nation
  SELECT k - 1, name, (k - 1) / 5
  FROM unnest('{ALGERIA,ETHIOPIA,KENYA,MOROCCO,MOZAMBIQUE,ARGENTINA,BRAZIL,CANADA,PERU,UNITED STATES,
    CHINA,INDIA,INDONESIA,JAPAN,VIETNAM,FRANCE,GERMANY,ROMANIA,RUSSIA,UNITED KINGDOM,
    EGYPT,IRAN,IRAQ,JORDAN,SAUDI ARABIA}'::text[]) WITH ORDINALITY n(name, k);

  INSERT INTO supplier
  SELECT k, 'Supplier#' || k, md5(k::text), k % 25, phone(k, k % 25), draw(k, 40, 1100000) * 0.01 - 1000,
    CASE draw(k, 41, 200) WHEN 0 THEN 'Customer sent Complaints ' ELSE 'reliable ' END || md5(k::text)
  FROM generate_series(1, (10000 * scale)::int) k;

  INSERT INTO customer
  SELECT k, 'Customer#' || k, md5(k::text), draw(k, 50, 25), phone(k, draw(k, 50, 25)),
    draw(k, 51, 1100000) * 0.01 - 1000,
    one_of(k, 52, 'AUTOMOBILE', 'BUILDING', 'FURNITURE', 'MACHINERY', 'HOUSEHOLD'), repeat(md5(k::text), 2)
  FROM generate_series(1, (150000 * scale)::int) k;

  INSERT INTO part
  SELECT k,
    concat_ws(' ', CASE draw(k, 60, 92) WHEN 0 THEN 'forest' ELSE 'ivory' END,
      CASE draw(k, 61, 18) WHEN 0 THEN 'green' ELSE 'slate' END, md5(k::text)),
    'Manufacturer#' || 1 + draw(k, 62, 5), concat('Brand#', 1 + draw(k, 62, 5), 1 + draw(k, 63, 5)),
    concat_ws(' ', one_of(k, 64, 'STANDARD', 'SMALL', 'MEDIUM', 'LARGE', 'ECONOMY', 'PROMO'),
      one_of(k, 65, 'ANODIZED', 'BURNISHED', 'PLATED', 'POLISHED', 'BRUSHED'),
      one_of(k, 66, 'TIN', 'NICKEL', 'BRASS', 'STEEL', 'COPPER')),
    1 + draw(k, 67, 50),
    concat_ws(' ', one_of(k, 68, 'SM', 'LG', 'MED', 'JUMBO', 'WRAP'),
      one_of(k, 69, 'CASE', 'BOX', 'BAG', 'JAR', 'PKG', 'PACK', 'CAN', 'DRUM')),
    'in the catalog'
  FROM generate_series(1, (200000 * scale)::int) k;

  INSERT INTO partsupp
  SELECT p_partkey, offering_supplier(p_partkey, offer, (10000 * scale)::int), offer,
    1 + draw(p_partkey * 4 + offer, 70, 9999), 1 + draw(p_partkey * 4 + offer, 71, 99900) * 0.01,
    repeat(md5(p_name), 4)
  FROM part, generate_series(0, 3) offer;

  CALL add_orders((1500000 * scale)::int);
$$;

-- Touches a share of the orders, half by insert and half by scattered delete, and that share of partsupp.
CREATE PROCEDURE change(share numeric) LANGUAGE plpgsql AS $$
DECLARE
  salt int := (SELECT max(o_orderkey) FROM orders);
  replaced int := (SELECT ceil(count(*) * share / 2) FROM orders);
  repriced int := (SELECT ceil(count(*) * share) FROM partsupp);
  suppliers int := (SELECT count(*) FROM supplier);
  doomed int[] := ARRAY(SELECT o_orderkey FROM orders ORDER BY draw(o_orderkey, salt, 1 << 30), 1 LIMIT replaced);
BEGIN
  CALL add_orders(replaced);
  DELETE FROM lineitem WHERE l_orderkey = ANY (doomed);
  DELETE FROM orders WHERE o_orderkey = ANY (doomed);

  -- Question 16 reads only partsupp's keys, so offer 3, which no line item uses, also changes supplier.
  UPDATE partsupp
  SET ps_availqty = 1 + draw(ps_partkey * 4 + ps_offer, salt + 1, 9999),
    ps_supplycost = 1 + draw(ps_partkey * 4 + ps_offer, salt + 2, 99900) * 0.01,
    ps_suppkey = CASE ps_offer WHEN 3 THEN offering_supplier(ps_partkey, 3, suppliers, salt) ELSE ps_suppkey END
  WHERE (ps_partkey, ps_offer) IN (
    SELECT ps_partkey, ps_offer FROM partsupp
    ORDER BY draw(ps_partkey, salt, 1 << 30), ps_offer DESC LIMIT repriced);
END $$;
