-- Requests to ten services, so that every group is large. :rows is the number of requests.
CREATE TABLE service (id int PRIMARY KEY, name text NOT NULL, host text NOT NULL);
INSERT INTO service SELECT n, 'service ' || n, 'Api' || n || '.test' FROM generate_series(1, 10) n;

CREATE TABLE client (id int PRIMARY KEY, paying bool NOT NULL);
INSERT INTO client SELECT n, n % 2 = 1 FROM generate_series(0, 19999) n;

CREATE TABLE tariff (service int, valid_from timestamptz, rate int, PRIMARY KEY (service, valid_from));
INSERT INTO tariff SELECT id, now() - make_interval(days => age), 50 + age FROM service, generate_series(1, 31) age;

CREATE TABLE request (
  id bigint PRIMARY KEY, at timestamptz NOT NULL, service int NOT NULL, client int NOT NULL, verb text NOT NULL,
  charge numeric(10, 2), latency float8, cause bigint, host text, logged text
);
CREATE PROCEDURE add_requests(first bigint, last bigint, span interval) LANGUAGE sql AS $$
  INSERT INTO request
  SELECT n, at, 1 + n % 10, abs(hashint8(n) % 20000), (ARRAY['GET', 'PUT', 'POST'])[1 + n % 3],
         abs(hashint8(3 * n) % 1000000) * 0.01, abs(hashint8(7 * n) % 100000) * 0.1, nullif(n / 8, 0),
         'api' || 1 + n % 10 || '.TEST', at
  FROM generate_series(first, last) n, LATERAL (SELECT now() - span * ((last - n)::float8 / last) AS at) stamp
$$;
CALL add_requests(1, :rows, '30 days');
CREATE INDEX ON request (service, at);

CREATE FUNCTION gross(net numeric) RETURNS numeric LANGUAGE sql STABLE RETURN net * 1.25;

-- A third each are added, taken from the middle and edited near the end.
CREATE PROCEDURE change(size int) LANGUAGE plpgsql AS $$
DECLARE
  last bigint := (SELECT max(id) FROM request);
BEGIN
  INSERT INTO tariff SELECT 1, clock_timestamp(), 49 WHERE size > 1;
  UPDATE client SET paying = NOT paying WHERE id = 11 AND size > 1;
  DELETE FROM request WHERE id IN (SELECT id FROM request WHERE id > :rows / 2 ORDER BY id LIMIT size / 3);
  UPDATE request SET charge = charge + 1, latency = latency + 0.25 WHERE id BETWEEN last - 9 - size / 3 AND last - 10;
  CALL add_requests(last + 1, last + size - size / 3 * 2, '1 s');
END $$;

-- views
totals: SELECT service, count(*), sum(charge) FROM request GROUP BY service
distinct_clients: SELECT service, count(*) AS calls, count(DISTINCT client) AS clients FROM request GROUP BY 1
clients_by_day: SELECT date_trunc('day', at) AS day, count(DISTINCT client) FROM request GROUP BY day
mean_latency: SELECT service, avg(latency), sum(latency) FROM request GROUP BY 1
deviation: SELECT service, stddev(charge), var_pop(client) FROM request GROUP BY 1
tail_latency: SELECT service, percentile_cont(0.95) WITHIN GROUP (ORDER BY latency) FROM request GROUP BY 1
verbs: SELECT service, array_agg(DISTINCT verb ORDER BY verb) FROM request GROUP BY 1
head_of_queue: SELECT service, min(id), count(*) FROM request WHERE id > :rows / 2 GROUP BY 1
durations: SELECT service, sum(client * interval '1 s'), avg(client * interval '1 s') FROM request GROUP BY 1
newest: SELECT DISTINCT ON (service) service, id, at FROM request ORDER BY service, at DESC, id
podium: SELECT * FROM (SELECT service, id, charge, row_number() OVER (PARTITION BY service ORDER BY charge DESC, id) AS place FROM request) ranked WHERE place <= 3
dearest: SELECT id, charge FROM request ORDER BY charge DESC, id LIMIT 10
dearest_of_each: SELECT name, r.id FROM service s, LATERAL (SELECT id FROM request WHERE service = s.id ORDER BY charge DESC, id LIMIT 3) r
best_clients: SELECT * FROM (SELECT client, sum(charge) AS spent, rank() OVER (ORDER BY sum(charge) DESC) FROM request GROUP BY client) ranked WHERE rank <= 100
pauses: SELECT id, at - lag(at) OVER (PARTITION BY service ORDER BY id) AS pause FROM request
smoothed: SELECT id, avg(charge) OVER (PARTITION BY service ORDER BY id ROWS 6 PRECEDING) FROM request
balance: SELECT id, sum(charge) OVER (PARTITION BY service ORDER BY id) FROM request WHERE id NOT BETWEEN :rows / 2 AND :rows / 2 + 50000
subqueries: SELECT name, (SELECT count(*) FROM request WHERE service = s.id) AS calls, (SELECT sum(charge) FROM request WHERE service = s.id AND verb = 'POST') AS posted FROM service s
of_paying: SELECT id, client FROM request WHERE client IN (SELECT id FROM client WHERE paying)
rate_in_force: SELECT r.id, rate FROM request r LEFT JOIN LATERAL (SELECT rate FROM tariff WHERE service = r.service AND valid_from <= r.at ORDER BY valid_from DESC LIMIT 1) t ON true
from_text: SELECT date_trunc('day', logged::timestamptz) AS day, count(*) FROM request GROUP BY day
this_week: SELECT service, count(*) FILTER (WHERE at > current_date - 7) AS lately, count(*) AS ever FROM request GROUP BY 1
not_expired: SELECT service, count(*) FROM request WHERE at::date + 7 > current_date GROUP BY 1
days_silent: SELECT client, current_date - max(at)::date AS days FROM request GROUP BY 1
every_day: SELECT day::date, count(r.id) FROM generate_series(current_date - 30, current_date, interval '1 day') day LEFT JOIN request r ON r.at::date = day::date GROUP BY 1
with_function: SELECT service, sum(gross(charge)) FROM request GROUP BY 1
any_case: SELECT name, count(r.id) FROM service s LEFT JOIN request r ON lower(r.host) = lower(s.host) GROUP BY 1
subtotals: SELECT service, verb, count(DISTINCT client) FROM request GROUP BY ROLLUP (service, verb)
call_depth: WITH RECURSIVE calls AS (SELECT id, 0 AS depth FROM request WHERE cause IS NULL UNION ALL SELECT r.id, depth + 1 FROM request r JOIN calls c ON r.cause = c.id) SELECT depth, count(*) FROM calls GROUP BY 1
caused: WITH RECURSIVE found AS (SELECT id FROM request WHERE cause IS NULL UNION SELECT r.id FROM request r JOIN found f ON r.cause = f.id) SELECT id FROM found
