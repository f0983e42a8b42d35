-- Makes each of questions.sql a view, q1 to q5, that follows its reader's policies.
--
--   psql -f views.sql   (in this folder, after schema.sql)

\set questions `cat questions.sql`
SELECT format('CREATE VIEW q%s WITH (security_invoker) AS %s%s', found[1], found[2], CASE found[1] WHEN '3' THEN ' ORDER BY place, name' END)
FROM regexp_matches(:'questions', '^-- (\d+):[^\n]*\n([^;]*);', 'gw') found \gexec
