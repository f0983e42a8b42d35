-- A wholesaler in the shape of TPC-C, with the suppliers, nations and regions that CH-benCHmark adds. It is not the
-- official generator's, so results are not TPC-C results. Every value is a hash of its row's key: each run sees the same rows.
--
--   psql -v scale=2 -f schema.sql   (warehouses)

CREATE TABLE region (r_regionkey int, r_name text);
CREATE TABLE nation (n_nationkey int, n_name text, n_regionkey int);
CREATE TABLE supplier (su_suppkey int, su_name text, su_address text, su_nationkey int, su_phone text, su_comment text);
CREATE TABLE item (i_id int, i_name varchar(24), i_price numeric(5, 2), i_data varchar(50));
CREATE TABLE warehouse (w_id int, w_tax numeric(4, 4), w_ytd numeric(14, 2), w_address text);
CREATE TABLE district (d_w_id int, d_id int, d_tax numeric(4, 4), d_ytd numeric(14, 2), d_next_o_id int, d_address text);
CREATE TABLE stock (s_w_id int, s_i_id int, s_quantity int, s_ytd numeric(8, 2), s_order_cnt int, s_data text);
CREATE TABLE customer (c_w_id int, c_d_id int, c_id int, c_last varchar(16), c_city varchar(20), c_state char(2),
  c_phone char(16), c_balance numeric(12, 2), c_payment_cnt int, c_delivery_cnt int, c_data text);
CREATE TABLE history (h_w_id int, h_d_id int, h_c_id int, h_date timestamp, h_amount numeric(6, 2));
CREATE TABLE oorder (o_w_id int, o_d_id int, o_id int, o_c_id int, o_entry_d timestamp, o_carrier_id int, o_ol_cnt int);
CREATE TABLE new_order (no_w_id int, no_d_id int, no_o_id int);
CREATE TABLE order_line (ol_w_id int, ol_d_id int, ol_o_id int, ol_number int, ol_i_id int, ol_supply_w_id int,
  ol_delivery_d timestamp, ol_quantity numeric(6, 2), ol_amount numeric(6, 2), ol_dist_info char(24));

-- A number from 0 to choices - 1.
CREATE FUNCTION draw(key bigint, salt int, choices int) RETURNS int LANGUAGE sql IMMUTABLE
  RETURN (hashint8extended(key, salt) & 9223372036854775807) % choices;

-- The 62 digits and letters. A nation's key is the code of one, and a customer's state begins with it.
CREATE FUNCTION symbol(n int) RETURNS text LANGUAGE sql IMMUTABLE
  RETURN substr('0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz', 1 + n, 1);

-- Only the two symbols at each end are drawn from all 62, since the questions look nowhere else.
CREATE FUNCTION filler(key bigint, salt int, size int) RETURNS text LANGUAGE sql IMMUTABLE
  RETURN rpad(symbol(draw(key, salt, 62)) || symbol(draw(key, salt + 100, 62)), size - 2, md5(key::text))
    || symbol(draw(key, salt + 200, 62)) || symbol(draw(key, salt + 300, 62));

