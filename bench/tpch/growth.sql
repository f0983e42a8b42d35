-- An account has ten payments at any size, so a fixed change alters a fixed part of each answer.
CREATE TABLE account (id int PRIMARY KEY, name text);
CREATE TABLE payment (id int, account_id int, amount int);

-- One account in eleven has no payments.
CREATE PROCEDURE generate(payments int) LANGUAGE sql AS $$
  INSERT INTO account SELECT k, 'account ' || k FROM generate_series(0, payments / 10 * 11 / 10) k;
  INSERT INTO payment SELECT k, k / 10, abs(hashint4(k) % 1000) FROM generate_series(0, payments - 1) k;
  ALTER TABLE payment ADD PRIMARY KEY (id);
  CREATE INDEX ON payment (account_id);
$$;

-- Updates 100 payments spread evenly over the table, other ones in each round.
CREATE PROCEDURE change(payments int, round int) LANGUAGE sql AS $$
  UPDATE payment SET amount = (amount + 500) % 1000
  WHERE id = ANY (ARRAY(SELECT k * (payments / 100) + round * 10 FROM generate_series(0, 99) k));
$$;
