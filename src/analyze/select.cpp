// One SELECT, clause by clause in the order that SQL evaluates them.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/sql.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

// Plain conditions come first, and last those with a subquery whose change affects every row: the fewer
// rows reach them, the fewer are stored.
int filter_rank(Node* condition) {
  int rank = 0;
  pg::walk(condition, [&](Node* node, int) {
    if (!IsA(node, SubLink)) return true;
    const SubLink* link = castNode(SubLink, node);
    const bool tied = link->testexpr != nullptr || PG(contain_vars_of_level(link->subselect, 1));
    rank = std::max(rank, tied ? 1 : 2);
    return false;
  });
  return rank;
}

std::set<int> whole_rows_used(Query* query) {
  std::set<int> used;
  pg::walk(pg::node(query), [&](Node* node, int depth) {
    const Var* var = IsA(node, Var) ? castNode(Var, node) : nullptr;
    if (var != nullptr && var->varattno == 0 && static_cast<int>(var->varlevelsup) == depth)
      used.insert(var->varno);
    return true;
  });
  return used;
}

// The fields of an anonymous record have names only beside the call that makes it.
bool returns_set(Node* node) {
  if (IsA(node, FieldSelect)) {
    Node* record = pg::node(castNode(FieldSelect, node)->arg);
    return PG(exprType(record)) == RECORDOID && returns_set(record);
  }
  return (IsA(node, FuncExpr) && castNode(FuncExpr, node)->funcretset) ||
         (IsA(node, OpExpr) && castNode(OpExpr, node)->opretset);
}

// It makes a stage, whose rows are the same wherever it stands.
bool can_be_shared(Query* query) {
  const auto reads_cte = [](Node* node, int) {
    return IsA(node, Query) && std::ranges::count(pg::items<RangeTblEntry>(castNode(Query, node)->rtable),
                                                  RTE_CTE, &RangeTblEntry::rtekind) > 0;
  };
  return (query->hasAggs || query->hasWindowFuncs || query->groupClause != NIL ||
          query->distinctClause != NIL) &&
         !refers_outside(query) && !pg::contains(pg::node(query), reads_cte) &&
         stability(pg::node(query)).only_clock;
}

void check_size(int operators) {
  if (operators > delta::kMaxOperators) {
    throw Unsupported(fmt::format("a query of more than {} operators", delta::kMaxOperators));
  }
}

}  // namespace

delta::Query Translator::translate(Query* query) {
  std::vector<Query*> seen;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (!IsA(node, Query) || !can_be_shared(castNode(Query, node))) return true;
    const bool again = std::ranges::any_of(seen, [&](Query* other) { return PG(equal(node, other)); });
    again ? repeated_.push_back({castNode(Query, node), {}}) : seen.push_back(castNode(Query, node));
    return !again;
  });
  return finish(subquery(query, nullptr));
}

delta::Query Translator::translate_whole(Query* query, const std::string& sql, const std::string& why,
                                         const delta::Reason& hidden) {
  return finish(opaque_rows(query, sql, why, hidden));
}

delta::Query Translator::finish(Table table) {
  delta::ColumnSet seen;
  for (ColumnId& column : table.columns) {
    if (!seen.insert(column).second)
      column = compute(TypeId(types_[column]), delta::reference(column), table.rows);
  }
  query_.root = table.rows;
  query_.outputs = table.columns;
  return std::move(query_);
}

Table Translator::subquery(Query* query, Level* parent) {
  const auto repeat =
      std::ranges::find_if(repeated_, [&](const auto& known) { return PG(equal(known.first, query)); });
  if (repeat == repeated_.end()) return subquery_alone(query, parent);
  if (!repeat->second.rows) {
    repeat->second = subquery_alone(query, parent);
    repeat->second.rows = delta::share(repeat->second.rows);
  }
  return renamed(repeat->second);
}

Table Translator::subquery_alone(Query* query, Level* parent) {
  pg::check_for_interrupts();
  Level level{pg::copy(query), parent, parent != nullptr ? parent->depth + 1 : 1};
  check_size(++subqueries_);
  if (level.depth > kMaxQueryDepth)
    throw Unsupported(fmt::format("a query nested more than {} deep", kMaxQueryDepth));
  try {
    level.whole_rows = whole_rows_used(level.query);
    return select(level);
  } catch (const Unsupported& construct) {
    if (parent == nullptr || subqueries_ > delta::kMaxOperators) throw;
    return opaque(query, parent, construct.what());
  }
}

Table Translator::select(Level& level) {
  Query* query = level.query;
  Table table;
  if (query->setOperations != nullptr) {
    table = set_operation(level, query->setOperations);
    for (size_t i = 0; i < table.columns.size(); ++i)
      level.targets[static_cast<int>(i) + 1] = table.columns[i];
  } else {
    table.rows = from(level, pg::node(query->jointree));
    if (pg::is_aggregated(*query)) {
      group(level, table.rows);
      filter(level, query->havingQual, table.rows);
    }
    if (query->hasWindowFuncs) windows(level, table.rows);
    if (query->hasTargetSRFs) expand_sets(level, pg::node(query->targetList), table.rows);
    for (TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
      if (!entry->resjunk) table.columns.push_back(target(level, entry, table.rows));
    }
  }
  order_and_limit(level, table);
  check_size(table.rows->size);
  return table;
}

