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

// Normalised, since what is printed and read again can take another form.
std::set<std::string> conjuncts(Oid relid, Node* condition) {
  std::set<std::string> found;
  Node* normal = PG(eval_const_expressions(nullptr, condition));
  for (Node* part : pg::items(PG(make_ands_implicit(reinterpret_cast<::Expr*>(normal)))))
    found.insert(PG(deparse_expression(part, deparse_context_for("source", relid), false, true)));
  return found;
}

// An index on such a thing would fail the application's writes, also of rows that the query leaves out.
bool can_fail(Node* node, int /*depth*/) {
  if (IsA(node, CoerceViaIO) || IsA(node, CoerceToDomain)) return true;
  if (IsA(node, OpExpr)) {
    const std::string_view name = PG(get_opname(castNode(OpExpr, node)->opno));
    return name == "^" || ((name == "/" || name == "%") &&
                           constant(pg::items(castNode(OpExpr, node)->args).back()) == nullptr);
  }
  if (!IsA(node, FuncExpr)) return false;
  const FuncExpr* call = castNode(FuncExpr, node);
  if (call->funcformat == COERCE_EXPLICIT_CAST && PG(exprType(pg::items(call->args)[0])) == JSONBOID)
    return true;
  const std::set<std::string> partial{
      "div", "mod", "ln", "log", "log10", "power", "sqrt", "make_date", "make_timestamp", "decode"};
  return partial.contains(function_name(call->funcid));
}

// Around a change of the clocks, local times are not in the order of their instants. Some zones once moved by
// a day.
constexpr const char* kClockChange =
    "CASE WHEN {0} < '1996-01-01' THEN interval '2 days' ELSE interval '3 hours' END";

// Bounds of a function's argument, given its value.
using Bounds = std::pair<std::string, std::string>;

Bounds widened(const std::string& low, const std::string& high, bool by_clock_change) {
  if (!by_clock_change) return {low, high};
  return {fmt::format("{} - {}", low, kClockChange), fmt::format("{} + {}", high, kClockChange)};
}

std::optional<Bounds> truncation_bounds(Node* unit, bool zoned) {
  const Const* text = constant(unit);
  if (text == nullptr) return std::nullopt;
  std::string name = pg::text_of(text->constvalue);
  std::ranges::transform(name, name.begin(), pg_ascii_tolower);
  if (name.ends_with('s')) name.pop_back();
  constexpr int64 kDay = SECS_PER_DAY;
  const std::map<std::string, int64> seconds{
      {"second", 1},      {"minute", 60},       {"hour", 3600},         {"day", kDay},
      {"week", 7 * kDay}, {"month", 31 * kDay}, {"quarter", 92 * kDay}, {"year", 366 * kDay}};
  const auto length = seconds.find(name);
  if (length == seconds.end()) return std::nullopt;
  // A shorter unit keeps its argument's offset.
  return widened("{0}", fmt::format("{{0}} + interval '{} seconds'", length->second),
                 zoned && length->second >= kDay);
}

}  // namespace

