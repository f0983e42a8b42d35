#include "pg_trickle/capture/record.hpp"

#include <gtest/gtest.h>

#include <array>

#include "pg_trickle/capture/entry.hpp"

namespace pg_trickle::capture {
namespace {

using namespace std::string_view_literals;
using RecordRow = RecordReader::Row;

// Columns 1 and 9. An update from (-1, a value left in place) to (300, the same); an insert of (NULL, "xyz").
constexpr std::string_view kRecord = "\201\2\3\7\3\2pt\5\330\4\1\1\0\2\3xyz"sv;

TEST(Record, ReadsChangesValuesAndNulls) {
  EXPECT_TRUE(kRecord.starts_with(encode_columns({1, 9})));
  RecordReader reader;
  EXPECT_TRUE(reader.open(kRecord));
  EXPECT_EQ(reader.columns(), (std::vector{1, 9}));
  EXPECT_EQ(reader.next(), Change::Update);
  EXPECT_EQ(reader.before(), (RecordRow{{Tag::Integer, -1}, {.tag = Tag::Pointer, .pointer = "pt"}}));
  EXPECT_EQ(reader.after(), (RecordRow{{Tag::Integer, 300}, {Tag::Same}}));
  EXPECT_EQ(reader.next(), Change::Insert);
  EXPECT_EQ(reader.after(), (RecordRow{{Tag::Null}, {.tag = Tag::Bytes, .bytes = "xyz"}}));
  EXPECT_EQ(reader.next(), Change::None);
  EXPECT_FALSE(reader.open(kRecord));
}

TEST(Record, ThatIsCutShortIsRefused) {
  RecordReader reader;
  reader.open(kRecord.substr(0, kRecord.size() - 1));
  EXPECT_EQ(reader.next(), Change::Update);
  EXPECT_THROW(reader.next(), std::out_of_range);
}

TEST(Record, KeepsIntegersOfEverySize) {
  for (const int64_t value : std::initializer_list<int64_t>{0, 124, 125, -125, -126, INT64_MAX, INT64_MIN}) {
    std::array<char, 3 + kMaxVarintBytes> record{1, static_cast<char>(Change::Insert)};
    RecordReader reader;
    reader.open({record.data(), put_integer(&record[2], value)});
    reader.next();
    EXPECT_EQ(reader.after().at(0).integer, value);
  }
}

TEST(Record, NamesItsPartition) {
  const std::string change{static_cast<char>(Change::Insert), static_cast<char>(Tag::Null)};
  const std::string of_partition = encode_columns({1}) + encode_table(UINT32_MAX) + change;
  const std::string of_source = encode_columns({1}) + change;
  RecordReader reader;
  reader.open(of_partition);
  EXPECT_EQ(reader.table(), UINT32_MAX);
  EXPECT_EQ(reader.next(), Change::Insert);
  reader.open(of_source);
  EXPECT_EQ(reader.table(), 0U);
  EXPECT_EQ(reader.next(), Change::Insert);
}

TEST(Entries, AreReadAsTheyWereWritten) {
  const std::vector<Entry> entries{{int64_t{1} << 40, 1000, 32768, 0, 1, "first"},
                                   {int64_t{1} << 40, 1000, 32760, 1, 700, "second"},
                                   {7, 900, 32760, UINT32_MAX - 1, Entry::Gap, "cause"},
                                   {8, 2000, -3, 0, Entry::Continued, ""}};
  std::array<char, 8 * kMaxEntryHeader> row{};
  char* end = row.data();
  EntryCodec writer;
  for (const Entry& entry : entries) end = writer.put(end, entry);
  ByteReader rest({row.data(), end});
  EntryCodec reader;
  for (const Entry& entry : entries) EXPECT_EQ(reader.take(rest), entry);
  EXPECT_TRUE(rest.at_end());
}

}  // namespace
}  // namespace pg_trickle::capture
