// Everything in the catalogs whose change can alter a query's result or its SQL. Takes no locks on it.
#pragma once

#include "pg_trickle/analyze/partitions.hpp"
#include "pg_trickle/pg/cache.hpp"

namespace pg_trickle::analyze {

// When one of these changes, the result may have changed without any write.
struct Dependency {
  // These numbers are stored. A Root is one from which others were found.
  enum Kind { Storage = 1, Member, Relation, Type, EnumLabel, Function, TextSearch, Root } kind;
  Oid object;
  Oid parent = InvalidOid;  // the source of a Member, the type of an EnumLabel, the catalog of a Root
  auto operator<=>(const Dependency&) const = default;
};

struct Dependencies {
  std::map<Dependency, uint64> versions;
  // Changes also with names, keys and privileges, after which the query must be analysed again.
  uint64 catalog_version = 0;
  std::set<Oid> tables;   // under any views
  bool unlogged = false;  // a crash empties one of them
  // Of the partitioned ones. They are not among `versions`, since their coming and going are changes.
  std::map<Oid, std::shared_ptr<const Partitions>> partitions;
  std::set<Oid> taken_for_immutable;  // support functions that were left VOLATILE
  pg::Watch watch;

  // Follow what the catalogs record, and the names in functions' bodies.
  void add_relation(Oid relid);
  void add_type(Oid type);
  // For what lists the labels of an enum. To anything else a new one makes no difference.
  void add_label_count(Oid type);
  // Every configuration and dictionary, since a query can choose among them row by row.
  void add_text_search();

  // Null unless the source has partitions.
  [[nodiscard]] std::shared_ptr<const Partitions> partitions_of(Oid source, bool only) const {
    const auto found = partitions.find(source);
    return only || found == partitions.end() ? nullptr : found->second;
  }
  // Of `versions`.
  [[nodiscard]] int64 digest() const;
};

// The present versions of what was once found, without the analysis that led to it.
std::map<Dependency, uint64> retrace(const std::map<Dependency, uint64>& found);
// What keeps changes to `members`, the tables that store a source, from being captured.
delta::Reason why_uncapturable(const std::vector<Oid>& members);
// Whether its rows are on other servers.
bool is_distributed(Oid table);
// Of TimescaleDB.
bool is_hypertable(Oid table);

// Those of a view's query.
std::shared_ptr<const Dependencies> dependencies_of(Oid view);

}  // namespace pg_trickle::analyze
