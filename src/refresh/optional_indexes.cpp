#include "pg_trickle/refresh/optional_indexes.hpp"

#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/refresh/reconcile.hpp"

namespace pg_trickle::refresh {
namespace {

// Costs are counted in updates that write to the indexes. One takes about as long as scanning a page.
constexpr int64 kScansPerRefresh = 2;
constexpr int64 kBuildPerPage = 16;
constexpr int64 kLeastBuild = 1000;
// A scan of so few pages is in proportion to any refresh.
constexpr int64 kFewPages = 8;
constexpr int64 kMostPagesPerUpdate = 4;

}  // namespace

void review_optional_indexes(Compiled& compiled, size_t stage, int64 updated) {
  const Oid table = compiled.storage.tables[stage];
  const int64 pages = [&] {
    const pg::OpenRelation relation(table, AccessShareLock);
    return PG(RelationGetNumberOfBlocks(relation.get()));
  }();
  OptionalIndexes& indexes = compiled.storage.optional_indexes[stage];
  if (!indexes.exist) {
    if (pages <= kFewPages + kMostPagesPerUpdate * updated ||
        !PG(ConditionalLockRelationOid(table, ShareLock)))
      return;
    set_optional_indexes(compiled, stage, true);
    // A load that comes in bursts soon keeps its indexes.
    indexes.patience *= 2;
    return;
  }
  indexes.loss = std::max<int64>(indexes.loss + updated - kScansPerRefresh * pages, 0);
  // A user's transaction could keep vacuum away for long.
  if (indexes.loss / indexes.patience <= kLeastBuild + kBuildPerPage * pages || IsTransactionBlock() ||
      !PG(ConditionalLockRelationOid(table, ShareUpdateExclusiveLock)))
    return;
  set_optional_indexes(compiled, stage, false);
  indexes.loss = 0;
}

}  // namespace pg_trickle::refresh
