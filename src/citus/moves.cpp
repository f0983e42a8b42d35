#include "moves.hpp"

#include <charconv>

#include "description.hpp"
#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/pg/names.hpp"
#include "pg_trickle/pg/nodes.hpp"

namespace pg_trickle::citus {
namespace {

// By its name, since one that a split is making has nothing else to show.
bool is_shard_of_stream_table(Oid table) {
  if (table == InvalidOid) return false;
  const std::string_view text = PG(get_rel_name(table));
  const std::string_view digits = text.substr(text.rfind('_') + 1);
  int64 number = 0;
  std::from_chars(digits.begin(), digits.end(), number);
  if (number <= 0) return false;
  return std::ranges::any_of(described_tables(), [&](Oid whole) {
    return PG(get_rel_namespace(whole)) == PG(get_rel_namespace(table)) && analyze::is_distributed(whole) &&
           name_of_shard(whole, number) == text;
  });
}

bool is_split_being_decoded() {
  return !ask_catalogs(
              "SELECT FROM pg_replication_slots WHERE active AND starts_with(slot_name, "
              "'citus_shard_split_')")
              .empty();
}

}  // namespace

// Citus copies the shards and then replicates their changes. Ours are rebuilt on arrival anyway. And they
// have no key there, so each change would cost a scan, or fail and stall the move.
Node* without_stream_tables(CreatePublicationStmt* original) {
  if (!std::string_view(original->pubname).starts_with("citus_shard_")) return pg::node(original);
  CreatePublicationStmt* statement = pg::copy(original);
  for (PublicationObjSpec* member : pg::items<PublicationObjSpec>(statement->pubobjects)) {
    if (member->pubtable != nullptr &&
        is_shard_of_stream_table(PG(RangeVarGetRelid(member->pubtable->relation, NoLock, true))))
      statement->pubobjects = PG(list_delete_ptr(statement->pubobjects, member));
  }
  return pg::node(statement);
}

// A split decodes each change to a shard as one to an empty stand-in for a child, and crashes the server if
// that has gone. Citus drops those once the application's writes have stopped, but a refresh can come later.
// After an error it tries again by itself.
void check_drop(const DropStmt& statement) {
  if (statement.removeType != OBJECT_TABLE || !is_split_being_decoded()) return;
  for (List* name : pg::items<List>(statement.objects)) {
    const Oid table = PG(RangeVarGetRelid(makeRangeVarFromNameList(name), NoLock, true));
    if (description_of(table) || !is_shard_of_stream_table(table)) continue;
    throw pg::Error(
        ERRCODE_OBJECT_IN_USE,
        fmt::format("cannot drop {} while a shard split is being decoded", pg::relation_name(table)), "",
        "Citus drops it when it next cleans up.");
  }
}

}  // namespace pg_trickle::citus
