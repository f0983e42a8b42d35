// The FROM clause.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/sql.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::analyze {
namespace {

Rel cross(const Rel& left, const Rel& right) {
  return left ? delta::make_below_correlation(delta::Join{}, {left, right}) : right;
}

// As the planner does, takes what all arms of an OR have out of it. That may be what ties two tables.
Node* factored(Node* condition) {
  const bool has_or = std::ranges::any_of(conjuncts(condition), is_orclause);
  return has_or ? pg::node(PG(canonicalize_qual(reinterpret_cast<::Expr*>(condition), false))) : condition;
}

std::string column_definitions(const RangeTblFunction& function) {
  delta::Strings columns;
  for (int i = 0; i < list_length(function.funccolnames); ++i) {
    const Oid type = list_nth_oid(function.funccoltypes, i);
    columns.push_back(fmt::format("{} {}{}", pg::quote_name(strVal(list_nth(function.funccolnames, i))),
                                  pg::type_name(type, list_nth_int(function.funccoltypmods, i)),
                                  pg::collate_clause(type, list_nth_oid(function.funccolcollations, i))));
  }
  return columns.empty() ? "" : " AS (" + delta::joined(columns) + ")";
}

}  // namespace

Rel Translator::from(Level& level, Node* item) {
  PG(check_stack_depth());
  if (IsA(item, JoinExpr)) return join(level, castNode(JoinExpr, item));
  if (IsA(item, RangeTblRef)) {
    const int index = castNode(RangeTblRef, item)->rtindex;
    Table table = range_table_entry(level, rt_fetch(index, level.query->rtable));
    if (level.input_order.empty()) level.input_order = table.order;
    bind(level, index, table.columns, table.rows);
    return table.rows;
  }
  const FromExpr* list = castNode(FromExpr, item);
  Rel rows;
  for (Node* part : pg::items(list->fromlist)) rows = cross(rows, from(level, part));
  if (!rows) rows = one_row();
  filter(level, factored(list->quals), rows);
  return rows;
}

Rel Translator::join(Level& level, JoinExpr* join) {
  const Rel left = from(level, join->larg);
  const Rel right = from(level, join->rarg);
  Rel rows;
  if (join->jointype == JOIN_INNER) {
    rows = cross(left, right);
    filter(level, factored(join->quals), rows);
  } else if (join->jointype == JOIN_RIGHT) {
    rows = outer_join(level, right, left, join->quals, false);
  } else {
    rows = outer_join(level, left, right, join->quals, join->jointype == JOIN_FULL);
  }
  ColumnList columns;
  for (Node* alias : pg::items(rt_fetch(join->rtindex, level.query->rtable)->joinaliasvars)) {
    columns.push_back(alias != nullptr ? column(level, alias, rows) : kNoColumn);
  }
  bind(level, join->rtindex, columns, rows);
  return rows;
}

// A FULL JOIN is the LEFT JOIN and the right rows without a match.
Rel Translator::outer_join(Level& level, const Rel& left, const Rel& right, Node* condition, bool full) {
  // What the condition needs, such as a subquery, is added to the side that is searched for matches.
  const auto conditions = [&](Rel& searched) {
    std::vector<delta::Expr> on;
    for (Node* conjunct : conjuncts(condition)) on.push_back(expression(level, conjunct, searched));
    return on;
  };
  const auto left_join = [&](const Rel& preserved, Rel nullable) {
    const std::vector<delta::Expr> on = conditions(nullable);
    const ColumnId marker = compute({BOOLOID}, {"true"}, nullable);
    return delta::make(delta::LeftJoin{on, marker}, {preserved, nullable});
  };
  if (!full) return left_join(left, right);
  const Rel a = delta::share(left);
  const Rel b = delta::share(right);
  const ColumnList columns = delta::list_of(delta::operator|(a->columns, b->columns));
  const Rel matched = left_join(a, b);
  Rel searched = a;
  const std::vector<delta::Expr> on = conditions(searched);
  return delta::united(columns, {matched, delta::unmatched(query_, b, searched, on)});
}