CREATE PROCEDURE generate(warehouses int) LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO region VALUES (0, 'Africa'), (1, 'America'), (2, 'Asia'), (3, 'Europe'), (4, 'Oceania');
  INSERT INTO nation
  SELECT ascii(symbol(n)), CASE n WHEN 13 THEN 'Germany' WHEN 22 THEN 'Cambodia' ELSE 'Country ' || n END, n % 5
  FROM generate_series(0, 61) n;
  INSERT INTO supplier
  SELECT n, 'Supplier#' || n, filler(n, 1, 30), ascii(symbol(draw(n, 2, 62))), filler(n, 3, 15),
    filler(n, 4, 60) || CASE draw(n, 5, 200) WHEN 0 THEN ' bad' ELSE '' END
  FROM generate_series(0, 9999) n;
  INSERT INTO item SELECT n, filler(n, 6, 20), 1 + draw(n, 7, 9901) * 0.01, filler(n, 8, 40) FROM generate_series(1, 100000) n;
  INSERT INTO warehouse SELECT n, 0.07, 300000, filler(n, 9, 70) FROM generate_series(1, warehouses) n;
  INSERT INTO district SELECT w_id, n, 0.05, 30000, 3001, filler(n, 10, 70) FROM warehouse, generate_series(1, 10) n;
  INSERT INTO stock
  SELECT w_id, i_id, 10 + draw(key, 11, 91), 0, draw(key, 12, 10), filler(key, 13, 280)
  FROM warehouse, item, LATERAL (SELECT w_id * 100000 + i_id) k(key) ORDER BY key;

  CREATE TEMP TABLE serials AS
  SELECT d_w_id AS w, d_id AS d, n, (d_w_id * 10 + d_id) * 3000 + n AS key FROM district, generate_series(1, 3000) n ORDER BY key;
  INSERT INTO customer
  SELECT w, d, n, filler(key, 14, 12), filler(key, 15, 15), left(filler(key, 16, 4), 2), 1 + draw(key, 17, 9) || filler(key, 18, 15),
    -10, 1, 0, filler(key, 19, 400)
  FROM serials;
  INSERT INTO history SELECT w, d, n, '2010-01-01', 10 FROM serials;
  -- The last 900 orders of each district are still to be delivered.
  INSERT INTO oorder
  SELECT w, d, n, 1 + draw(key, 20, 3000), date '2010-01-01' + n, CASE WHEN n <= 2100 THEN 1 + draw(key, 21, 10) END, 5 + draw(key, 22, 11)
  FROM serials;
  DROP TABLE serials;
  INSERT INTO new_order SELECT o_w_id, o_d_id, o_id FROM oorder WHERE o_carrier_id IS NULL;
  INSERT INTO order_line
  SELECT o_w_id, o_d_id, o_id, n, 1 + draw(key, 23, 100000), o_w_id,
    CASE WHEN o_carrier_id IS NOT NULL THEN o_entry_d + make_interval(days => draw(key, 24, 31)) END,
    1 + draw(key, 25, 10), 1 + draw(key, 26, 49901) * 0.01, filler(key, 27, 24)
  FROM oorder, generate_series(1, o_ol_cnt) n, LATERAL (SELECT ((o_w_id * 10 + o_d_id) * 3000 + o_id) * 15::bigint + n) k(key);

  -- The keys that the application needs, and no other index.
  ALTER TABLE region ADD PRIMARY KEY (r_regionkey);
  ALTER TABLE nation ADD PRIMARY KEY (n_nationkey);
  ALTER TABLE supplier ADD PRIMARY KEY (su_suppkey);
  ALTER TABLE item ADD PRIMARY KEY (i_id);
  ALTER TABLE warehouse ADD PRIMARY KEY (w_id);
  ALTER TABLE district ADD PRIMARY KEY (d_w_id, d_id);
  ALTER TABLE stock ADD PRIMARY KEY (s_w_id, s_i_id);
  ALTER TABLE customer ADD PRIMARY KEY (c_w_id, c_d_id, c_id);
  ALTER TABLE oorder ADD PRIMARY KEY (o_w_id, o_d_id, o_id);
  CREATE UNIQUE INDEX orders_of_customer ON oorder (o_w_id, o_d_id, o_c_id, o_id);
  ALTER TABLE new_order ADD PRIMARY KEY (no_w_id, no_d_id, no_o_id);
  ALTER TABLE order_line ADD PRIMARY KEY (ol_w_id, ol_d_id, ol_o_id, ol_number);
  ALTER TABLE oorder ADD FOREIGN KEY (o_w_id, o_d_id, o_c_id) REFERENCES customer;
  ALTER TABLE new_order ADD FOREIGN KEY (no_w_id, no_d_id, no_o_id) REFERENCES oorder;
  ALTER TABLE order_line ADD FOREIGN KEY (ol_w_id, ol_d_id, ol_o_id) REFERENCES oorder;
  ALTER TABLE order_line ADD FOREIGN KEY (ol_supply_w_id, ol_i_id) REFERENCES stock;
END $$;
CALL generate(:scale);

-- The five transactions, in TPC-C's proportions. setseed() makes a session's run repeat.

CREATE FUNCTION up_to(most int) RETURNS int LANGUAGE sql RETURN 1 + trunc(random() * most);

-- Some customers and items are far more popular than others.
CREATE FUNCTION popular(bits int, most int) RETURNS int LANGUAGE sql RETURN 1 + ((up_to(1 << bits) - 1) | up_to(most)) % most;

CREATE PROCEDURE place_order(home int, area int, buyer int) LANGUAGE plpgsql AS $$
DECLARE
  -- In order, so that two orders never deadlock.
  items int[] := ARRAY(SELECT popular(13, 100000) FROM generate_series(1, 4 + up_to(11)) ORDER BY 1);
  number int;
  units int;
  price numeric;
