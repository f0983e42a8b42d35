# The application of activerecord.sh. It follows docs/frameworks.md.
require "active_record"

ActiveRecord::Base.establish_connection(adapter: "postgresql", database: ENV.fetch("PGDATABASE", "postgres"))
ActiveRecord::Migration.verbose = false

def define_stream_tables(customer)
  { "totals" => "SELECT #{customer} AS customer, sum(cents) AS total FROM orders GROUP BY 1",
    "largest" => "SELECT max(total) FROM totals" }.each do |name, query|
    ActiveRecord::Base.connection.execute(ActiveRecord::Base.sanitize_sql(
      ["SELECT pgtrickle.create_or_replace_stream_table(?, ?, 'manual', 'DIFFERENTIAL')", name, query]))
  end
end

class CreateTotals < ActiveRecord::Migration[6.1]
  def change
    enable_extension "pg_trickle"
    create_table :orders do |t|
      t.string :customer, limit: 10, null: false
      t.integer :cents
    end
    execute "INSERT INTO orders (customer, cents) VALUES ('ada', 30), ('ada', 12)"
    define_stream_tables("customer")
    execute "ALTER TABLE totals ADD PRIMARY KEY (customer)"
  end
end

class Widen < ActiveRecord::Migration[6.1]
  def change
    change_column :orders, :cents, :bigint
    change_column :orders, :customer, :string, limit: 40, null: false
  end
end

class Rename < ActiveRecord::Migration[6.1]
  def change
    rename_column :orders, :customer, :buyer
    rename_table :totals, :sums
    rename_table :sums, :totals
  end
end

class Total < ActiveRecord::Base; end

connection = ActiveRecord::Base.connection
case ARGV[0]
when "migrate"
  migrations = [CreateTotals, Widen, Rename].each_with_index.map { |step, i| step.new(step.name, i + 1) }
  ActiveRecord::Migrator.new(:up, migrations, connection.schema_migration).migrate
  abort "the model does not find its row" unless Total.find("ada").total == 42
when "dump" then File.open(ARGV[1], "w") { |file| ActiveRecord::SchemaDumper.dump(connection, file) }
when "load" then load ARGV[1]
when "define" then define_stream_tables("buyer")
when "fixtures" then connection.insert_fixtures_set({ "orders" => [{ "buyer" => "bo", "cents" => 7 }] }, ["orders"])
else abort "unknown step #{ARGV[0]}"
end
