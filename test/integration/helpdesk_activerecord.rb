# An application of helpdesk.sh, which knows nothing of pg_trickle. Its arguments are an agent and a word.
require "active_record"

ActiveRecord::Base.establish_connection(adapter: "postgresql", database: ENV.fetch("PGDATABASE"))
ActiveRecord::Base.pluralize_table_names = false
ActiveSupport::Notifications.subscribe("sql.active_record") do |*, query|
  puts "sent: #{query[:sql]}" unless query[:name] == "SCHEMA"
end

class Agent < ActiveRecord::Base
  has_many :issues, foreign_key: :owner
end

class Issue < ActiveRecord::Base
  has_many :messages, foreign_key: :issue
end

class Message < ActiveRecord::Base; end
class Meter < ActiveRecord::Base; end

agent, word = ARGV
p Issue.group(:state).order(:state).pluck(:state, Arel.sql("COUNT(*)"), Arel.sql("AVG((fields ->> 'urgency')::int)"))
p Issue.where(owner: agent).joins(:messages)
       .joins("LEFT JOIN bookmark ON bookmark.agent = issue.owner AND bookmark.issue = issue.id")
       .where("read_to IS NULL OR sent > read_to").count
p Agent.joins(:issues).where(issue: { state: "solved" }).group(:id, :name)
       .order(Arel.sql("COUNT(*) DESC"), :name).limit(10).count
p Meter.group("date_trunc('month', taken)").sum(:credits).sort
p Issue.where(state: %w[new waiting]).group(:owner).count.sort
p Issue.where("to_tsvector('english', subject || ' ' || description) @@ plainto_tsquery('english', ?)", word)
       .order(:subject).pluck(:subject)
