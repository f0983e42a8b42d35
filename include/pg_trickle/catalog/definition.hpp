// A stream table's definition: the only thing about it that cannot be derived.
//
// It is two views in the store schema. One is the query. The other selects the table, that view and the
// properties as constants. PostgreSQL therefore tracks, renames and dumps all of it, and no publication
// carries it to a subscriber.
#pragma once

#include "pg_trickle/pg/scope.hpp"
#include "pg_trickle/policy/schedule.hpp"

namespace pg_trickle::catalog {

enum class Mode { Auto, Differential, Full, Immediate };

// The names and values of the settings that a query's result depends on.
using PinnedSettings = std::vector<std::pair<std::string, std::string>>;

// The schemas and names of relations.
using RelationNames = std::vector<std::pair<std::string, std::string>>;

struct ColumnAddress {
  Oid table;
  AttrNumber number;
  auto operator<=>(const ColumnAddress&) const = default;
};

struct Definition {
  Oid table = InvalidOid;
  Oid query_view = InvalidOid;
  Oid properties_view = InvalidOid;
  std::string schedule;
  Mode mode = Mode::Auto;
  bool progressive = false;
  bool suspended = false;
  PinnedSettings pinned_settings;
  // What the query's relations were called when it was given. It follows renames, so these show a swap.
  RelationNames source_names{};
  // As it was given, with the casts that the server drops while they do nothing. It does not follow renames.
  std::string typed_query{};
  std::string frozen_where{};
  TimestampTz frozen_at = 0;  // see watermark.hpp
  // A gap hid changes to rows that froze between these two times; 0 if none did.
  TimestampTz doubted_from = 0;
  TimestampTz doubted_to = 0;
  // The positions of the columns that told its rows apart at its last refresh, for the tables that read it.
  std::vector<int> key{};
  // What its log of erased rows has digests of: the positions of some columns, then their types.
  std::string erasure_key{};
  // For dumps, the kind and name of everything in refresh/consent.hpp. Releases before 0.89.0 kept none.
  std::optional<std::vector<std::pair<std::string, std::string>>> consent{};
  bool rewrite = false;  // the planner may answer other queries from it
};

const char* mode_name(Mode mode);

// These lock nothing, and need a transaction.
std::optional<Definition> find_definition(Oid table);
std::vector<Definition> all_definitions();
// Locks the view that holds the query. A new query may replace that view while we wait.
std::optional<Definition> find_definition_to_print(Oid table);
// The stream table that a view or stage in the store schema belongs to, or InvalidOid.
Oid stream_table_of(Oid store_relation);
// The tables that the query reads, through any views, in OID order.
std::vector<Oid> tables_read(const Definition& definition);
// The stream tables among them.
std::vector<Oid> upstream_tables(const Definition& definition);
// What the query itself names, not looking through views. Column 0 stands for a relation of which it names
// none.
std::set<ColumnAddress> columns_read(const Definition& definition);
// The stream tables whose queries themselves name the column.
std::set<Oid> readers_of(ColumnAddress column);
// The stream tables whose queries read the relation, through any views.
std::set<Oid> readers_through_views(Oid relation);
// Replacing a view can close one too, so refreshes must ask as well.
void refuse_cycles(const Definition& definition);

// What the names of the table's other objects in the store schema start with.
std::string store_name(const Definition& definition);
// The stream table that `view` describes, if it is a properties view; else InvalidOid.
Oid table_described_by(Oid view);
// Called with a stream table's OID in every transaction that creates, alters or drops it.
using DefinitionListener = void (*)(Oid table);
void listen_for_definitions(DefinitionListener listener);
void announce_definition(Oid table);
// For a table that may have come to answer queries, or ceased to.
void replan_readers_of_sources(const Definition& definition);

// The session's values of the settings to pin.
PinnedSettings settings_to_pin();
// Whether the setting now has that value, or one that means the same.
bool session_has(const std::string& name, std::string_view pinned);
void apply_pinned_settings(const Definition& definition, const pg::LocalSettings& settings);

// What policy::parse_schedule() reads, and whatever else the server reads as an interval. Throws as that
// does.
policy::Schedule read_schedule(const std::string& text);

}  // namespace pg_trickle::catalog
