#include "pg_trickle/analyze/partitions.hpp"

#include "pg_trickle/analyze/scalar.hpp"
#include "pg_trickle/pg/countable.hpp"
#include "pg_trickle/pg/relations.hpp"
#include "pg_trickle/pg/result_set.hpp"
#include "pg_trickle/pg/scope.hpp"

extern "C" {
#include <catalog/pg_partitioned_table.h>
}

namespace pg_trickle::analyze {
namespace {

// The root's column by which `table` is first divided into ranges, or 0.
int range_column(Oid root, Oid table) {
  const pg::CatalogRow<FormData_pg_partitioned_table> key(PARTRELID, table);
  if (!key || key->partstrat != PARTITION_STRATEGY_RANGE) return 0;
  const AttrNumber column = key->partattrs.values[0];
  if (column <= 0 || !pg::is_countable(PG(get_atttype(table, column)))) return 0;
  const Datum stored = key.field(Anum_pg_partitioned_table_partclass).value_or(0);
  const auto* classes = reinterpret_cast<const oidvector*>(DatumGetPointer(stored));
  return is_builtin(classes->values[0]) ? PG(get_attnum(root, get_attname(table, column, false))) : 0;
}

std::optional<int64> first_value(const List* bound) {
  const auto* first = linitial_node(PartitionRangeDatum, bound);
  if (first->kind != PARTITION_RANGE_DATUM_VALUE) return std::nullopt;
  const auto* value = castNode(Const, first->value);
  const int64 number = pg::number_of(value->constvalue, value->consttype);
  const auto [least, greatest] = pg::ordinary_values(value->consttype);
  return least < number && number < greatest ? std::optional(number) : std::nullopt;
}

void narrow(std::vector<KeyRange>& ranges, int attnum, Node* stored) {
  const auto* bound = castNode(PartitionBoundSpec, stored);
  if (bound == nullptr || bound->is_default) return;
  auto range = std::ranges::find(ranges, attnum, &KeyRange::attnum);
  if (range == ranges.end()) range = ranges.insert(range, {attnum, PG_INT64_MIN, PG_INT64_MAX});
  if (const auto from = first_value(bound->lowerdatums)) range->lowest = std::max(range->lowest, *from);
  // With more columns, the first one's last value can be shared with the next partition.
  if (const auto to = first_value(bound->upperdatums))
    range->highest = std::min(range->highest, *to - (list_length(bound->upperdatums) == 1 ? 1 : 0));
}

void add_branch(Oid root, Oid branch, const std::vector<KeyRange>& above, Partitions& found) {
  PG(check_stack_depth());
  found.branches.insert(branch);
  const int attnum = range_column(root, branch);
  for (const pg::Child child : pg::children(branch)) {
    const pg::CatalogRow<FormData_pg_class> table(RELOID, child.table);
    if (!table || child.detaching) continue;
    std::vector<KeyRange> ranges = above;
    if (attnum != 0) narrow(ranges, attnum, pg::tree_in(table.field(Anum_pg_class_relpartbound)));
    found.digest += static_cast<int64>(hash_bytes_uint32_extended(child.table, table->relfilenode));
    if (table->relkind == RELKIND_PARTITIONED_TABLE) {
      add_branch(root, child.table, ranges, found);
      continue;
    }
    for (const KeyRange& range : ranges)
      found.digest += static_cast<int64>(
          hash_bytes_uint32_extended(child.table, hash_combine64(range.lowest, range.highest)));
    found.leaves[child.table] = {child.table, table->relfilenode, std::move(ranges)};
  }
}

}  // namespace

std::optional<delta::Partitioning> describe_partitioning(Oid root) {
  if (const pg::CatalogRow<FormData_pg_partitioned_table> key(PARTRELID, root);
      !key || key->partstrat == PARTITION_STRATEGY_HASH)
    return std::nullopt;
  const bool reads_all = PG(pg_class_aclcheck(root, GetUserId(), ACL_SELECT)) == ACLCHECK_OK;
  return delta::Partitioning{
      range_column(root, root), reads_all ? std::optional(describe_type({OIDOID})) : std::nullopt,
      describe_type({INT8OID}), describe_type({NUMERICOID}), describe_type({BYTEAOID})};
}

std::shared_ptr<const Partitions> read_partitions(Oid root) {
  const pg::Arena arena;
  const pg::AllocateIn scratch(arena.get());
  auto found = std::make_shared<Partitions>();
  add_branch(root, root, {}, *found);
  return found;
}

}  // namespace pg_trickle::analyze
