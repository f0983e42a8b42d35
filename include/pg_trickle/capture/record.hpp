// The format of captured changes. A record is
//
//   count:u16  {attnum:i16 width:i16} * count     its columns; a width of -1 means varying
//   {sign:i8  {value} * count} *                  its changes, to the end of the record
//
// and a value is 0:u8 for NULL, or 1:u8 and then its bytes, a varying one after its length:u32.
// Nothing is aligned. This header needs no server.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <vector>

namespace pg_trickle::capture {

struct RecordColumn {
  int16_t attnum;
  int16_t width;
};

// Throws std::out_of_range where a record is cut short.
class RecordReader {
 public:
  using Values = std::vector<std::optional<std::string_view>>;

  explicit RecordReader(std::string_view record) : rest_(record) {
    columns_.resize(take<uint16_t>());
    for (RecordColumn& column : columns_) column = take<RecordColumn>();
  }

  [[nodiscard]] const std::vector<RecordColumn>& columns() const { return columns_; }

  // The next change's sign, or 0 at the end.
  int next(Values& values) {
    if (rest_.empty()) return 0;
    const int sign = take<int8_t>() < 0 ? -1 : 1;
    values.resize(columns_.size());
    for (size_t i = 0; i < columns_.size(); ++i) {
      values[i].reset();
      if (take<uint8_t>() != 0)
        values[i] = bytes(columns_[i].width < 0 ? take<uint32_t>() : columns_[i].width);
    }
    return sign;
  }

 private:
  std::string_view bytes(size_t count) {
    if (count > rest_.size()) throw std::out_of_range("a change record is cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  template <class T>
  T take() {
    T value;
    std::memcpy(&value, bytes(sizeof value).data(), sizeof value);
    return value;
  }

  std::string_view rest_;
  std::vector<RecordColumn> columns_;
};

}  // namespace pg_trickle::capture
