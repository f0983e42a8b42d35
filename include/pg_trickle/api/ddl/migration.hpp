// Carries stream tables across a change to the columns that they read.
//
// The server refuses to retype or drop a column that a view uses, and a query is held as a view. So each
// reader is *released*: its query is printed, and replaced by one that reads nothing. After the change it is
// *rebound*: the text is analysed again, and the table's columns take the types that result. That releases
// its own readers in turn. All of it happens in the caller's transaction, with each table's owner's rights.
#pragma once

#include "pg_trickle/analyze/dependencies.hpp"
#include "pg_trickle/api/ddl/lost_casts.hpp"
#include "pg_trickle/api/ddl/trusted_objects.hpp"

namespace pg_trickle::api {

// The stream tables whose queries use one of these columns of `table`, or of a table below it.
std::set<Oid> column_readers(Oid table, const std::set<std::string>& columns);
// Those that hold rows which follow from these columns, at any distance.
std::set<Oid> tables_derived_from(Oid table, const std::set<std::string>& columns);

class Migration {
 public:
  // `change` completes "cannot ...", in the error for a reader that does not survive.
  explicit Migration(std::string change) : change_(std::move(change)) {}

  // All the steps, around a user's statement that retypes these columns. Meanwhile each reader still depends
  // on its other inputs, so the server refuses to drop one, or cascades, as it always does.
  void alter(Oid table, const std::set<std::string>& columns, const std::function<void()>& statement);
  void release_readers(Oid table, const std::set<std::string>& columns);
  // For columns of `table` that are added, or come back in another order.
  void expect_reordering(Oid table) { reordered_ = table; }
  // For stream tables whose inputs get other values, so that no cast gives their rows.
  void expect_new_values(std::set<Oid> tables) { outdated_ = std::move(tables); }
  void rebind_readers();
  // Those, and the ones that rebinding had to empty. Call last, when what they read is filled.
  void refill_readers();

 private:
  struct Reader {
    catalog::Definition definition;
    std::string query;
    std::optional<LostCasts> lost_casts;  // if that is not as typed
    TrustedObjects trusted;
    int64 frozen_rows = 0;
    std::map<catalog::ColumnAddress, std::pair<Oid, Oid>> inputs;  // their types and collations
    std::set<Oid> upstream;                                        // at any distance
    std::shared_ptr<const analyze::Dependencies> dependencies;
  };

  void release(Oid table);
  void rebind(Reader& reader);
  bool retype_columns(catalog::Definition& definition, Query* query, const Reader& reader);
  void on_behalf_of(Oid table, const std::function<void()>& step) const;

  std::string change_;
  Oid reordered_ = InvalidOid;
  std::map<Oid, Reader> released_;
  std::set<Oid> outdated_;
};

// For columns that are about to change. Returns the IMMEDIATE tables that the change can reach, which are yet
// to be locked, and keeps the columns' other readers from being refreshed.
std::vector<Oid> hold_readers(Oid table, const std::set<std::string>& columns);
// The same, and locks those and `table` exclusively, without deadlocking with their reads.
void lock_with_readers(Oid table, const std::set<std::string>& columns);

// Without the casts and the literals' types that the server chose: they suited the old columns, and could
// round or overflow the new. Throws if the text would not mean the same.
std::string print_query(const catalog::Definition& definition);
// Whether the text that the user gave still means the stored query.
bool is_as_typed(const catalog::Definition& definition, const TrustedObjects& trusted);
// Analyses such text as the table's owner, and names the results after the table's columns.
Query* analyze_again(const catalog::Definition& definition, const std::string& text,
                     const TrustedObjects& trusted);

}  // namespace pg_trickle::api
