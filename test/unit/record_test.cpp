#include "pg_trickle/capture/record.hpp"

#include <gtest/gtest.h>

namespace pg_trickle::capture {
namespace {

using namespace std::string_view_literals;

// Columns 1 (two bytes) and 3 (varying); -("ab", NULL), then +(NULL, "xyz").
constexpr std::string_view kRecord = "\2\0\1\0\2\0\3\0\377\377\377\1ab\0\1\0\1\3\0\0\0xyz"sv;

TEST(Record, ReadsSignsValuesAndNulls) {
  RecordReader reader(kRecord);
  RecordReader::Values values;
  EXPECT_EQ(reader.columns().at(1).attnum, 3);
  EXPECT_EQ(reader.next(values), -1);
  EXPECT_EQ(values, (RecordReader::Values{"ab", std::nullopt}));
  EXPECT_EQ(reader.next(values), 1);
  EXPECT_EQ(values, (RecordReader::Values{std::nullopt, "xyz"}));
  EXPECT_EQ(reader.next(values), 0);
}

TEST(Record, ThatIsCutShortIsRefused) {
  RecordReader reader(kRecord.substr(0, kRecord.size() - 1));
  RecordReader::Values values;
  EXPECT_EQ(reader.next(values), -1);
  EXPECT_THROW(reader.next(values), std::out_of_range);
}

}  // namespace
}  // namespace pg_trickle::capture
