#include "compare/order.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <compare>
#include <limits>

#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr auto kInputNames = std::to_array<std::string_view>(
    {"input_ids", "decoder_input_ids", "attention_mask", "token_type_ids", "pixel_values",
     "input_features", "input_values"});

// Words that start the names of a transformer's parts, in the order that those parts run.
constexpr auto kStages = std::to_array<std::string_view>(
    {"embed wte wpe word_embed patch stem input",
     "input_layernorm ln_1 ln1 norm1 attn_norm layernorm_before",
     "q_proj k_proj v_proj qkv query key value c_attn self", "self_attn attn attention",
     "o_proj out_proj", "post_attention_layernorm ln_2 ln2 norm2 ffn_norm layernorm_after",
     "",  // any other word
     "mlp ffn intermediate gate up_proj fc1 c_fc", "act gelu relu silu", "down_proj fc2 c_proj",
     "norm layernorm ln_f final", "out hidden last_hidden pooler",
     "head lm_head classifier logits"});
constexpr int kEmbeddingStage = 0;
constexpr int kOtherStage = 6;
constexpr int kEndStage = static_cast<int>(kStages.size());

struct Token {
  int stage = kOtherStage;
  std::int64_t number = -1;
  std::string word;

  auto operator<=>(const Token&) const = default;
};

struct Place {
  int tower = 0;  // encoders run before the rest
  std::int64_t layer = 0;
  std::vector<Token> tokens;

  auto operator<=>(const Place&) const = default;
};

bool is_letter(unsigned char c) { return std::isalpha(c) != 0; }

const std::vector<Token>& known_words() {
  static const std::vector<Token> words = [] {
    std::vector<Token> all;
    for (int stage = 0; stage < kEndStage; ++stage) {
      for (std::string_view rest = kStages[stage]; !rest.empty();) {
        const std::string_view word = rest.substr(0, rest.find(' '));
        all.push_back({.stage = stage, .word = std::string(word)});
        rest.remove_prefix(std::min(word.size() + 1, rest.size()));
      }
    }
    std::ranges::stable_sort(all, std::greater(), [](const Token& t) { return t.word.size(); });
    return all;
  }();
  return words;
}

// Takes one word off the front. Digits inside a known word, as in "ln_1", are no layer number.
Token take_word(std::string_view& text) {
  const auto known = std::ranges::find_if(known_words(), [&](const Token& token) {
    return token.word[0] == text[0] && text.starts_with(token.word);
  });
  Token token = known == known_words().end() ? Token() : *known;
  while (token.word.size() < text.size() && is_letter(text[token.word.size()])) {
    token.word += text[token.word.size()];
  }
  text.remove_prefix(token.word.size());
  return token;
}

Place place_of(const std::string& name) {
  const std::string lower = lower_case(name);
  Place place;
  for (std::string_view text = lower; !text.empty();) {
    if (is_letter(text[0])) {
      place.tokens.push_back(take_word(text));
    } else if (std::isdigit(static_cast<unsigned char>(text[0])) != 0) {
      const char* begin = text.data();
      Token& token = place.tokens.emplace_back();
      text.remove_prefix(std::from_chars(begin, begin + text.size(), token.number).ptr - begin);
    } else {
      text.remove_prefix(1);
    }
  }
  const auto has = [&](std::string_view word) { return lower.find(word) != std::string::npos; };
  const auto numbered =
      std::ranges::find_if(place.tokens, [](const Token& token) { return token.number >= 0; });
  const bool embeds = contains(place.tokens, kEmbeddingStage, &Token::stage);
  const bool leads = embeds && numbered == place.tokens.end();
  place.tower = has("encoder") || has("vision") || (leads && !has("decoder")) ? 0 : 1;
  place.layer = leads ? -1 : std::numeric_limits<std::int64_t>::max();
  if (numbered != place.tokens.end()) place.layer = numbered->number;
  place.tokens.push_back({.stage = kEndStage});  // a module ends after its parts
  return place;
}

}  // namespace

bool is_input(const Record& record) {
  return record.role == Role::input || contains(kInputNames, record.name);
}

std::vector<const Record*> in_execution_order(const Trace& trace) {
  std::vector<const Record*> records;
  records.reserve(trace.records.size());
  for (const Record& record : trace.records) records.push_back(&record);
  if (!trace.ordered) {
    std::vector<Place> places;
    places.reserve(records.size());
    for (const Record* record : records) places.push_back(place_of(record->name));
    std::ranges::stable_sort(records, {}, [&](const Record* record) -> const Place& {
      return places[record - trace.records.data()];
    });
  }
  std::ranges::stable_partition(records, [](const Record* record) { return is_input(*record); });
  return records;
}

}  // namespace driftline