std::vector<delta::SourceIndex> source_indexes(Relation table) {
  std::vector<delta::SourceIndex> indexes;
  for (const Oid oid : pg::oids(PG(RelationGetIndexList(table)))) {
    const pg::CatalogRow<FormData_pg_index> row(INDEXRELID, oid);
    const Oid method = pg::CatalogRow<FormData_pg_class>(RELOID, oid)->relam;
    if (!row->indisvalid || (method != BTREE_AM_OID && method != HASH_AM_OID)) continue;
    const pg::OpenRelation index(oid, AccessShareLock);
    bool null = false;
    const Datum stored = PG(SysCacheGetAttr(INDEXRELID, row.tuple(), Anum_pg_index_indexprs, &null));
    const std::vector<Node*> expressions =
        pg::items(null ? NIL : static_cast<List*>(PG(stringToNode(TextDatumGetCString(stored)))));
    delta::SourceIndex found{{}, method == BTREE_AM_OID};
    const Datum predicate = PG(SysCacheGetAttr(INDEXRELID, row.tuple(), Anum_pg_index_indpred, &null));
    if (!null)
      found.where = conjuncts(table->rd_id, pg::node(PG(stringToNode(TextDatumGetCString(predicate)))));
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

std::set<std::string> Translator::as_index_predicate(Node* resolved) const {
  const auto condition = over_source(resolved);
  return condition ? conjuncts(condition->relid, condition->tree) : std::set<std::string>{};
}

void Translator::describe_computed(ColumnId column, Node* resolved) {
  query_.columns[column].monotone = placeholder_column(resolved) ? std::nullopt : monotone(resolved);
  const auto found = over_source(resolved);
  if (!found || query_.type(column).less.empty() || !query_.type(column).storable) return;
  source_columns_.emplace(column, *found);
  query_.columns[column].source_name = index_element(found->relid, found->tree);
}

std::optional<Monotone> Translator::monotone(Node* resolved) {
  if (const auto column = placeholder_column(resolved)) {
    return query_.columns[*column].attnum != 0 ? std::optional(Monotone{*column, "{0}", "{0}"})
                                               : std::nullopt;
  }
  if (!IsA(resolved, FuncExpr) && !IsA(resolved, OpExpr)) return std::nullopt;
  const bool is_call = IsA(resolved, FuncExpr);
  const Oid function =
      is_call ? castNode(FuncExpr, resolved)->funcid : PG(get_opcode(castNode(OpExpr, resolved)->opno));
  const std::vector<Node*> arguments =
      pg::items(is_call ? castNode(FuncExpr, resolved)->args : castNode(OpExpr, resolved)->args);
  // Within a pattern, so without braces.
  const auto fixed = [&](size_t position) {
    const delta::Expr value = deparse(arguments[position]);
    return value.uses.empty() && value.unstable.empty() && value.sql.find_first_of("{}") == std::string::npos
               ? value.sql
               : "";
  };
  std::optional<Bounds> bounds;
  size_t varying = 1;
  switch (function) {
    case F_DATE_TRUNC_TEXT_TIMESTAMPTZ_TEXT:
      if (fixed(2).empty()) break;
      [[fallthrough]];
    case F_DATE_TRUNC_TEXT_TIMESTAMPTZ:
    case F_DATE_TRUNC_TEXT_TIMESTAMP:
      bounds = truncation_bounds(arguments[0], function != F_DATE_TRUNC_TEXT_TIMESTAMP);
      break;
    case F_DATE_BIN_INTERVAL_TIMESTAMP_TIMESTAMP:
    case F_DATE_BIN_INTERVAL_TIMESTAMPTZ_TIMESTAMPTZ:
      if (!fixed(0).empty() && !fixed(2).empty())
        bounds = {"{0}", fmt::format("{{0}} + extract(epoch FROM {}) * interval '1 second'", fixed(0))};
      break;
    case F_TIMEZONE_TEXT_TIMESTAMPTZ:
    case F_TIMEZONE_TEXT_TIMESTAMP: {
      const std::string back = fmt::format("pg_catalog.timezone({}, {{0}})", fixed(0));
      if (!fixed(0).empty()) bounds = widened(back, back, true);
      break;
    }
    case F_DATE_TIMESTAMP:
    case F_DATE_TIMESTAMPTZ: {
      const std::string start = function == F_DATE_TIMESTAMP ? "{0}::timestamp" : "{0}::timestamptz";
      bounds = widened(start, start + " + interval '24 hours'", function == F_DATE_TIMESTAMPTZ);
      // A search for any of the day's rows would first go through the whole margin, which few days need.
      if (function == F_DATE_TIMESTAMPTZ) {
        bounds->first = fmt::format(
            "CASE WHEN extract(timezone FROM {0}) = extract(timezone FROM {1}) THEN {0} ELSE {1} END", start,
            bounds->first);
      }
      varying = 0;
      break;
    }
    case F_TIMESTAMP_DATE:
    case F_TIMESTAMPTZ_DATE:
      bounds = {"{0}::date - 1", "{0}::date"};
      varying = 0;
      break;
    case F_INT4DIV:
    case F_INT8DIV:
    case F_INT84DIV:
      // The quotient is rounded towards zero.
      if (const int64 divisor = constant_integer(arguments[1]).value_or(0); divisor > 0) {
        constexpr const char* kEnd = "{{0}}::bigint * {0} {1} CASE WHEN {{0}} {2} 0 THEN {0} - 1 ELSE 0 END";
        bounds = {fmt::format(kEnd, divisor, "-", "<="), fmt::format(kEnd, divisor, "+", ">=")};
      }
      varying = 0;
      break;
    default:
      break;
  }
  constexpr size_t kMaxPattern = 1000;
  std::optional<Monotone> inner = bounds ? monotone(arguments[varying]) : std::nullopt;
  if (!inner || !bounds || inner->highest.size() > kMaxPattern) return std::nullopt;
  return Monotone{inner->of, delta::sql(inner->lowest, "(" + bounds->first + ")").sql,
                  delta::sql(inner->highest, "(" + bounds->second + ")").sql};
}

}  // namespace pg_trickle::analyze
