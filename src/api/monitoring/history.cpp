// What the refresh history says about a table.
#include "pg_trickle/api/monitoring/monitoring.hpp"

#include "pg_trickle/api/lifecycle/arguments.hpp"
#include "pg_trickle/catalog/history.hpp"
#include "pg_trickle/catalog/ledger.hpp"
#include "pg_trickle/catalog/reason.hpp"
#include "pg_trickle/citus/citus.hpp"
#include "pg_trickle/pg/names.hpp"

namespace pg_trickle::api {
namespace {

using Row = std::vector<pg::Value>;

// Error text can quote data, which is the owner's alone. In a reason it follows a colon.
pg::Value text_for(bool owner, pg::Value text, bool is_reason) {
  if (!text) return text;
  const std::string whole = pg::text_of(*text);
  if (owner) return pg::text_datum(whole);
  return pg::text_datum(is_reason ? whole.substr(0, whole.find(": ")) : "(shown to the owner only)");
}

Row present(catalog::LedgerRow& entry, bool owner) {
  constexpr int kNumbers = 4;
  Row row{entry.value(), entry.value(), entry.value(), entry.value()};
  const double milliseconds =
      static_cast<double>(DatumGetTimestampTz(row[3].value_or(0)) - DatumGetTimestampTz(row[2].value_or(0))) /
      1000;
  row.push_back(text_for(true, entry.value(), false));
  row.push_back(text_for(true, entry.value(), false));
  for (int i = 0; i < kNumbers; ++i) row.push_back(entry.value());
  row.emplace_back(Float8GetDatum(milliseconds));
  row.push_back(text_for(owner, entry.value(), false));
  row.push_back(text_for(owner, entry.value(), true));
  return row;
}

// Newest first, with the table's name in front if asked.
void add_history(const pg::ResultSet& result, const std::vector<Oid>& tables, int64 limit, bool named) {
  if (limit < 0) throw pg::Error(ERRCODE_INVALID_PARAMETER_VALUE, "max_rows must not be negative");
  std::map<int64, Row, std::greater<>> newest;
  for (const Oid table : tables) {
    const auto keep = [&](catalog::LedgerRow& entry) {
      entry.value();
      Row row = present(entry, owns(table));
      const int64 id = DatumGetInt64(row[0].value_or(0));
      if (named) row.insert(row.begin(), pg::text_datum(pg::relation_name(table)));
      newest[id] = row;
      if (std::ssize(newest) > limit) newest.erase(std::prev(newest.end()));
    };
    catalog::Ledger("history").read({table}, keep, std::min<int64>(limit, catalog::kHistoryLength));
  }
  for (const auto& entry : newest) result.add(entry.second);
}

int64 limit_argument(FunctionCallInfo fcinfo, int position) {
  return PG_ARGISNULL(position) ? PG_INT32_MAX : PG_GETARG_INT32(position);
}

struct Completed {
  TimestampTz end_time;
  std::string action;
  std::string reason;
};

// Newest first, until `visit` returns false.
void for_completed(Oid table, const std::function<bool(const Completed&)>& visit) {
  enum Column { EndTime = 3, Action, Status, Reason = 12 };
  const bool owner = owns(table);
  bool more = true;
  catalog::Ledger("history").read({table}, [&](catalog::LedgerRow& entry) {
    if (!more) return;
    entry.value();
    const Row row = present(entry, owner);
    const auto text = [&](Column column) { return row[column] ? pg::text_of(row[column].value_or(0)) : ""; };
    if (text(Status) == "COMPLETED")
      more = visit({DatumGetTimestampTz(row[EndTime].value_or(0)), text(Action), text(Reason)});
  });
}

}  // namespace

TimestampTz last_refresh_at(Oid table) {
  TimestampTz last = 0;
  for_completed(table, [&](const Completed& refresh) {
    last = refresh.end_time;
    return false;
  });
  return last;
}

std::string last_refresh_reason(Oid table) {
  std::string reason;
  for_completed(table, [&](const Completed& refresh) {
    reason = refresh.reason;
    return refresh.action == "NO_DATA";
  });
  return reason;
}

PG_TRICKLE_FUNCTION(get_refresh_history) {
  const Oid table = named_stream_table(fcinfo).table;
  if (!may_watch(table)) require_owner(table);
  if (citus::give_history(fcinfo, table, limit_argument(fcinfo, 1))) return 0;
  add_history(pg::ResultSet(fcinfo), {table}, limit_argument(fcinfo, 1), false);
  return 0;
}

PG_TRICKLE_FUNCTION(refresh_timeline) {
  std::vector<Oid> tables;
  for (const catalog::Definition& definition : catalog::all_definitions()) {
    if (may_watch(definition.table)) tables.push_back(definition.table);
  }
  add_history(pg::ResultSet(fcinfo), tables, limit_argument(fcinfo, 0), true);
  return 0;
}

}  // namespace pg_trickle::api