BEGIN
  PERFORM w_tax FROM warehouse WHERE w_id = home;
  PERFORM c_last FROM customer WHERE c_w_id = home AND c_d_id = area AND c_id = buyer;
  UPDATE district SET d_next_o_id = d_next_o_id + 1 WHERE d_w_id = home AND d_id = area RETURNING d_next_o_id - 1 INTO number;
  INSERT INTO oorder VALUES (home, area, number, buyer, '2018-06-01', NULL, cardinality(items));
  INSERT INTO new_order VALUES (home, area, number);
  FOR line IN 1..cardinality(items) LOOP
    units := up_to(10);
    SELECT i_price INTO price FROM item WHERE i_id = items[line];
    UPDATE stock
    SET s_quantity = CASE WHEN s_quantity - units >= 10 THEN s_quantity - units ELSE s_quantity - units + 91 END,
      s_ytd = s_ytd + units, s_order_cnt = s_order_cnt + 1
    WHERE s_w_id = home AND s_i_id = items[line];
    INSERT INTO order_line VALUES (home, area, number, line, items[line], home, NULL, units, units * price, 'counter');
  END LOOP;
END $$;

CREATE PROCEDURE take_payment(home int, area int, buyer int) LANGUAGE plpgsql AS $$
DECLARE
  paid numeric := 1 + up_to(499900) * 0.01;
BEGIN
  UPDATE warehouse SET w_ytd = w_ytd + paid WHERE w_id = home;
  UPDATE district SET d_ytd = d_ytd + paid WHERE d_w_id = home AND d_id = area;
  UPDATE customer SET c_balance = c_balance - paid, c_payment_cnt = c_payment_cnt + 1
  WHERE c_w_id = home AND c_d_id = area AND c_id = buyer;
  INSERT INTO history VALUES (home, area, buyer, now(), paid);
END $$;

CREATE PROCEDURE show_last_order(home int, area int, buyer int) LANGUAGE plpgsql AS $$
BEGIN
  PERFORM ol_i_id, ol_delivery_d FROM order_line
  WHERE ol_w_id = home AND ol_d_id = area
    AND ol_o_id = (SELECT max(o_id) FROM oorder WHERE o_w_id = home AND o_d_id = area AND o_c_id = buyer);
END $$;

-- The oldest open order of each district.
CREATE PROCEDURE deliver(home int) LANGUAGE plpgsql AS $$
DECLARE
  carrier int := up_to(10);
  number int;
  buyer int;
BEGIN
  FOR area IN 1..10 LOOP
    DELETE FROM new_order
    WHERE no_w_id = home AND no_d_id = area AND no_o_id = (
      SELECT no_o_id FROM new_order WHERE no_w_id = home AND no_d_id = area ORDER BY 1 LIMIT 1 FOR UPDATE SKIP LOCKED)
    RETURNING no_o_id INTO number;
    CONTINUE WHEN NOT FOUND;
    UPDATE oorder SET o_carrier_id = carrier WHERE o_w_id = home AND o_d_id = area AND o_id = number RETURNING o_c_id INTO buyer;
    WITH shipped AS (
      UPDATE order_line SET ol_delivery_d = '2018-06-03' WHERE ol_w_id = home AND ol_d_id = area AND ol_o_id = number
      RETURNING ol_amount)
    UPDATE customer SET c_balance = c_balance + (SELECT sum(ol_amount) FROM shipped), c_delivery_cnt = c_delivery_cnt + 1
    WHERE c_w_id = home AND c_d_id = area AND c_id = buyer;
  END LOOP;
END $$;

-- How many items of the last 20 orders are running out.
CREATE PROCEDURE check_stock(home int, area int) LANGUAGE plpgsql AS $$
DECLARE
  upcoming int := (SELECT d_next_o_id FROM district WHERE d_w_id = home AND d_id = area);
BEGIN
  PERFORM count(*) FROM stock
  WHERE s_w_id = home AND s_quantity < 15 AND s_i_id IN (
    SELECT ol_i_id FROM order_line WHERE ol_w_id = home AND ol_d_id = area AND ol_o_id BETWEEN upcoming - 20 AND upcoming - 1);
END $$;

CREATE FUNCTION transact(home int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  percent int := up_to(100);
BEGIN
  CASE
    WHEN percent <= 4 THEN CALL deliver(home);
    WHEN percent <= 8 THEN CALL check_stock(home, up_to(10));
    WHEN percent <= 12 THEN CALL show_last_order(home, up_to(10), popular(10, 3000));
    WHEN percent <= 55 THEN CALL take_payment(home, up_to(10), popular(10, 3000));
    ELSE CALL place_order(home, up_to(10), popular(10, 3000));
  END CASE;
END $$;
