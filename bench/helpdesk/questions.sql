-- What the help desk would like kept, each after a line "-- N: title".

-- 1: issues by state
SELECT company, state, count(*) AS issues, avg((fields ->> 'urgency')::int) AS urgency FROM issue GROUP BY company, state;

-- 2: each agent's unread messages
SELECT issue.company, owner, count(*) AS unread
FROM issue JOIN message ON message.issue = issue.id LEFT JOIN bookmark ON bookmark.agent = owner AND bookmark.issue = issue.id
WHERE read_to IS NULL OR sent > read_to
GROUP BY issue.company, owner;

-- 3: each company's ten best agents
SELECT * FROM (
  SELECT issue.company, name, count(*) AS solved, rank() OVER (PARTITION BY issue.company ORDER BY count(*) DESC) AS place
  FROM issue JOIN agent ON agent.id = owner WHERE state = 'solved'
  GROUP BY issue.company, agent.id) ranked
WHERE place <= 10;

-- 4: credits by month
SELECT company, date_trunc('month', taken) AS month, sum(credits) AS credits FROM meter GROUP BY 1, 2;

-- 5: a search document for each issue
SELECT issue.id, issue.company,
  to_tsvector('english', subject || ' ' || description) || to_tsvector('english', coalesce(
    (SELECT string_agg(content, ' ' ORDER BY sent, message.id) FROM message WHERE message.issue = issue.id), '')) AS terms,
  jsonb_build_object('subject', subject, 'state', state, 'fields', fields, 'owner', agent.name, 'thread', (
    SELECT jsonb_agg(jsonb_build_object('from', writer.name, 'sent', sent, 'content', content) ORDER BY sent, message.id)
    FROM message JOIN agent writer ON writer.id = sender WHERE message.issue = issue.id)) AS document
FROM issue LEFT JOIN agent ON agent.id = owner;
