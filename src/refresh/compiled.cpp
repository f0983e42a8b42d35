#include "pg_trickle/refresh/compiled.hpp"

#include "pg_trickle/analyze/immutability.hpp"
#include "pg_trickle/delta/printer.hpp"
#include "pg_trickle/pg/budget.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/rows.hpp"
#include "pg_trickle/pg/store.hpp"
#include "pg_trickle/refresh/consent.hpp"

namespace pg_trickle::refresh {
namespace {

struct Entry {
  std::shared_ptr<Compiled> compiled;
  std::vector<std::string> column_names;
  std::string name;
  pg::Watch table;        // the table and its view
  pg::Watch definitions;  // that the query's names were resolved under
  uint64 used_at = 0;
  int64 bytes = 0;
};

std::map<Oid, Entry>& cache() {
  static auto* entries = new std::map<Oid, Entry>;
  return *entries;
}

uint64 uses = 0;
int64 cached_bytes = 0;

// Entries used since they were last measured.
std::set<Oid>& unmeasured() {
  static auto* tables = new std::set<Oid>;
  return *tables;
}

std::vector<std::string> column_names(Oid table) {
  const pg::OpenRelation relation(table, AccessShareLock);
  std::vector<std::string> names;
  for (int i = 0; i < relation->rd_att->natts; ++i) {
    const auto* column = TupleDescAttr(relation->rd_att, i);
    if (!column->attisdropped) names.push_back(pg::quote_name(NameStr(column->attname)));
  }
  return names;
}

// What the stages store. Names of users' objects stay out, so that a rename does not mean a rebuild.
int64 layout_of(const delta::Plan& plan) {
  std::string text;
  for (const delta::Stage& stage : plan.stages) {
    text += fmt::format("|{} {} {}", stage.rule.traits().name, stage.columns.size(),
                        stage.choice_key.has_value());
    for (const delta::ColumnId column : stage.columns)
      text += fmt::format(" {}", plan.query.type(column).hash_version);
    for (const delta::Input input : stage.inputs) text += delta::delta_name(input);
  }
  return static_cast<int64>(pg::text_hash(text));
}

// A stage would be a local table to join with distributed ones, which takes their rows over the network.
std::string why_whole(const Compiled& compiled) {
  if (compiled.definition.mode == catalog::Mode::Full) return "refresh mode FULL";
  for (const Oid table : compiled.dependencies->tables) {
    if (analyze::is_distributed(table)) return analyze::why_uncapturable({table}).words;
  }
  return "";
}

std::shared_ptr<Compiled> build(const catalog::Definition& definition,
                                const std::vector<std::string>& names) {
  auto compiled = std::make_shared<Compiled>(Compiled{definition, Plans(definition.query_view)});
  compiled->owner = pg::relation_owner(definition.table);
  // Before the analysis: if something changes in between, these are the ones out of date.
  compiled->dependencies = analyze::dependencies_of(definition.query_view);
  const AsOwner owner(definition);
  compiled->analysis = analyze::analyze(definition.query_view, names, why_whole(*compiled));
  delta::Plan& plan = compiled->analysis.plan;
  const Oid store = pg::store_schema();
  for (size_t i = 0; i < plan.stages.size(); ++i) {
    plan.stages[i].table =
        pg::qualified_name(store, fmt::format("{}_{}", catalog::store_name(definition), i + 1));
  }
  plan.stages.back().table = pg::relation_name(definition.table);
  for (const auto& [source, columns] : plan.captured)
    compiled->needs[compiled->analysis.sources[source]] = columns;
  for (const delta::Stage& stage : plan.stages) {
    for (const delta::Input input : stage.inputs) {
      if (input.kind == delta::Input::Source && stage.rule.traits().has_deltas)
        compiled->followed.insert(compiled->analysis.sources[input.index].relid);
    }
  }
  compiled->layout = layout_of(plan);
  compiled->reads_whole = std::ranges::any_of(plan.stages, [&](const delta::Stage& stage) {
    return stage.rule.traits().has_deltas && stage.rule.cost(plan, stage).extent != delta::Cost::Change;
  });
  return compiled;
}

int64 bytes_of(const Compiled& compiled) {
  constexpr int64 kBytesPerColumn = 2 * sizeof(delta::Column);
  constexpr int64 kBytesPerOperator = 2 * sizeof(delta::Node);
  const delta::Query& query = compiled.plan().query;
  return int64{sizeof(Compiled)} + kBytesPerColumn * std::ssize(query.columns) +
         2 * kBytesPerOperator * query.root->size + compiled.plans.bytes();
}

bool still_valid(const Entry& entry, const catalog::Definition& definition) {
  const Compiled& compiled = *entry.compiled;
  if (compiled.definition.query_view != definition.query_view || compiled.definition.mode != definition.mode)
    return false;
  if (!entry.definitions.is_current() || !compiled.analysis.implicit.watch.is_current()) return false;
  // Its plans may have taken that function's result for a constant.
  if (!analyze::find_false_immutable(*compiled.dependencies).empty()) return false;
  // ANALYZE, and most DDL, invalidates a table and changes nothing that the plan relies on.
  const auto now = analyze::dependencies_of(definition.query_view);
  if (now != compiled.dependencies && (now->catalog_version != compiled.dependencies->catalog_version ||
                                       now->versions != compiled.dependencies->versions))
    return false;
  entry.compiled->dependencies = now;
  return entry.table.is_current() ||
         (compiled.owner == pg::relation_owner(definition.table) &&
          entry.name == pg::relation_name(definition.table) + catalog::store_name(definition) &&
          entry.column_names == column_names(definition.table));
}

}  // namespace

std::shared_ptr<Compiled> compile(const catalog::Definition& definition) {
  Entry& entry = cache()[definition.table];
  entry.used_at = ++uses;
  unmeasured().insert(definition.table);
  if (entry.compiled) {
    for (const capture::SourceId source : entry.compiled->analysis.sources)
      capture::member_tables({source.relid, source.only || pg::is_partitioned(source.relid)},
                             AccessShareLock);
  }
  require_accepted_authors(definition);
  pg::Watch table;
  table.relation(definition.table);
  table.relation(definition.query_view);
  table.row(NAMESPACEOID, PG(get_rel_namespace(definition.table)));
  if (!entry.compiled || !still_valid(entry, definition)) {
    entry.compiled.reset();
    entry.definitions = {};
    entry.definitions.definitions();
    entry.column_names = column_names(definition.table);
    entry.name = pg::relation_name(definition.table) + catalog::store_name(definition);
    entry.compiled = build(definition, entry.column_names);
  }
  if (entry.compiled.use_count() == 1) entry.compiled->plans.sweep();
  entry.table = std::move(table);
  entry.compiled->definition = definition;
  return entry.compiled;
}

void enforce_cache_budget() {
  for (const Oid table : std::exchange(unmeasured(), {})) {
    Entry& entry = cache()[table];
    cached_bytes -= std::exchange(entry.bytes, entry.compiled ? bytes_of(*entry.compiled) : 0);
    cached_bytes += entry.bytes;
  }
  while (cached_bytes > pg::limit_bytes(pg::Component::TemplatePlanCache)) {
    const auto oldest =
        std::ranges::min_element(cache(), {}, [](const auto& item) { return item.second.used_at; });
    cached_bytes -= oldest->second.bytes;
    cache().erase(oldest);
    pg::count_limit_hit(pg::Component::TemplatePlanCache);
  }
  pg::report_use(pg::Component::TemplatePlanCache, cached_bytes);
}

}  // namespace pg_trickle::refresh
