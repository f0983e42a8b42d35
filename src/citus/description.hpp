// A distributed stream table's definition, as every node has it.
//
// It is the arguments of a trigger on the table. Citus gives a table's triggers to each shard that it makes,
// moves or splits, and to each node that joins, in the same transactions as the rest. So no shard can be read
// without it. The query is text there, so the coordinator also keeps it as a view, by which the server tracks
// what it uses and follows renames.
#pragma once

#include "cluster.hpp"
#include "pg_trickle/catalog/definition.hpp"

namespace pg_trickle::citus {

struct Description {
  catalog::Definition definition;
  // With every table's schema.
  std::string query;
  // Each shard has its own aggregates. The first column is a NULL, which stands for a value of that shard.
  bool partial = false;
  // The names of the coordinator's views: the query, and for partial aggregates the one that the user gave.
  std::string view{};
  std::string whole_view{};
  // Set if it was found on a shard.
  std::optional<int64> shard{};
};

inline constexpr const char* kCreateAgain = "Drop the stream table, and create it again.";
inline constexpr const char* kDistributeAgain =
    "Distribute its sources, and then call pgtrickle.repair_stream_table().";

// What each shard is to do as it is given a description, in the coordinator's transaction.
enum class Order { Keep, TakeProperties, TakeQuery, TakeQueryAndFill, Refresh, Repair };

// Null unless the table is a distributed stream table or a shard of one.
std::shared_ptr<const Description> description_of(Oid table);
// Whether it is a distributed table of partial aggregates.
bool is_partial(Oid table);
// Whether it has come from a dump, and has yet to be distributed again.
bool awaits_distribution(Oid table);
// Raises an error unless the table has shards, and is managed from this node.
void require_coordinator(Oid table);
// The name of the table that the user created, which for partial aggregates is their reader.
std::string users_table(Oid table);
// Says "cannot `change`", since the stream table has that `relation` to it, and gives the cure.
[[noreturn]] void refuse_for_reader(const std::string& change, Oid reader, const std::string& relation);
// The tables that have one.
std::vector<Oid> described_tables();
// The distributed stream tables, on the coordinator.
std::vector<catalog::Definition> distributed_tables();
// The names of the tables that the query reads, in its parse tree.
std::vector<RangeVar*> tables_named(Node* parsed);
RawStmt* parsed_query(const Description& description);
// Those tables, in the same order.
std::vector<Oid> named_sources(const Description& description);

// On the coordinator.
void send(const Description& description, Order order);
// Whether it is such a statement as that sends.
bool is_description(const CreateTrigStmt& statement);
struct Message {
  Order order = Order::Keep;
  // Citus may have told a node of these on another connection, and not have committed.
  std::vector<Shard> shards{};
};
// Takes out what is not part of the description, since Citus would repeat it whenever it copies the trigger.
Message take_message(CreateTrigStmt& statement);
// Whether the table has that description already.
bool is_stored(Oid table, const CreateTrigStmt& statement);

// The views on the coordinator, or InvalidOid.
Oid view_of(Oid table);
Oid whole_view_of(Oid table);
// Returns its name. It takes the place of `old`, if that is valid.
std::string store_view(Oid table, Query* query, Oid old);
// Lets the trigger and the views be dropped without the table.
void release_parts(Oid table);

}  // namespace pg_trickle::citus
