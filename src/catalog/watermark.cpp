#include "pg_trickle/catalog/watermark.hpp"

#include "pg_trickle/catalog/definition_writer.hpp"
#include "pg_trickle/catalog/ledger.hpp"

namespace pg_trickle::catalog {
namespace {

// Each copy is DDL, which would bloat the catalogs if every refresh made one.
constexpr int64 kMostLag = USECS_PER_HOUR;

void set_copy(Definition definition, TimestampTz time) {
  if (std::exchange(definition.frozen_at, time) != time) store_properties(definition);
}

}  // namespace

std::optional<TimestampTz> find_watermark(const Definition& definition) {
  if (definition.frozen_where.empty()) return std::nullopt;
  TimestampTz time = definition.frozen_at;
  Ledger("watermarks").read({definition.table}, [&](LedgerRow& row) {
    row.value();
    time = std::max(time, DatumGetTimestampTz(row.datum()));
  });
  return time != 0 ? std::optional(time) : std::nullopt;
}

void advance_watermark(Oid table, TimestampTz time) {
  Ledger("watermarks").put({table}, {ObjectIdGetDatum(table), TimestampTzGetDatum(time)});
  if (const auto definition = find_definition(table); definition && time - definition->frozen_at > kMostLag)
    set_copy(*definition, time);
}

void copy_watermark_to_definition(Oid table) {
  if (const auto definition = find_definition(table))
    set_copy(*definition, find_watermark(*definition).value_or(0));
}

void forget_watermark(Oid table) {
  Ledger("watermarks").remove({table});
  if (const auto definition = find_definition(table)) set_copy(*definition, 0);
}

}  // namespace pg_trickle::catalog
