#include "pg_trickle/matching/stored_query.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/catalog/definition.hpp"
#include "pg_trickle/matching/fingerprint.hpp"

namespace pg_trickle::matching {
namespace {

// The table's column for each output, where it has the same type.
std::vector<AttrNumber> columns_for(Oid table, const Query& query) {
  std::vector<AttrNumber> columns(list_length(query.targetList));
  size_t position = 0;
  for (const auto& column :
       pg::forms<FormData_pg_attribute>(AttributeRelationId, AttributeRelidNumIndexId, {table})) {
    if (column.attnum <= 0 || column.attisdropped || position == columns.size()) continue;
    const auto* output = list_nth_node(TargetEntry, query.targetList, position++);
    const analyze::TypeId type{column.atttypid, column.atttypmod, column.attcollation};
    if (!output->resjunk && analyze::type_of(pg::node(output->expr)) == type)
      columns[position - 1] = column.attnum;
  }
  return columns;
}

// The subquery of which the form has every row, if that is all that it has.
std::optional<Form> form_within(const Form& form) {
  const Level& level = form.level;
  const Query& query = *level.query;
  if (level.relations.size() != 1 || !level.join.conditions.empty() || !level.join.outer_joins.empty() ||
      pg::is_aggregated(query) || query.hasTargetSRFs || query.distinctClause != NIL || pg::is_limited(query))
    return std::nullopt;
  Query* subquery = level.entry(level.relations[0])->subquery;
  if (subquery == nullptr) return std::nullopt;
  if (subquery->setOperations != nullptr) {
    // The form is what around_set_operation() would give.
    if (subquery->sortClause == NIL && subquery->limitCount == nullptr) return std::nullopt;
    subquery = around_set_operation(subquery);
  }
  Form inner{form.table, Level(subquery), std::vector<AttrNumber>(list_length(subquery->targetList)),
             form.zone};
  for (const auto* output : pg::items<TargetEntry>(query.targetList)) {
    if (IsA(output->expr, Var) && castNode(Var, output->expr)->varattno > 0 &&
        form.columns[output->resno - 1] != 0)
      inner.columns[castNode(Var, output->expr)->varattno - 1] = form.columns[output->resno - 1];
  }
  return inner;
}

std::shared_ptr<const StoredQuery> load_query(const catalog::Definition& definition, pg::Watch& watch) {
  static int versions = 0;
  auto stored = std::make_shared<StoredQuery>();
  stored->memory = {
      PG(AllocSetContextCreate(TopMemoryContext, "pg_trickle query", ALLOCSET_START_SMALL_SIZES)),
      MemoryContextDelete};
  Query* query = expanded_query(definition.query_view, watch);
  if (query == nullptr) return nullptr;
  normalize(query, Barriers::Ignored);
  if (query->setOperations != nullptr) query = around_set_operation(query);
  const std::vector<AttrNumber> columns = columns_for(definition.table, *query);
  const auto zone =
      std::ranges::find(definition.pinned_settings, "TimeZone", &std::pair<std::string, std::string>::first);
  stored->table = definition.table;
  stored->sources = tables_in(query);
  stored->views = {definition.query_view, definition.properties_view};
  stored->version = ++versions;
  stored->watch = watch;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (IsA(node, Const)) stored->constants.insert(hash_of_constant(*castNode(Const, node)));
    return true;
  });
  const pg::AllocateIn lasting(stored->memory.get());
  stored->forms.push_back({definition.table, Level(pg::copy(query)), columns,
                           zone != definition.pinned_settings.end() ? zone->second : ""});
  while (auto inner = form_within(stored->forms.back())) stored->forms.push_back(std::move(*inner));
  add_tested_columns(stored->forms.back().level.query, stored->tested);
  return stored;
}

}  // namespace

std::shared_ptr<const StoredQuery> stored_query_of(Oid table) {
  static auto& cache = *new pg::Cache<Oid, std::shared_ptr<const StoredQuery>>;
  return cache.get(table, [&](pg::Watch& watch) {
    watch.relation(table);
    const auto definition = catalog::find_definition(table);
    if (definition) watch.relation(definition->properties_view);
    return definition && definition->rewrite ? load_query(*definition, watch) : nullptr;
  });
}

Query* expanded_query(Oid view, pg::Watch& watch) {
  PG(check_stack_depth());
  watch.relation(view);
  Query* query = pg::rule_of(view);
  if (query == nullptr) return nullptr;
  PG(pg::compat::remove_view_itself(query));
  std::vector<RangeTblEntry*> views;
  pg::walk(pg::node(query), [&](Node* node, int) {
    std::ranges::copy_if(analyze::range_table(node), std::back_inserter(views),
                         [](const RangeTblEntry* entry) {
                           return entry->rtekind == RTE_RELATION && entry->relkind == RELKIND_VIEW;
                         });
    return true;
  });
  for (RangeTblEntry* entry : views) {
    entry->rtekind = RTE_SUBQUERY;
    entry->subquery = expanded_query(entry->relid, watch);
    if (entry->subquery == nullptr) return nullptr;
  }
  return query;
}

std::set<Oid> tables_in(Query* level) {
  std::set<Oid> tables;
  for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(level->rtable)) {
    if (entry->rtekind == RTE_RELATION && entry->relkind != RELKIND_VIEW) tables.insert(entry->relid);
  }
  for (Query* sublevel : sublevels(level)) tables.merge(tables_in(sublevel));
  return tables;
}

bool add_tested_columns(Query* level, ColumnSet& columns) {
  bool only_of_tables = true;
  const auto add = [&](Node* node, int depth) {
    const Var* column = IsA(node, Var) ? castNode(Var, node) : nullptr;
    if (column == nullptr || static_cast<int>(column->varlevelsup) != depth) return true;
    const RangeTblEntry* entry = rt_fetch(column->varno, level->rtable);
    if (entry->rtekind == RTE_RELATION) columns.emplace(entry->relid, column->varattno);
    only_of_tables = only_of_tables && entry->rtekind == RTE_RELATION;
    return true;
  };
  pg::walk(pg::node(level->jointree), add);
  for (const RangeTblEntry* entry : pg::items<RangeTblEntry>(level->rtable))
    pg::walk(pg::node(entry->securityQuals), add);
  return only_of_tables;
}

}  // namespace pg_trickle::matching
