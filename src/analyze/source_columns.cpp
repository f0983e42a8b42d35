// Computed columns that an index on a source can serve, and the indexes that it has.
#include "pg_trickle/analyze/translator.hpp"
#include "pg_trickle/delta/sql.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/result_set.hpp"

namespace pg_trickle::analyze {
namespace {

using delta::Monotone;

// As CREATE INDEX would have it.
std::string index_element(Oid relid, Node* tree) {
  const Node* inner = IsA(tree, RelabelType) ? pg::node(castNode(RelabelType, tree)->arg) : tree;
  const auto family = [](const Node* value) {
    return PG(lookup_type_cache(getBaseType(exprType(value)), TYPECACHE_BTREE_OPFAMILY))->btree_opf;
  };
  if (IsA(inner, Var) && family(inner) == family(tree))
    return pg::quote_name(PG(get_attname(relid, reinterpret_cast<const Var*>(inner)->varattno, false)));
  return fmt::format("({})", PG(deparse_expression(tree, deparse_context_for("source", relid), false, true)));
}

// An index on such a thing would fail the application's writes, also of rows that the query leaves out.
bool can_fail(Node* node, int /*depth*/) {
  if (IsA(node, CoerceViaIO) || IsA(node, CoerceToDomain)) return true;
  const auto divides_by_row = [](const List* arguments) {
    return constant(pg::items(arguments).back()) == nullptr;
  };
  if (IsA(node, OpExpr)) {
    const std::string_view name = PG(get_opname(castNode(OpExpr, node)->opno));
    return name == "^" || ((name == "/" || name == "%") && divides_by_row(castNode(OpExpr, node)->args));
  }
  if (!IsA(node, FuncExpr)) return false;
  const FuncExpr* call = castNode(FuncExpr, node);
  if (call->funcformat == COERCE_EXPLICIT_CAST && PG(exprType(pg::items(call->args)[0])) == JSONBOID)
    return true;
  const std::string name = function_name(call->funcid);
  if (name == "div" || name == "mod") return call->args != NIL && divides_by_row(call->args);
  const std::set<std::string> partial{"ln",   "log",       "log10",          "power",
                                      "sqrt", "make_date", "make_timestamp", "decode"};
  return partial.contains(name);
}

}  // namespace

// Normalised, as the planner would have it.
delta::Predicate Translator::predicate(Oid relid, Node* condition) const {
  delta::Predicate found;
  for (Node* part : conjuncts(PG(eval_const_expressions(nullptr, condition))))
    found[PG(deparse_expression(part, deparse_context_for("source", relid), false, true))] = kept(part);
  return found;
}

std::vector<delta::SourceIndex> Translator::source_indexes(Relation table) const {
  std::vector<delta::SourceIndex> indexes;
  for (const Oid oid : pg::oids(PG(RelationGetIndexList(table)))) {
    const pg::CatalogRow<FormData_pg_index> row(INDEXRELID, oid);
    const Oid method = pg::CatalogRow<FormData_pg_class>(RELOID, oid)->relam;
    if (!row->indisvalid || (method != BTREE_AM_OID && method != HASH_AM_OID)) continue;
    const pg::OpenRelation index(oid, AccessShareLock);
    const std::vector<Node*> expressions =
        pg::items(reinterpret_cast<List*>(pg::tree_in(row.field(Anum_pg_index_indexprs))));
    delta::SourceIndex found{{},
                             method == BTREE_AM_OID,
                             predicate(table->rd_id, pg::tree_in(row.field(Anum_pg_index_indpred))),
                             row->indisunique,
                             pg::relation_name(oid)};
    auto expression = expressions.begin();
    for (int i = 0; i < row->indnkeyatts; ++i) {
      const AttrNumber attnum = row->indkey.values[i];
      const auto* column = attnum > 0 ? TupleDescAttr(table->rd_att, attnum - 1) : nullptr;
      Node* key = column == nullptr
                      ? *expression++
                      : pg::node(PG(makeVar(1, attnum, column->atttypid, -1, column->attcollation, 0)));
      const TypeCacheEntry* type = PG(
          lookup_type_cache(getBaseType(exprType(key)), TYPECACHE_BTREE_OPFAMILY | TYPECACHE_HASH_OPFAMILY));
      if (index->rd_indcollation[i] != PG(exprCollation(key)) ||
          index->rd_opfamily[i] != (found.ordered ? type->btree_opf : type->hash_opf))
        break;
      found.keys.push_back({index_element(table->rd_id, key), (index->rd_indoption[i] & INDOPTION_DESC) != 0,
                            (index->rd_indoption[i] & INDOPTION_NULLS_FIRST) != 0});
    }
    if (!found.keys.empty()) indexes.push_back(found);
  }
  return indexes;
}

std::optional<SourceColumn> Translator::over_source(Node* resolved) const {
  std::optional<SourceColumn> found;
  const bool foreign = pg::contains(resolved, [&](Node* node, int) {
    const auto used = source_columns_.find(placeholder_column(node).value_or(kNoColumn));
    if (used == source_columns_.end()) return IsA(node, Var) || IsA(node, CollateExpr);
    found = found.value_or(used->second);
    return used->second.scan != found->scan;
  });
  if (foreign || !found || PG(contain_mutable_functions(resolved)) || pg::contains(resolved, can_fail))
    return std::nullopt;
  const std::function<Node*(Node*)> substitute = [&](Node* node) {
    const auto used = placeholder_column(node);
    return used ? source_columns_.at(*used).tree : pg::replace_children(node, substitute);
  };
  found->tree = substitute(resolved);
  // Each link of a chain can double it, and no index would be on such a thing.
  constexpr int kMaxNodes = 100;
  int size = 0;
  return pg::contains(found->tree, [&](Node*, int) { return ++size > kMaxNodes; }) ? std::nullopt : found;
}

delta::Predicate Translator::as_index_predicate(Node* resolved) const {
  const auto condition = over_source(resolved);
  return condition ? predicate(condition->relid, condition->tree) : delta::Predicate{};
}

void Translator::describe_computed(ColumnId column, Node* resolved) {
  if (const auto rising = placeholder_column(resolved) ? std::nullopt : monotone(resolved)) {
    query_.columns[column].rises_with = rising->of;
    if (query_.columns[rising->of].attnum != 0) query_.columns[column].monotone = rising;
  }
  const auto found = over_source(resolved);
  if (!found || query_.type(column).less.empty() || !query_.type(column).storable) return;
  source_columns_.emplace(column, *found);
  query_.columns[column].source_name = index_element(found->relid, found->tree);
}

std::optional<Monotone> Translator::monotone(Node* resolved) {
  if (const auto column = placeholder_column(resolved)) return Monotone{*column, "{0}", "{0}"};
  const auto call = as_rising_call(resolved);
  const auto bounds = call ? argument_bounds(*call) : std::nullopt;
  constexpr size_t kMaxPattern = 1000;
  std::optional<Monotone> inner = call && bounds ? monotone(call->rising) : std::nullopt;
  if (!inner || !bounds || inner->highest.size() > kMaxPattern) return std::nullopt;
  return Monotone{inner->of, delta::sql(inner->lowest, "(" + bounds->first + ")").sql,
                  delta::sql(inner->highest, "(" + bounds->second + ")").sql};
}

}  // namespace pg_trickle::analyze
