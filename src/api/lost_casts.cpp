#include "pg_trickle/api/lost_casts.hpp"

#include "pg_trickle/api/define.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/refresh/compiled.hpp"

extern "C" {
#include <parser/parse_type.h>
}

namespace pg_trickle::api {
namespace {

using Names = std::set<std::string>;

template <class T>
std::vector<T*> find_raw(Node* root, NodeTag tag) {
  std::vector<T*> found;
  pg::walk_raw(root, [&](Node* node) {
    if (nodeTag(node) == tag) found.push_back(reinterpret_cast<T*>(node));
  });
  return found;
}

Node* parse(const std::string& text) {
  return PG(linitial_node(RawStmt, raw_parser(text.c_str(), RAW_PARSE_DEFAULT))->stmt);
}

// By the type cast to, the columns under each cast.
using Casts = std::map<std::pair<Oid, int32>, std::multiset<Names>>;

Casts casts_in(Node* statement) {
  Casts casts;
  const auto add = [&](Node* value, const TypeName* name, bool is_call) {
    Names names;
    for (const ColumnRef* column : find_raw<ColumnRef>(value, T_ColumnRef)) {
      const Node* last = pg::items(column->fields).back();
      if (IsA(last, String)) names.insert(strVal(last));
    }
    const Oid type = PG(LookupTypeNameOid(nullptr, name, true));
    if (names.empty() || (is_call && type == InvalidOid)) return;
    int32 typmod = -1;
    if (type != InvalidOid) PG(ReleaseSysCache(LookupTypeName(nullptr, name, &typmod, false)));
    casts[{type, typmod}].insert(names);
  };
  for (const TypeCast* cast : find_raw<TypeCast>(statement, T_TypeCast))
    add(cast->arg, cast->typeName, false);
  // As in date(at).
  for (const FuncCall* call : find_raw<FuncCall>(statement, T_FuncCall)) {
    if (list_length(call->args) == 1)
      add(pg::node(call->args), PG(makeTypeNameFromNameList(call->funcname)), true);
  }
  return casts;
}

Names aliases_in(Node* statement) {
  Names aliases;
  pg::walk_raw(statement, [&](Node* node) {
    if (IsA(node, ResTarget) && castNode(ResTarget, node)->name != nullptr)
      aliases.insert(castNode(ResTarget, node)->name);
    const List* names = IsA(node, Alias)             ? castNode(Alias, node)->colnames
                        : IsA(node, CommonTableExpr) ? castNode(CommonTableExpr, node)->aliascolnames
                                                     : NIL;
    for (const Node* name : pg::items(names)) aliases.insert(strVal(name));
  });
  return aliases;
}

size_t count_distinct(const std::multiset<Names>& casts) {
  return std::set(casts.begin(), casts.end()).size();
}

std::vector<bool> divisions_in(Query* query) {
  std::vector<bool> of_integers;
  pg::walk(pg::node(query), [&](Node* node, int) {
    if (!IsA(node, OpExpr) || std::strcmp(PG(get_opname(castNode(OpExpr, node)->opno)), "/") != 0)
      return true;
    const Oid type = castNode(OpExpr, node)->opresulttype;
    of_integers.push_back(type == INT2OID || type == INT4OID || type == INT8OID);
    return true;
  });
  return of_integers;
}

// Zeros for a column that is gone.
std::pair<Oid, int32> type_of(Oid table, const std::string& column) {
  HeapTuple row = PG(SearchSysCacheCopyAttName(table, column.c_str()));
  if (row == nullptr) return {};
  const auto* attribute = pg::form<FormData_pg_attribute>(row);
  return {attribute->atttypid, attribute->atttypmod};
}

}  // namespace

LostCasts::LostCasts(const catalog::Definition& definition, const std::string& printed) {
  if (definition.typed_query.empty()) {
    divisions_ = divisions_in(stored_query(definition.query_view));
    return;
  }
  for (const catalog::ColumnAddress column : catalog::columns_read(definition)) {
    if (const char* name = PG(get_attname(column.table, column.number, true)))
      input_types_[{column.table, name}] = type_of(column.table, name);
  }
  const refresh::AsOwner owner(definition);
  Node* typed = parse(definition.typed_query);
  aliases_ = aliases_in(typed);
  Casts printed_casts = casts_in(parse(printed));
  for (const auto& [type, casts] : casts_in(typed)) {
    // Counted, since a column may have been renamed; and both ways, since GROUP BY 1 prints its cast again.
    const std::multiset<Names>& kept = printed_casts[type];
    if (casts.size() <= kept.size() && count_distinct(casts) <= count_distinct(kept)) continue;
    for (const Names& names : casts) {
      if (casts.count(names) > kept.count(names)) lost_[type].insert(names.begin(), names.end());
    }
  }
}

bool LostCasts::matter_to(Query* query) const {
  if (divisions_) return !std::ranges::equal(divisions_in(query), *divisions_, std::less_equal{});
  return std::ranges::any_of(lost_, [&](const auto& entry) {
    const bool sets_modifier = entry.first.second != -1;
    Names changed;
    Names unchanged;
    for (const auto& [column, before] : input_types_) {
      const Type now = type_of(column.first, column.second);
      (now.first != before.first || (sets_modifier && now != before) ? changed : unchanged)
          .insert(column.second);
    }
    // An alias or an old name may stand for a column that changed.
    return !changed.empty() && std::ranges::any_of(entry.second, [&](const std::string& name) {
      return changed.contains(name) || aliases_.contains(name) || !unchanged.contains(name);
    });
  });
}

}  // namespace pg_trickle::api
