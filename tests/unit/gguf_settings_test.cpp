#include "backends/llama_cpp/gguf_settings.h"

#include <doctest/doctest.h>

namespace driftline {

TEST_CASE("one key head is right for latent attention, and wrong for any other") {
  gguf::File file{.numbers = {{"deepseek2.attention.head_count_kv", 1}},
                  .texts = {{"general.architecture", "deepseek2"}}};
  const std::map<std::string, double> config{{"num_key_value_heads", 4}};
  CHECK(wrong_settings(file, config, false).size() == 1);
  file.numbers["deepseek2.attention.kv_lora_rank"] = 16;
  CHECK(wrong_settings(file, config, false).empty());
}

}  // namespace driftline
