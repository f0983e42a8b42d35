#include "pg_trickle/delta/batch_sql.hpp"

#include <fmt/format.h>

namespace pg_trickle::delta {
namespace {

Strings in_batch(const Stage& stage, const ColumnList& columns) {
  Strings values;
  for (const ColumnId column : columns) values.push_back(fmt::format("b.s{}", stage.position(column) + 1));
  return values;
}

Strings in_table(const Stage& stage, const ColumnList& columns) {
  Strings values;
  for (const ColumnId column : columns) values.push_back("t." + stored_name(stage, column));
  return values;
}

}  // namespace

// A batch that only inserts has nothing to look up.
std::string merge_sql(const Stage& stage, bool removes) {
  const Strings values = in_batch(stage, stage.columns);
  Strings assignments;
  for (size_t i = 0; i < values.size(); ++i) assignments.push_back(stage.column_names[i] + " = " + values[i]);
  const std::string insert =
      values.empty() ? "INSERT DEFAULT VALUES" : "INSERT VALUES (" + joined(values) + ")";
  const std::string into = fmt::format("MERGE INTO ONLY {} t USING batch b", stage.table);
  if (!removes) return fmt::format("{} ON false WHEN NOT MATCHED THEN {}", into, insert);
  return fmt::format(
      "{} ON t.ctid = b.stored {} WHEN MATCHED THEN DELETE WHEN NOT MATCHED AND b.stored IS NULL THEN {}",
      into, values.empty() ? "" : "WHEN MATCHED AND b.keep THEN UPDATE SET " + joined(assignments), insert);
}

std::string altered_rows_sql(const Plan& plan, const Stage& stage, bool removes) {
  const auto same_hash = [&](Locator::Kind kind, const ColumnList& columns) {
    return locate(kind, in_table(stage, columns))[0] + " = " + locate(kind, in_batch(stage, columns))[0];
  };
  const Locator& index = stage.row_index;
  std::string indexed = same_hash(index.kind, index.columns);
  if (index.kind == Locator::Columns) {
    Strings tests;
    for (const ColumnId key : index.columns) {
      const Type& type = plan.query.type(key);
      tests.push_back(fmt::format("({0}{2} {3} {1}{2} OR {0} IS NULL AND {1} IS NULL)",
                                  in_table(stage, {key})[0], in_batch(stage, {key})[0], type.compare_as,
                                  type.equals));
    }
    indexed = joined(tests, " AND ");
  }
  return fmt::format(
      "SELECT FROM batch b WHERE {} AND NOT EXISTS (SELECT FROM ONLY {} t WHERE {} AND {}) LIMIT 1",
      removes ? "b.keep" : "true", stage.table, indexed, same_hash(Locator::RowHash, stage.columns));
}

}  // namespace pg_trickle::delta
