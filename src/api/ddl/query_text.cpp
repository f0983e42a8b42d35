// A stored query as text that the server can analyse afresh, once the columns under it have changed.
#include "pg_trickle/api/ddl/migration.hpp"

#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::api {
namespace {

// Constants print and read back alike under these, and names resolve as they did at creation.
class TextSettings {
 public:
  explicit TextSettings(const catalog::Definition& definition) : owner_(definition) {
    pg::print_exactly(settings_.set("array_nulls", "on").set("xmloption", "content"));
  }

 private:
  refresh::AsOwner owner_;
  pg::LocalSettings settings_;
};

// Whether a quoted literal would get `type` by being compared with `operand`.
bool takes_type_from(Node* operand, Oid type) {
  const Oid other = PG(exprType(operand));
  const char category = PG(TypeCategory(type));
  const bool quoted = category == TYPCATEGORY_STRING || category == TYPCATEGORY_ENUM ||
                      category == TYPCATEGORY_DATETIME || type == UUIDOID;
  return quoted && !IsA(operand, Const) && (other == type || (other == VARCHAROID && type == TEXTOID));
}

Node* untyped_literal(Oid type, Datum value) {
  const char* text = pg::printed(type, value);
  constexpr int kCStringLength = -2;
  return pg::node(
      PG(makeConst(UNKNOWNOID, -1, InvalidOid, kCStringLength, CStringGetDatum(text), false, false)));
}

bool is_literal(Node* node) { return IsA(node, Const) && !castNode(Const, node)->constisnull; }

// So that status = 'paid' goes on working when status becomes an enum.
void untype_comparison(OpExpr* comparison) {
  if (comparison->opresulttype != BOOLOID || list_length(comparison->args) != 2) return;
  const std::vector<Node*> sides = pg::items(comparison->args);
  for (const int side : {0, 1}) {
    const Const* literal = is_literal(sides[side]) ? castNode(Const, sides[side]) : nullptr;
    if (literal != nullptr && takes_type_from(sides[1 - side], literal->consttype))
      lfirst(list_nth_cell(comparison->args, side)) =
          untyped_literal(literal->consttype, literal->constvalue);
  }
}

// The same for status IN ('paid', 'sent').
void untype_list(ScalarArrayOpExpr* comparison) {
  const std::vector<Node*> sides = pg::items(comparison->args);
  Node* list = sides[1];
  // One that has lost its cast no longer fits the array.
  const auto is_element = [&](Node* item) {
    return is_literal(item) && castNode(Const, item)->consttype == castNode(ArrayExpr, list)->element_typeid;
  };
  if (IsA(list, ArrayExpr) && std::ranges::all_of(pg::items(castNode(ArrayExpr, list)->elements), is_element))
    list = PG(eval_const_expressions(nullptr, list));
  if (!is_literal(list)) return;
  const Const* array = castNode(Const, list);
  if (takes_type_from(sides[0], PG(get_element_type(array->consttype))))
    lsecond(comparison->args) = untyped_literal(array->consttype, array->constvalue);
}

Node* as_written(Node* node) {
  PG(check_stack_depth());
  if (!IsA(node, Query)) {
    Node* bare = pg::replace_children(PG(strip_implicit_coercions(node)), as_written);
    if (IsA(bare, OpExpr)) untype_comparison(castNode(OpExpr, bare));
    if (IsA(bare, ScalarArrayOpExpr)) untype_list(castNode(ScalarArrayOpExpr, bare));
    return bare;
  }
  // A list of aliases names columns by their position, which may be about to change.
  for (RangeTblEntry* entry : pg::items<RangeTblEntry>(castNode(Query, node)->rtable)) {
    if (entry->rtekind == RTE_RELATION && entry->alias != nullptr) entry->alias->colnames = NIL;
  }
  return pg::replace_children(node, as_written);
}

}  // namespace

std::string print_query(const catalog::Definition& definition) {
  Query* query = stored_query(definition.query_view);
  const TextSettings settings(definition);
  if (const std::string lost = analyze::lost_in_print(query); !lost.empty())
    throw pg::Error(ERRCODE_FEATURE_NOT_SUPPORTED, "its query cannot be analysed again because of " + lost);
  Query* written = castNode(Query, as_written(pg::node(query)));
  return PG(pg_get_querydef(written, false));
}

bool is_as_typed(const catalog::Definition& definition, const TrustedObjects& trusted) {
  bool same = false;
  pg::succeeds([&] {
    same = !definition.typed_query.empty() &&
           pg::query_sql(analyze_again(definition, definition.typed_query, trusted)) ==
               pg::query_sql(stored_query(definition.query_view));
  });
  return same;
}

Query* analyze_again(const catalog::Definition& definition, const std::string& text,
                     const TrustedObjects& trusted) {
  const TextSettings settings(definition);
  Query* query = trusted.analyze(text);
  for (TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    if (!entry->resjunk) entry->resname = PG(get_attname(definition.query_view, entry->resno, false));
  }
  return query;
}

}  // namespace pg_trickle::api
