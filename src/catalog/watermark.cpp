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

// The watermark from before the ledger had one: that of a dump, or 0.
TimestampTz restored_at(const Definition& definition) {
  TimestampTz time = definition.frozen_at;
  Ledger("watermarks").find({definition.table}, [&](LedgerRow& row) {
    row.value();
    row.value();
    time = DatumGetTimestampTz(row.datum());
  });
  return time;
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

std::optional<TimestampTz> find_watermark_on(const Definition& definition, Snapshot snapshot) {
  std::optional<TimestampTz> seen;
  Ledger("watermarks").find_on({definition.table}, snapshot, [&](LedgerRow& row) {
    row.value();
    seen = DatumGetTimestampTz(row.datum());
  });
  const TimestampTz time = seen ? *seen : restored_at(definition);
  return time != 0 ? std::optional(time) : std::nullopt;
}

void advance_watermark(Oid table, TimestampTz time) {
  const auto definition = find_definition(table);
  if (!definition) return;
  Ledger("watermarks")
      .put({table}, {ObjectIdGetDatum(table), TimestampTzGetDatum(time),
                     TimestampTzGetDatum(restored_at(*definition))});
  if (time - definition->frozen_at > kMostLag) set_copy(*definition, time);
}

void copy_watermark_to_definition(Oid table) {
  if (const auto definition = find_definition(table))
    set_copy(*definition, find_watermark(*definition).value_or(0));
}

void forget_watermark(Oid table) {
  Ledger("watermarks").remove({table});
  if (const auto definition = find_definition(table)) set_copy(*definition, 0);
  forget_doubt(table);
}

void note_doubt(Oid table, TimestampTz from, TimestampTz to) {
  auto definition = find_definition(table);
  if (!definition) return;
  if (definition->doubted_to == 0) definition->doubted_from = from;
  definition->doubted_to = std::max(definition->doubted_to, to);
  store_properties(*definition);
}

void forget_doubt(Oid table) {
  auto definition = find_definition(table);
  if (!definition || definition->doubted_to == 0) return;
  definition->doubted_from = definition->doubted_to = 0;
  store_properties(*definition);
}

}  // namespace pg_trickle::catalog
