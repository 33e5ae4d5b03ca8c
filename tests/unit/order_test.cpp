#include "compare/order.h"

#include <doctest/doctest.h>

#include <algorithm>

namespace driftline {
namespace {

void check_recovers(const std::vector<std::string>& names) {
  Trace trace{.ordered = false};
  for (const std::string& name : names) trace.records.push_back({.name = name});
  std::ranges::sort(trace.records, {}, &Record::name);
  const std::vector<const Record*> guessed = in_execution_order(trace);
  for (std::size_t i = 0; i < names.size(); ++i) CHECK(guessed[i]->name == names[i]);
}

TEST_CASE("execution order is recovered from sorted names") {
  check_recovers({"input_ids", "model.embed_tokens", "model.layers.2.input_layernorm",
                  "model.layers.2.self_attn.q_proj", "model.layers.2.self_attn.o_proj",
                  "model.layers.2.self_attn", "model.layers.2.post_attention_layernorm",
                  "model.layers.2.mlp.up_proj", "model.layers.2.mlp.down_proj", "model.layers.2",
                  "model.layers.10", "model.norm", "lm_head"});
  check_recovers({"wte", "h.0.ln_1", "h.0.attn", "h.0.ln_2", "h.0.mlp", "h.1.ln_1", "ln_f"});
  check_recovers({"embeddings", "encoder.layer.3", "decoder.embed_tokens", "decoder.layers.0"});
  check_recovers({"attn_9", "mlp_9", "attn_10", "mlp_10", "logits"});
}

}  // namespace
}  // namespace driftline
