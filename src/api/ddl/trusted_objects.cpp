#include "pg_trickle/api/ddl/trusted_objects.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/analyze/usage.hpp"
#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/api/lifecycle/define.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

extern "C" {
#include <storage/sinval.h>
}

namespace pg_trickle::api {
namespace {

Oid without_array(Oid type) {
  const Oid element = PG(get_element_type(type));
  return element != InvalidOid ? element : type;
}

std::set<std::pair<Oid, Oid>> objects_in(Query* query) {
  std::set<std::pair<Oid, Oid>> objects;
  for (const Oid relid : pg::relations_in(pg::node(query))) objects.emplace(RelationRelationId, relid);
  pg::walk(pg::node(query), [&](Node* node, int) {
    for (const Oid function : analyze::functions_called_by(node))
      objects.emplace(ProcedureRelationId, function);
    switch (nodeTag(node)) {
      case T_OpExpr:
      case T_DistinctExpr:
      case T_NullIfExpr:
        objects.emplace(OperatorRelationId, reinterpret_cast<OpExpr*>(node)->opno);
        break;
      case T_ScalarArrayOpExpr:
        objects.emplace(OperatorRelationId, castNode(ScalarArrayOpExpr, node)->opno);
        break;
      case T_RowCompareExpr:
        for (const Oid op : pg::oids(castNode(RowCompareExpr, node)->opnos))
          objects.emplace(OperatorRelationId, op);
        break;
      case T_Var:
      case T_Const:
      case T_FieldSelect:
      case T_RowExpr:
      case T_ArrayExpr:
      case T_CoerceViaIO:
      case T_CoerceToDomain:
        objects.emplace(TypeRelationId, without_array(PG(exprType(node))));
        break;
      case T_RangeTblFunction:
        for (const Oid type : pg::oids(castNode(RangeTblFunction, node)->funccoltypes))
          objects.emplace(TypeRelationId, without_array(type));
        break;
      default:
        break;
    }
    return true;
  });
  return objects;
}

// A NULL finds the same overloads and types as a quoted literal, and is read by no code.
void blank_literals(Node* statement) {
  std::set<Node*> modifiers;
  pg::walk_raw(statement, [&](Node* node) {
    for (Node* modifier : pg::items(IsA(node, TypeName) ? castNode(TypeName, node)->typmods : NIL))
      modifiers.insert(modifier);
    if (IsA(node, A_Const) && IsA(&castNode(A_Const, node)->val, String) && !modifiers.contains(node))
      castNode(A_Const, node)->isnull = true;
    // The server's walker leaves this clause out.
    if (const auto* cycle =
            IsA(node, CommonTableExpr) ? castNode(CommonTableExpr, node)->cycle_clause : nullptr) {
      blank_literals(cycle->cycle_mark_value);
      blank_literals(cycle->cycle_mark_default);
    }
  });
}

// The server analyses the indexes, constraints and defaults of a retyped column again. These are the
// functions and operators that it can then find.
constexpr const char* kOverloads = R"(
  WITH used AS (SELECT u.refclassid, u.refobjid FROM pg_depend d JOIN pg_depend u USING (classid, objid)
                WHERE d.refclassid = 'pg_class'::regclass AND d.refobjid = {} AND d.refobjsubid = {})
  SELECT refclassid, other.oid FROM used JOIN pg_proc p ON (p.tableoid, p.oid) = (refclassid, refobjid)
    JOIN pg_proc other USING (proname, pronamespace) WHERE other.oid <> p.oid
  UNION SELECT refclassid, other.oid FROM used JOIN pg_operator o ON (o.tableoid, o.oid) = (refclassid, refobjid)
    JOIN pg_operator other USING (oprname, oprnamespace) WHERE other.oid <> o.oid)";

bool is_trusted(const std::pair<Oid, Oid>& object, Oid role) {
  const Oid author = analyze::is_builtin(object.second) ? role : analyze::owner_of(object);
  return PG(has_privs_of_role(author, role));
}

}  // namespace

std::string untrusted_object_in(Query* query, Oid role) {
  for (const auto& object : objects_in(query)) {
    if (!is_trusted(object, role)) return pg::described({object.first, object.second, 0});
  }
  return "";
}

TrustedObjects::TrustedObjects(const catalog::Definition& definition)
    : table_(definition.table), used_(objects_in(stored_query(definition.query_view))) {}

void TrustedObjects::add_type(Oid type) {
  used_.emplace(TypeRelationId, without_array(type));
  analyze::for_each_type_within(type, [&](Oid part) { used_.emplace(TypeRelationId, part); });
}

void TrustedObjects::check(Object object) const {
  if (used_.contains(object) || is_trusted(object, pg::relation_owner(table_))) return;
  const Oid author = analyze::owner_of(object);
  throw Refusal(ERRCODE_FEATURE_NOT_SUPPORTED,
                fmt::format("it would come to use {}, which belongs to {}",
                            pg::described({object.first, object.second, 0}), pg::role_name(author)),
                "That role's code could then run with the rights of the stream table's owner.",
                "Drop or rename it, or have a superuser take it over. A column's new type is also accepted "
                "if the stream table's owner makes the change.");
}

void TrustedObjects::check(Query* query) const {
  for (const Object& object : objects_in(query)) check(object);
}

Query* TrustedObjects::analyze(const std::string& text) const {
  Assert(GetUserId() == pg::relation_owner(table_));
  // Reading a literal can run a domain's check, so first see what the names mean without any. That holds only
  // if no invalidation came meanwhile.
  uint64 invalidations = 0;
  do {
    invalidations = SharedInvalidMessageCounter;
    RawStmt* statement = PG(linitial_node(RawStmt, raw_parser(text.c_str(), RAW_PARSE_DEFAULT)));
    blank_literals(statement->stmt);
    check(PG(parse_analyze_fixedparams(statement, text.c_str(), nullptr, 0, nullptr)));
  } while (invalidations != SharedInvalidMessageCounter);
  Query* query = analyze_select(text);
  check(query);
  return query;
}

void TrustedObjects::check_retyping(AttrNumber column, Oid type) const {
  const Oid old_type = PG(get_atttype(table_, column));
  for (const auto& types :
       {std::pair(old_type, type), std::pair(without_array(old_type), without_array(type))}) {
    Oid cast = InvalidOid;
    PG(find_coercion_pathway(types.second, types.first, COERCION_ASSIGNMENT, &cast));
    check({ProcedureRelationId, cast});
  }
  const pg::RunAs caller(GetUserId());
  for (const auto& row : pg::select_latest(fmt::format(fmt::runtime(kOverloads), table_, column)))
    check({static_cast<Oid>(std::stoul(row[0])), static_cast<Oid>(std::stoul(row[1]))});
}

}  // namespace pg_trickle::api