void Translator::bind(Level& level, int index, const ColumnList& columns, Rel& rows) {
  ColumnList& bound = level.columns[index] = columns;
  bound.insert(bound.begin(), kNoColumn);
  if (!level.whole_rows.contains(index)) return;

  RangeTblEntry* entry = rt_fetch(index, level.query->rtable);
  const Var* whole = PG(makeWholeRowVar(entry, index, 0, true));
  if (whole->vartype != RECORDOID) {
    // Not a constant: the planner would reduce "row IS NULL" to its fields, and count the dropped ones.
    bound[0] = compute({BOOLOID}, {"(SELECT true)"}, rows);
    return;
  }
  List* names = NIL;
  PG(pg::compat::expand_entry(entry, &names, nullptr));
  const std::vector<Node*> labels = pg::items(names);
  delta::Expr row;
  delta::Strings fields;
  for (size_t i = 0; i < columns.size(); ++i) {
    if (columns[i] == kNoColumn) continue;
    row.uses.insert(columns[i]);
    fields.push_back(delta::name(columns[i]) + " AS " + pg::quote_name(strVal(labels.at(i))));
  }
  // Only a subquery can give the fields of an anonymous record their names.
  row.sql = fmt::format("(SELECT whole_row.*::record FROM (SELECT {}) whole_row)", delta::joined(fields));
  bound[0] = compute({RECORDOID}, row, rows);
}

Table Translator::range_table_entry(Level& level, RangeTblEntry* entry) {
  switch (entry->rtekind) {
    case RTE_RELATION:
      return table(entry);
    case RTE_SUBQUERY:
      return subquery(entry->subquery, &level);
    case RTE_CTE:
      return cte(level, entry);
    case RTE_FUNCTION:
    case RTE_VALUES:
      return generated(level, entry);
    default:
      throw Unsupported("XMLTABLE or JSON_TABLE");
  }
}

Table Translator::cte(Level& level, RangeTblEntry* entry) {
  Level* owner = &level;
  for (Index up = 0; up < entry->ctelevelsup; ++up) owner = owner->parent;
  const auto definitions = pg::items<CommonTableExpr>(owner->query->cteList);
  const CommonTableExpr* definition = *std::ranges::find_if(definitions, [&](const CommonTableExpr* cte) {
    return std::string_view(cte->ctename) == entry->ctename;
  });
  if (entry->self_reference) return owner->working_tables.at(entry->ctename);
  if (definition->cterecursive && level.query->limitCount != nullptr && level.query->sortClause == NIL)
    throw Unsupported("a LIMIT that may be what ends the recursive CTE " + pg::quote_name(entry->ctename));
  if (!owner->shared_ctes.contains(entry->ctename)) {
    Table table;
    if (definition->cterecursive) {
      try {
        table = recursive_cte(*definition, *owner);
      } catch (const Unsupported& construct) {
        RangeTblEntry* reference = pg::copy(entry);
        reference->ctelevelsup = 1;
        table = opaque(
            select_all_from(reference), owner,
            fmt::format("the recursive CTE {}, with {}", pg::quote_name(entry->ctename), construct.what()));
      }
    } else {
      table = subquery(castNode(Query, definition->ctequery), owner);
    }
    const bool once = definition->cterefcount == 1 && stability(definition->ctequery).only_clock;
    if (once || !table.rows->free.empty()) return table;
    table.rows = delta::share(table.rows);
    owner->shared_ctes[entry->ctename] = table;
  }
  return renamed(owner->shared_ctes[entry->ctename]);
}

Table Translator::renamed(const Table& shared) {
  Table own;
  ColumnList exposed = shared.columns;
  for (const OrderedBy& key : shared.order) exposed.push_back(key.column);
  ColumnList fresh;
  for (const ColumnId column : exposed) fresh.push_back(new_column(TypeId(types_[column])));
  own.rows = delta::make(delta::Union{fresh, {exposed}}, {shared.rows});
  own.columns.assign(fresh.begin(), fresh.begin() + std::ssize(shared.columns));
  for (size_t i = 0; i < shared.order.size(); ++i) {
    own.order.push_back({fresh[shared.columns.size() + i], shared.order[i].clause});
  }
  return own;
}