void Translator::filter(Level& level, Node* condition, Rel& rows) {
  std::vector<Node*> parts = conjuncts(condition);
  check_size(rows->size + static_cast<int>(parts.size()));
  std::ranges::stable_sort(parts, {}, filter_rank);
  for (Node* conjunct : parts) {
    if (filter_by_sublink(level, conjunct, rows)) continue;
    Node* resolved = resolve(level, conjunct, rows);
    delta::Expr test = deparse(resolved);
    test.on_source = as_index_predicate(resolved);
    rows = delta::filter(rows, {test});
  }
}

// Set-returning calls of one SELECT list advance in step, so they stay in one.
void Translator::expand_sets(Level& level, Node* tree, Rel& rows) {
  std::vector<Node*> calls;
  pg::walk(tree, [&](Node* node, int) {
    const bool done =
        std::ranges::any_of(level.computed, [&](const auto& c) { return PG(equal(c.first, node)); });
    const bool set = returns_set(node);
    if (set && !done) calls.push_back(node);
    return !set && !done && !IsA(node, Query);
  });
  if (calls.empty()) return;
  delta::Generate sets{delta::sql("SELECT {}", expression(level, pg::node(pg::list_of(calls)), rows)), {}};
  for (Node* call : calls) {
    sets.columns.push_back(new_column(type_of(call)));
    level.computed.emplace_back(call, sets.columns.back());
  }
  rows = delta::make_below_correlation(delta::Join{}, {rows, delta::make(sets)});
}

ColumnId Translator::target(Level& level, TargetEntry* entry, Rel& rows) {
  if (!level.targets.contains(entry->resno)) {
    const ColumnId value = column(level, pg::node(entry->expr), rows);
    level.targets[entry->resno] = value;
  }
  return level.targets[entry->resno];
}

std::vector<OrderedBy> Translator::clause_columns(Level& level, List* clauses, Rel& rows) {
  std::vector<OrderedBy> columns;
  for (SortGroupClause* clause : pg::items<SortGroupClause>(clauses)) {
    TargetEntry* entry = PG(get_sortgroupclause_tle(clause, level.query->targetList));
    columns.push_back({target(level, entry, rows), clause});
  }
  return columns;
}

std::vector<delta::SortKey> Translator::sort_keys(const std::vector<OrderedBy>& order,
                                                  const std::vector<TypeId>& types) {
  std::vector<delta::SortKey> keys;
  for (const OrderedBy& key : order) {
    const TypeCacheEntry* type =
        PG(lookup_type_cache(types[key.column].type, TYPECACHE_LT_OPR | TYPECACHE_GT_OPR));
    const Oid op = key.clause->sortop;
    const bool descending = op == type->gt_opr;
    keys.push_back({key.column, descending, key.clause->nulls_first,
                    descending || op == type->lt_opr ? "" : pg::operator_name(op)});
  }
  // Rows that tie in a column do so again, as when a subquery gives it two names.
  delta::ColumnSet seen;
  std::erase_if(keys, [&](const delta::SortKey& key) {
    return key.by_operator.empty() && !seen.insert(key.column).second;
  });
  return keys;
}

void Translator::order_and_limit(Level& level, Table& table) {
  Query* query = level.query;
  table.order = clause_columns(level, query->sortClause, table.rows);
  if (table.order.empty() && query->distinctClause == NIL) table.order = level.input_order;
  delta::ColumnSet distinct;
  std::vector<OrderedBy> by_key = table.order;
  for (const OrderedBy& key : clause_columns(level, query->distinctClause, table.rows)) {
    distinct.insert(key.column);
    const bool sorted = std::ranges::count(by_key, key.column, &OrderedBy::column) > 0;
    if (!sorted && key.clause->sortop != InvalidOid) by_key.push_back(key);
  }
  if (query->hasDistinctOn) {
    by_key.insert(by_key.end(), level.input_order.begin(), level.input_order.end());
    table.rows = delta::make(
        delta::Order{sort_keys(by_key, types_), delta::list_of(distinct), {}, delta::Top{1}}, {table.rows});
  } else if (!distinct.empty()) {
    table.rows = delta::make(delta::Aggregate{delta::list_of(distinct), {}}, {table.rows});
  }
  if (query->limitCount == nullptr && query->limitOffset == nullptr) return;

  delta::Order top{sort_keys(table.order, types_)};
  const auto add = [&](Node* count, const std::string& before, const char* after) {
    if (count == nullptr) return;
    if (PG(checkExprHasSubLink(count))) throw Unsupported("a subquery in LIMIT or OFFSET");
    const delta::Expr value = with_clock_in_place(level, count, table.rows);
    top.limit = delta::sql("{}{}{}{}", top.limit, before, value, after);
  };
  add(query->limitOffset, "OFFSET (", ") ");
  const bool ties = top.with_ties = query->limitOption == LIMIT_OPTION_WITH_TIES;
  add(query->limitCount, ties ? "FETCH FIRST (" : "LIMIT (", ties ? ") ROWS WITH TIES" : ")");
  const int64 count = constant_integer(query->limitCount).value_or(-1);
  const int64 skipped = query->limitOffset != nullptr ? constant_integer(query->limitOffset).value_or(-1) : 0;
  if (count > 0 && skipped >= 0 && count <= PG_INT64_MAX - skipped) {
    const delta::Top first{count + skipped, ties ? delta::Top::WithTies : delta::Top::Rows};
    if (skipped == 0) {
      top.top = first;
    } else {
      const std::string limit =
          fmt::format("FETCH FIRST {} ROWS {}", first.count, ties ? "WITH TIES" : "ONLY");
      table.rows = delta::make(delta::Order{top.sort, {}, {limit}, first}, {table.rows});
    }
  }
  table.rows = delta::make(top, {table.rows});
}

}  // namespace pg_trickle::analyze
