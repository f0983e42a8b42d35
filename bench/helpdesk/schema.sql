-- A help desk that serves 100 companies, with uuid keys, long text, jsonb and row security. One company has a fifth of the issues.
--
--   psql -v scale=4 -f schema.sql   (tens of thousands of issues)

CREATE TABLE agent (id uuid PRIMARY KEY, company uuid NOT NULL, name text NOT NULL);
CREATE TABLE issue (id uuid PRIMARY KEY, company uuid NOT NULL, owner uuid REFERENCES agent, state text NOT NULL,
  subject text, description text, fields jsonb, touched timestamptz NOT NULL DEFAULT now());
CREATE TABLE message (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), company uuid NOT NULL, issue uuid NOT NULL REFERENCES issue,
  sender uuid REFERENCES agent, content text, sent timestamptz NOT NULL DEFAULT now());
CREATE TABLE bookmark (company uuid NOT NULL, agent uuid, issue uuid, read_to timestamptz, PRIMARY KEY (agent, issue));
CREATE TABLE meter (company uuid NOT NULL, taken timestamptz NOT NULL DEFAULT now(), credits int NOT NULL);

CREATE FUNCTION draw(key bigint, salt int, choices int) RETURNS int LANGUAGE sql IMMUTABLE
  RETURN (hashint8extended(key, salt) & 9223372036854775807) % choices;
CREATE FUNCTION uuid_of(n int, kind text) RETURNS uuid LANGUAGE sql IMMUTABLE RETURN md5(n || ':' || kind)::uuid;
CREATE FUNCTION company_of(issue int) RETURNS int LANGUAGE sql IMMUTABLE
  RETURN CASE draw(issue, 1, 5) WHEN 0 THEN 0 ELSE draw(issue, 2, 100) END;
-- One of the 50 who work for the issue's company.
CREATE FUNCTION agent_for(issue int, salt int) RETURNS uuid LANGUAGE sql IMMUTABLE
  RETURN uuid_of(company_of(issue) * 50 + draw(issue, salt, 50), 'agent');
CREATE FUNCTION prose(key int, words int) RETURNS text LANGUAGE sql IMMUTABLE
  RETURN (SELECT string_agg('t' || draw(key, n, 5000), ' ') FROM generate_series(1, words) n);

CREATE PROCEDURE generate(issues int) LANGUAGE plpgsql AS $$
DECLARE
  name text;
BEGIN
  INSERT INTO agent SELECT uuid_of(n, 'agent'), uuid_of(n / 50, 'company'), 'Agent ' || n FROM generate_series(0, 4999) n;
  -- One description in 50 is long enough to be stored out of line.
  INSERT INTO issue
  SELECT uuid_of(n, 'issue'), uuid_of(company_of(n), 'company'), agent_for(n, 3),
    (ARRAY['new', 'waiting', 'solved', 'solved'])[1 + draw(n, 4, 4)], 'Issue ' || n, prose(n, CASE draw(n, 5, 50) WHEN 0 THEN 1500 ELSE 40 END),
    jsonb_build_object('urgency', draw(n, 6, 5), 'labels', ARRAY['x' || draw(n, 7, 8), 'y' || draw(n, 8, 12)])
  FROM generate_series(1, issues) n;
  INSERT INTO message (company, issue, sender, content, sent)
  SELECT uuid_of(company_of(n), 'company'), uuid_of(n, 'issue'), agent_for(n, 10 + turn), 'Please see ' || prose(n * 3 + turn, 5),
    now() - make_interval(mins => draw(n * 3 + turn, 9, 20000))
  FROM generate_series(1, 3) turn, generate_series(1, issues) n;
  INSERT INTO bookmark SELECT company, owner, id, now() - interval '5 days' FROM issue WHERE (fields -> 'urgency')::int < 3;
  INSERT INTO meter
  SELECT uuid_of(company_of(n), 'company'), now() - make_interval(secs => 8 * n), 1 + draw(n, 20, 5) FROM generate_series(1, 10 * issues) n;

  CREATE INDEX ON issue (company, state);
  CREATE INDEX ON issue (owner);
  CREATE INDEX ON message (issue);
  CREATE INDEX ON meter (company, taken);
  FOREACH name IN ARRAY ARRAY['agent', 'issue', 'message', 'bookmark', 'meter'] LOOP
    EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', name);
    EXECUTE format('CREATE POLICY one_company ON %I USING (company = current_setting(''desk.company'')::uuid)', name);
  END LOOP;
END $$;
CALL generate(:scale * 10000);

-- An agent moves an issue on, and one time in three also writes to the customer.
CREATE FUNCTION transact(issues int) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  n int := 1 + trunc(random() * issues);
  employer uuid := uuid_of(company_of(n), 'company');
BEGIN
  UPDATE issue SET state = (ARRAY['new', 'waiting', 'solved'])[1 + trunc(random() * 3)], touched = now() WHERE id = uuid_of(n, 'issue');
  IF random() * 3 < 1 THEN
    INSERT INTO message (company, issue, sender, content) VALUES (employer, uuid_of(n, 'issue'), agent_for(n, 3), 'We are on it');
  END IF;
  INSERT INTO meter (company, credits) VALUES (employer, 1);
END $$;
