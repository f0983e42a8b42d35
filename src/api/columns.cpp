#include "pg_trickle/api/columns.hpp"

#include "pg_trickle/api/attachments.hpp"

#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/spi.hpp"

namespace pg_trickle::api {
namespace {

using fmt::format;

OutputColumn describe(const char* name, Oid type, int32 typmod, Oid collation) {
  return {pg::quote_name(name), pg::type_name(type, typmod) + pg::collate_clause(type, collation)};
}

// The server's own hint would be to truncate the application's table too.
void refuse_if_referenced(Oid table) {
  const std::vector<Oid> referrers = pg::oids(PG(heap_truncate_find_FKs(lappend_oid(NIL, table))));
  if (referrers.empty()) return;
  throw pg::Error(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST,
                  format("cannot change the columns of stream table {}", pg::relation_name(table)),
                  format("A foreign key of {} refers to it.", pg::relation_name(referrers.front())),
                  "Drop the foreign key, change the query, and add the key again.");
}

bool has_lost_replica_identity(Oid table) {
  const pg::OpenRelation relation(table, NoLock);
  return relation->rd_rel->relreplident == REPLICA_IDENTITY_INDEX &&
         PG(RelationGetReplicaIndex(relation.get())) == InvalidOid;
}

}  // namespace

std::vector<OutputColumn> columns_of(Query* query) {
  std::vector<OutputColumn> columns;
  for (const TargetEntry* entry : pg::items<TargetEntry>(query->targetList)) {
    Node* value = pg::node(entry->expr);
    if (entry->resjunk) continue;
    columns.push_back(
        describe(entry->resname, PG(exprType(value)), PG(exprTypmod(value)), PG(exprCollation(value))));
  }
  return columns;
}

std::vector<OutputColumn> columns_of(Oid relid) {
  const pg::OpenRelation relation(relid, AccessShareLock);
  std::vector<OutputColumn> columns;
  for (int i = 0; i < relation->rd_att->natts; ++i) {
    const auto* column = TupleDescAttr(relation->rd_att, i);
    if (column->attisdropped) continue;
    columns.push_back(
        describe(NameStr(column->attname), column->atttypid, column->atttypmod, column->attcollation));
  }
  return columns;
}

// Columns can only be added at the end, so those after the first new one are dropped and added again.
void reshape(Oid table, const std::vector<OutputColumn>& wanted) {
  const std::vector<OutputColumn> present = columns_of(table);
  if (present == wanted) return;
  const std::vector<Attachment> before = attachments(table);
  std::vector<std::string> steps;
  auto next = wanted.begin();
  for (const OutputColumn& column : present) {
    if (next != wanted.end() && *next == column) {
      ++next;
    } else {
      steps.push_back("DROP COLUMN " + column.name);
    }
  }
  for (; next != wanted.end(); ++next) steps.push_back(format("ADD COLUMN {} {}", next->name, next->type));
  const Oid owner = pg::relation_owner(table);
  const std::string name = pg::relation_name(table);
  refuse_if_referenced(table);
  pg::execute_for_user(owner, format("TRUNCATE {0}; ALTER TABLE {0} {1}", name, fmt::join(steps, ", ")));
  const std::vector<Attachment> after = attachments(table);
  for (const Attachment& attachment : before) {
    if (std::ranges::count(after, attachment) > 0) continue;
    try {
      pg::in_subtransaction([&] { attachment.restore(table, owner); });
    } catch (const pg::Error& error) {
      // Its column is gone, or now of a type that it does not suit.
      const int category = ERRCODE_TO_CATEGORY(error.sqlstate());
      const bool unsuited = category == ERRCODE_SYNTAX_ERROR_OR_ACCESS_RULE_VIOLATION ||
                            category == ERRCODE_FEATURE_NOT_SUPPORTED;
      if (!unsuited || error.sqlstate() == ERRCODE_INSUFFICIENT_PRIVILEGE) throw;
    }
  }
  if (has_lost_replica_identity(table))
    pg::execute_unseen(owner, format("ALTER TABLE {} REPLICA IDENTITY FULL", name));
}

}  // namespace pg_trickle::api
