#include "pg_trickle/pg/words.hpp"

namespace pg_trickle::pg {
namespace {

template <class InWord>
void add_words(std::string_view body, InWord in_word, std::set<std::string>& found) {
  for (const auto* start = body.begin(); start != body.end();) {
    const auto* end = std::find_if_not(start, body.end(), in_word);
    std::string word(start, std::min<size_t>(end - start, NAMEDATALEN - 1));
    found.insert(word);
    std::ranges::transform(word, word.begin(), pg_ascii_tolower);
    found.insert(word);
    start = std::find_if(end, body.end(), in_word);
  }
}

}  // namespace

// The language is unknown, so a dollar sign may be part of a name or a quote before one.
std::set<std::string> words(std::string_view body) {
  std::set<std::string> found;
  const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_' || c > 0x7f; };
  add_words(body, is_letter, found);
  add_words(
      body, [&](char c) { return is_letter(c) || c == '$'; }, found);
  add_words(
      body, [](char c) { return c != '"'; }, found);
  add_words(
      body, [](char c) { return std::string_view("+-*/<>=~!@#%^&|`?").find(c) != std::string_view::npos; },
      found);
  return found;
}

}  // namespace pg_trickle::pg