Table Translator::recursive_cte(const CommonTableExpr& definition, Level& owner) {
  Level level{pg::copy(castNode(Query, definition.ctequery)), &owner, owner.depth + 1};
  auto* operation = castNode(SetOperationStmt, level.query->setOperations);
  delta::Recursive recursive{
      .rows = {}, .working = {"", {}, new_column({BOOLOID})}, .keeps_duplicates = operation->all};
  recursive.working.name = fmt::format("working_{}", query_.columns.size());
  for (const TypeId& type : column_types(*operation)) {
    recursive.rows.columns.push_back(new_column(type));
    recursive.working.columns.push_back(new_column(type));
    const delta::Type& described = query_.type(recursive.rows.columns.back());
    if (!described.storable) throw Unsupported("a column of type " + described.name);
  }
  if (recursive.rows.columns.empty()) throw Unsupported("no columns");
  owner.working_tables[definition.ctename] = {delta::make(recursive.working), recursive.working.columns};
  const Table base = coerced(level, operation->larg, operation);
  const Table step = coerced(level, operation->rarg, operation);
  recursive.rows.branches = {base.columns, step.columns};
  const Rel rows = delta::make(recursive, {base.rows, step.rows});
  if (!rows->free.empty()) throw Unsupported("a column of an outer query");
  return {rows, recursive.rows.columns};
}

Table Translator::generated(Level& level, RangeTblEntry* entry) {
  const Rel nothing = one_row();
  Rel arguments = nothing;
  delta::Generate rows;
  // Rows that depend only on the time are stored, so that those which stay are no change.
  const Stability moves = stability(pg::node(entry->functions));
  rows.clock = !moves.why.empty() && moves.only_clock &&
               !pg::contains(pg::node(entry->functions),
                             [](Node* node, int) { return IsA(node, Var) || IsA(node, SubLink); });
  level.clock_in_place = rows.clock;
  delta::Strings parts;
  const auto text = [&](Node* tree) {
    delta::Expr part = expression(level, tree, arguments);
    rows.select.uses.merge(part.uses);
    if (!part.unstable.empty()) rows.select.unstable = part.unstable;
    return part.sql;
  };
  for (Node* row : pg::items(entry->values_lists)) parts.push_back("(" + text(row) + ")");
  for (const RangeTblFunction* function : pg::items<RangeTblFunction>(entry->functions)) {
    if (!IsA(function->funcexpr, FuncExpr) ||
        castNode(FuncExpr, function->funcexpr)->funcformat != COERCE_EXPLICIT_CALL) {
      throw Unsupported("an expression in FROM that is not a function call");
    }
    RangeTblFunction* resolved = pg::copy(function);
    resolved->funcexpr = resolve(level, function->funcexpr, arguments);
    parts.push_back(text(resolved->funcexpr) + column_definitions(*function));
    if (rows.select.unstable.empty()) rows.select.unstable = stability(pg::node(resolved)).why;
  }
  level.clock_in_place = false;
  if (rows.clock) rows.select.unstable = {};
  rows.select.sql = entry->rtekind == RTE_VALUES
                        ? "VALUES " + delta::joined(parts)
                        : fmt::format("SELECT * FROM ROWS FROM ({}){} f", delta::joined(parts),
                                      entry->funcordinality ? " WITH ORDINALITY" : "");
  Table table;
  List* variables = NIL;
  PG(pg::compat::expand_entry(entry, nullptr, &variables));
  for (Node* variable : pg::items(variables)) {
    table.columns.push_back(IsA(variable, Var) ? new_column(type_of(variable)) : kNoColumn);
    if (table.columns.back() != kNoColumn) rows.columns.push_back(table.columns.back());
  }
  table.rows = cross(arguments != nothing ? arguments : nullptr, delta::make(rows));
  return table;
}

}  // namespace pg_trickle::analyze
