// A read locks an IMMEDIATE table and then its sources, but a transaction that has used a source comes to the
// two the other way round. No one order suits both. So we wait freely only for our first lock, and give up
// the rest before anyone who waits for us looks for a deadlock. The next try takes another order.
#include "pg_trickle/api/ddl/migration.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/pg/lock.hpp"

namespace pg_trickle::api {
namespace {

enum class Order { ReadersFirst, WritersOutFirst, TableFirst };

// After these we take our chance, as DDL on a view and its table does.
constexpr int kRoundsOfOrders = 4;

bool is_read_through(Oid table) {
  const auto definition = catalog::find_definition(table);
  return definition && definition->mode == catalog::Mode::Immediate;
}

// Each comes after those that read it.
void add_downstream_first(Oid table, std::set<Oid>& seen, std::vector<Oid>& found) {
  if (!is_read_through(table) || !seen.insert(table).second) return;
  PG(check_stack_depth());
  const pg::CatalogRow<FormData_pg_class> relation(RELOID, table);
  for (AttrNumber column = 1; relation && column <= relation->relnatts; ++column) {
    for (const Oid reader : catalog::readers_of({table, column})) add_downstream_first(reader, seen, found);
  }
  found.push_back(table);
}

bool try_in_order(Order order, Oid table, const std::vector<Oid>& readers) {
  bool has_first = false;
  try {
    pg::in_subtransaction([&] {
      PG(LockRelationOid(order == Order::ReadersFirst ? readers.front() : table,
                         order == Order::WritersOutFirst ? ShareLock : AccessExclusiveLock));
      has_first = true;
      const int patience = std::max(DeadlockTimeout / 4, 1);
      const pg::LocalSettings settings;
      settings.set("lock_timeout", std::to_string(patience));
      for (const Oid reader : readers) PG(LockRelationOid(reader, AccessExclusiveLock));
      // Were we in the queue while we keep writers out, whoever has read the table and goes on to write it
      // would fail at once. Those who only wait for it are no obstacle: the server lets us pass them.
      const auto is_unused = [&] { return pg::conflicting_transactions(table, AccessExclusiveLock).empty(); };
      if (order == Order::WritersOutFirst && !pg::poll(pg::in_milliseconds(patience), is_unused))
        throw pg::Error(ERRCODE_LOCK_NOT_AVAILABLE, "the table is in use");
      PG(LockRelationOid(table, AccessExclusiveLock));
    });
    return true;
  } catch (const pg::Error& error) {
    if (!has_first || !pg::is_lock_failure(error)) throw;
    return false;
  }
}

}  // namespace

std::vector<Oid> hold_readers(Oid table, const std::set<std::string>& columns) {
  std::set<Oid> seen;
  std::vector<Oid> readers;
  // Before the table, so that no writer waits while we wait for a refresh.
  for (const Oid reader : column_readers(table, columns))
    is_read_through(reader) ? add_downstream_first(reader, seen, readers) : lock_against_refreshes(reader);
  std::erase_if(readers, [](Oid reader) { return pg::holds_lock(reader, AccessExclusiveLock); });
  return readers;
}

void lock_with_readers(Oid table, const std::set<std::string>& columns) {
  const std::vector<Oid> readers = hold_readers(table, columns);
  for (int round = 0; round < kRoundsOfOrders && !readers.empty(); ++round) {
    for (const Order order : {Order::ReadersFirst, Order::WritersOutFirst, Order::TableFirst}) {
      if (try_in_order(order, table, readers)) return;
    }
  }
  for (const Oid reader : readers) PG(LockRelationOid(reader, AccessExclusiveLock));
  PG(LockRelationOid(table, AccessExclusiveLock));
}

}  // namespace pg_trickle::api
