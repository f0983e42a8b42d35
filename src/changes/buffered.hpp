// The changes that capture has recorded in the source's buffer.
#pragma once

#include "pg_trickle/capture/record.hpp"
#include "pg_trickle/changes/change_source.hpp"

namespace pg_trickle::changes {

class BufferedChanges : public ChangeSource {
 public:
  explicit BufferedChanges(Question question) : question_(std::move(question)) {}

  [[nodiscard]] capture::Pending pending() const override {
    return capture::pending_changes(question_.capture, question_.since, GetActiveSnapshot());
  }

  bool read(TupleTableSlot* row, const Visitor& visit) const override {
    pg::Arena arena;
    std::vector<size_t> positions;
    capture::RecordReader::Values values;
    bool complete = true;
    const auto decode = [&](std::string_view record) {
      capture::RecordReader reader(record);
      complete = complete && locate_columns(reader.columns(), row->tts_tupleDescriptor, positions);
      while (const int sign = complete ? reader.next(values) : 0) {
        fill(row, values, positions, sign, arena.get());
        visit(row);
      }
      arena.reset();
    };
    return capture::read_records(question_.capture, question_.since, GetActiveSnapshot(), decode) && complete;
  }

 private:
  // False if the record lacks a column.
  bool locate_columns(const std::vector<capture::RecordColumn>& stored, TupleDesc wanted,
                      std::vector<size_t>& positions) const {
    positions.clear();
    for (const int attnum : question_.columns) {
      const auto found = std::ranges::find(stored, attnum, &capture::RecordColumn::attnum);
      if (found == stored.end() ||
          found->width != TupleDescAttr(wanted, static_cast<int>(positions.size()))->attlen)
        return false;
      positions.push_back(found - stored.begin());
    }
    return true;
  }

  static Datum to_datum(std::string_view bytes, const FormData_pg_attribute& column, MemoryContext memory) {
    if (column.attbyval) {
      Datum aligned = 0;
      std::memcpy(&aligned, bytes.data(), bytes.size());
      return fetch_att(&aligned, true, column.attlen);
    }
    void* aligned = PG(MemoryContextAlloc(memory, bytes.size()));
    std::memcpy(aligned, bytes.data(), bytes.size());
    return PointerGetDatum(aligned);
  }

  static void fill(TupleTableSlot* row, const capture::RecordReader::Values& values,
                   const std::vector<size_t>& positions, int sign, MemoryContext memory) {
    ExecClearTuple(row);
    const int count = static_cast<int>(positions.size());
    for (int i = 0; i < count; ++i) {
      const std::optional<std::string_view>& value = values[positions[i]];
      row->tts_isnull[i] = !value;
      row->tts_values[i] = value ? to_datum(*value, *TupleDescAttr(row->tts_tupleDescriptor, i), memory) : 0;
    }
    row->tts_values[count] = Int32GetDatum(sign);
    row->tts_isnull[count] = false;
    ExecStoreVirtualTuple(row);
  }

  Question question_;
};

}  // namespace pg_trickle::changes
