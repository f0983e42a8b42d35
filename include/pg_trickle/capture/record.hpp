// The format of one statement's changes to one table. A record is
//
//   columns                     a bit for each attribute number from 1 on, seven to a byte as in a varint
//   [4:u8 table:varint]         for the rows of a partition or child
//   {change:u8 {value} *} *     a value for each column; an update has the old row and then the new
//
// Each value begins with a Tag, and gives its own length. Nothing is aligned. This header needs no server.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "pg_trickle/capture/bytes.hpp"

namespace pg_trickle::capture {

enum class Change : uint8_t { None, Insert, Delete, Update };

enum class Tag : uint8_t {
  Null,
  Same,     // as in the update's old row
  Bytes,    // length:varint bytes
  Pointer,  // length:varint pointer, to an out-of-line value that the update left in place
  Removed,  // as Pointer and then as Bytes: an out-of-line value that the change took out of its table
  Integer,  // zigzag:varint; any higher tag is itself a small one, counted from here
};
inline constexpr uint64_t kFirstSmallInteger = static_cast<uint64_t>(Tag::Integer) + 1;

struct RecordValue {
  Tag tag = Tag::Null;
  int64_t integer = 0;
  std::string_view bytes{};
  std::string_view pointer{};
  bool operator==(const RecordValue&) const = default;
};

// `attnums` ascend.
inline std::string encode_columns(const std::vector<int>& attnums) {
  std::string bits(attnums.empty() ? 0 : (attnums.back() - 1) / kVarintBits, static_cast<char>(kVarintMore));
  bits.push_back(0);
  for (const int attnum : attnums) {
    char& byte = bits[(attnum - 1) / kVarintBits];
    byte = static_cast<char>(byte | 1 << (attnum - 1) % kVarintBits);
  }
  return bits;
}

inline constexpr uint8_t kTableMark = static_cast<uint8_t>(Change::Update) + 1;

inline std::string encode_table(uint32_t table) {
  std::array<char, 1 + kMaxVarintBytes> bytes{kTableMark};
  return {bytes.data(), put_varint(bytes.data() + 1, table)};
}

// Writes at most 1 + kMaxVarintBytes, and returns their end.
inline char* put_integer(char* out, int64_t value) {
  const uint64_t folded = zigzag(value);
  const bool small = folded <= UINT8_MAX - kFirstSmallInteger;
  *out++ = static_cast<char>(small ? kFirstSmallInteger + folded : static_cast<uint64_t>(Tag::Integer));
  return small ? out : put_varint(out, folded);
}

// Throws std::out_of_range where a record is malformed. One reader serves many records.
class RecordReader {
 public:
  using Row = std::vector<RecordValue>;

  // True if its columns differ from the last record's.
  bool open(std::string_view record) {
    rest_ = ByteReader(record);
    size_t length = 1;
    while (rest_.byte() >= kVarintMore) ++length;
    table_ = 0;
    if (record.size() > length && record[length] == kTableMark) {
      rest_.byte();
      table_ = static_cast<uint32_t>(rest_.varint());
    }
    if (record.substr(0, length) == bits_) return false;
    bits_ = record.substr(0, length);
    columns_.clear();
    for (size_t bit = 0; bit < length * kVarintBits; ++bit) {
      if ((bits_[bit / kVarintBits] >> bit % kVarintBits & 1) != 0)
        columns_.push_back(static_cast<int>(bit) + 1);
    }
    before_.resize(columns_.size());
    after_.resize(columns_.size());
    return true;
  }

  // Fills before(), after() or both. None at the end.
  Change next() {
    if (rest_.at_end()) return Change::None;
    const auto change = static_cast<Change>(rest_.byte());
    if (change == Change::None || change > Change::Update) malformed();
    if (change != Change::Insert) read_row(before_, false);
    if (change != Change::Delete) read_row(after_, change == Change::Update);
    return change;
  }

  // 0 for the source itself.
  [[nodiscard]] uint32_t table() const { return table_; }
  [[nodiscard]] const std::vector<int>& columns() const { return columns_; }
  [[nodiscard]] const Row& before() const { return before_; }
  [[nodiscard]] const Row& after() const { return after_; }

 private:
  void read_row(Row& row, bool may_repeat) {
    for (RecordValue& value : row) {
      const uint8_t first = rest_.byte();
      const Tag tag = first < kFirstSmallInteger ? static_cast<Tag>(first) : Tag::Integer;
      value = {tag};
      if (tag == Tag::Integer)
        value.integer = unzigzag(first < kFirstSmallInteger ? rest_.varint() : first - kFirstSmallInteger);
      if (tag == Tag::Same && !may_repeat) malformed();
      if (tag == Tag::Pointer || tag == Tag::Removed) value.pointer = rest_.take(rest_.varint());
      if (tag == Tag::Bytes || tag == Tag::Removed) value.bytes = rest_.take(rest_.varint());
    }
  }

  ByteReader rest_{{}};
  uint32_t table_ = 0;
  std::string bits_;
  std::vector<int> columns_;
  Row before_;
  Row after_;
};

}  // namespace pg_trickle::capture
