#include "pg_trickle/api/ddl/lost_casts.hpp"

#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/refresh/compiled.hpp"

extern "C" {
#include <parser/parse_type.h>
}

namespace pg_trickle::api {
namespace {

using CastType = LostCasts::Type;

CastType base_type(Oid type, int32 typmod) {
  const Oid base = PG(getBaseTypeAndTypmod(type, &typmod));
  return {base, typmod};
}

// Zeros for a column that is gone.
CastType column_type(Oid table, const std::string& column) {
  HeapTuple row = PG(SearchSysCacheCopyAttName(table, column.c_str()));
  if (row == nullptr) return {};
  const auto* attribute = pg::form<FormData_pg_attribute>(row);
  return base_type(attribute->atttypid, attribute->atttypmod);
}

// Nothing if a type's name no longer tells.
std::optional<std::set<CastType>> cast_targets(const std::string& text) {
  std::set<CastType> targets;
  bool known = true;
  const auto add = [&](const TypeName* name) {
    const Oid type = PG(LookupTypeNameOid(nullptr, name, true));
    if (type == InvalidOid) return false;
    int32 typmod = -1;
    PG(ReleaseSysCache(LookupTypeName(nullptr, name, &typmod, false)));
    targets.insert(base_type(type, typmod));
    // ARRAY[day]::date[] casts each element.
    if (const Oid element = PG(get_element_type(type))) targets.insert(base_type(element, typmod));
    return true;
  };
  pg::walk_raw(PG(linitial_node(RawStmt, raw_parser(text.c_str(), RAW_PARSE_DEFAULT))->stmt),
               [&](Node* node) {
                 if (IsA(node, TypeCast) && !IsA(castNode(TypeCast, node)->arg, A_Const))
                   known = add(castNode(TypeCast, node)->typeName) && known;
                 // As in date(at).
                 if (IsA(node, FuncCall) && list_length(castNode(FuncCall, node)->args) == 1)
                   add(PG(makeTypeNameFromNameList(castNode(FuncCall, node)->funcname)));
               });
  return known ? std::optional(targets) : std::nullopt;
}

// Without casts and literals, which come and go with the types, so that two analyses of one text line up.
std::vector<LostCasts::Expression> expressions_of(Query* query) {
  std::vector<LostCasts::Expression> found;
  pg::walk(pg::node(query), [&](Node* node, int) {
    switch (nodeTag(node)) {
      case T_FuncExpr:
        if (const CoercionForm form = castNode(FuncExpr, node)->funcformat;
            form == COERCE_EXPLICIT_CAST || form == COERCE_IMPLICIT_CAST)
          break;
        [[fallthrough]];
      case T_Var:
      case T_OpExpr:
      case T_Aggref:
      case T_WindowFunc:
      case T_FieldSelect:
      case T_SubscriptingRef:
      case T_CaseExpr:
      case T_CoalesceExpr:
      case T_MinMaxExpr:
      case T_NullIfExpr:
      case T_SubLink:
        found.push_back(
            {base_type(PG(exprType(node)), PG(exprTypmod(node))),
             IsA(node, OpExpr) && std::strcmp(PG(get_opname(castNode(OpExpr, node)->opno)), "/") == 0});
        break;
      default:
        break;
    }
    return true;
  });
  return found;
}

// Whether a cast back to the old type would leave a value of the new as it is, or else fail.
bool only_widens(CastType before, CastType after) {
  const auto digits = [](CastType type) { return type.second - VARHDRSZ; };
  const auto is_integer = [](Oid type) { return type == INT2OID || type == INT4OID || type == INT8OID; };
  const auto is_text = [](Oid type) { return type == TEXTOID || type == VARCHAROID; };
  if (is_integer(before.first) && is_integer(after.first))
    return PG(get_typlen(before.first) <= get_typlen(after.first));
  if (before.first != after.first && !(is_text(before.first) && is_text(after.first))) return false;
  // The low half of a numeric's modifier is its scale.
  return before.second == -1 || before == after ||
         (before.first == NUMERICOID && after.second != -1 &&
          static_cast<uint16>(digits(before)) == static_cast<uint16>(digits(after)));
}

}  // namespace

LostCasts::LostCasts(const catalog::Definition& definition)
    : expressions_(expressions_of(stored_query(definition.query_view))) {
  for (const catalog::ColumnAddress column : catalog::columns_read(definition)) {
    if (const char* name = PG(get_attname(column.table, column.number, true)))
      inputs_[{column.table, name}] = column_type(column.table, name);
  }
  const refresh::AsOwner owner(definition);
  if (!definition.typed_query.empty()) targets_ = cast_targets(definition.typed_query);
}

bool LostCasts::matter_to(Query* query) const {
  if (targets_ && targets_->empty()) return false;
  // A sum of wider integers is then a numeric of the same value, which only a division tells apart.
  const bool same_values = std::ranges::all_of(inputs_, [](const auto& input) {
    return only_widens(input.second, column_type(input.first.first, input.first.second));
  });
  return !std::ranges::equal(
      expressions_, expressions_of(query), [&](const Expression& before, const Expression& after) {
        return only_widens(before.type, after.type) || (same_values && !before.divides) ||
               (targets_ && !targets_->contains(before.type) &&
                (before.type.first == after.type.first || !targets_->contains({before.type.first, -1})));
      });
}

}  // namespace pg_trickle::api
