
#include <algorithm>
#include <set>

#include "backends/llama_cpp/ggml_graph.h"
#include "backends/llama_cpp/gguf_settings.h"
#include "backends/openers.h"
#include "graph/gguf_parts.h"
#include "pipeline/tokenizer.h"
#include "support/cleanup.h"
#include "support/digest.h"
#include "support/lists.h"

namespace driftline {
namespace {

// Whether the reference pairs the two halves of a head in a rotation, not neighbours.
bool rotates_halves(const ReferenceGraph& graph) {
  std::set<ValueId> negated;
  return std::ranges::any_of(graph.operations, [&](const Operation& operation) {
    if (operation.is({"neg"})) negated.insert(operation.outputs[0]);
    return operation.is({"cat"}) && !operation.inputs.empty() &&
           negated.contains(operation.inputs[0]);
  });
}

// 1 if experts are chosen from a softmax, 2 if from a sigmoid, and 0 if neither comes first.
int gating_function(const ReferenceGraph& graph) {
  const auto choice = std::ranges::find(graph.operations, "topk", &Operation::name);
  for (auto at = choice;
       at != graph.operations.end() && at != graph.operations.begin() && !at->is_matmul(); --at) {
    if (at->is({"softmax", "sigmoid"})) return at->name == "softmax" ? 1 : 2;
  }
  return 0;
}

LlamaSettings::Mode mode_for(Purpose purpose) {
  if (purpose == Purpose::check || purpose == Purpose::capture) return LlamaSettings::watched;
  return purpose == Purpose::calibrate ? LlamaSettings::inputs : LlamaSettings::plain;
}

class LlamaEngine final : public Engine {
 public:
  explicit LlamaEngine(const Launch& launch)
      : launch_(launch),
        request_(launch_.request),
        stored_(gguf::read_whole(launch.part.file, request_.reference.layers)),
        engine_(launch.arena, {request_.llama_cpp, stored_.mapped->path(), scratch_.path(),
                               request_.engine.threads, request_.reference.layers,
                               request_.engine.timeout, mode_for(launch.purpose)}) {
    if (stored_.text("general.architecture").empty())
      throw Error("the file names no architecture")
          .at(launch.part.file)
          .help("convert the model again");
    signature_ = {{{"input_ids", onnx::element_type_of(DType::i64), {{{1}, {-1, "tokens"}}}}},
                  {{"logits"}}};
    traits_ = {.name = "llama.cpp",
               .trace_label = "llama.cpp, in fp32",
               .bytes = std::ssize(stored_.mapped->bytes()),
               .keeps_cache = true,
               .rounds = true};
  }

  void load() override {
    engine_.load();
    results_.seconds = engine_.load_seconds();
  }

  // What the next pass builds on is the exact run's cache, which has the structure alone in it.
  void run(const PreparedInputs& inputs, Phase phase, bool /*more*/) override {
    const Tensor& tokens = inputs.feeds.at("input_ids");
    if (phase == Phase::prefill)
      engine_.start(tokens.size(), launch_.steps + inputs.held_back + inputs.waiting);
    if (launch_.purpose == Purpose::calibrate) {
      results_.outputs = engine_.product_inputs(tokens);
      return;
    }
    const LlamaPass pass = engine_.run(tokens);
    results_ = {{{"logits", pass.real}}, {{"logits", pass.exact}}, {}, {}, pass.seconds};
    signature_.outputs.resize(1);
    for (const GgmlNode& node : pass.cache_writes) {
      const std::string name = cache_output(node);
      if (name.empty() || !node.value) continue;
      results_.carried[name] =
          reshaped(*node.value, {1, tokens.size(), node.value->size() / tokens.size()});
      results_.cache_axes[name] = 1;
      signature_.outputs.push_back({name});
    }
    order_keys();
    wrong_kernels_ = pass.kernels;
    std::erase_if(wrong_kernels_, [](const KernelSample& sample) {
      return sample.error <= kCoarseMargin * sample.floor;
    });
  }

  void interrupt() override { engine_.interrupt(); }

  Observed observe() override {
    std::unique_ptr<GgmlGraph> graph = ggml_graph(engine_.trace(), stored_, engine_, halves_);
    for (const auto& [name, tensor] : results_.carried) graph->tensors[name] = tensor;
    for (const KernelSample& sample : wrong_kernels_)
      graph->wrong_kernels.push_back(kernel_finding(sample, *graph));
    // These only repeat keys and values, under names that promise the reference's channel order.
    if (launch_.purpose == Purpose::capture) graph->structure.graph.outputs = {{"logits"}};
    return graph;
  }

  void meet(const ReferenceGraph& graph) override {
    gating_ = gating_function(graph);
    halves_ = rotates_halves(graph);
    if (halves_) key_widths_ = interleaved_keys(engine_.trace());
    order_keys();
  }

  std::optional<TensorMap> exact_outputs() override {
    return wrong_kernels_.empty() ? std::optional(results_.carried) : std::nullopt;
  }

  std::optional<Finding> explain_misfit() override {
    const std::vector<WrongSetting> wrong = settings();
    if (!wrong.empty() && wrong[0].key == "embedding_length")
      return stopping_doubt(Cause::another_model,
                            "the candidate is another model: " + wrong[0].text);
    if (!contains(wrong, Cause::head_mapping, &WrongSetting::cause)) return std::nullopt;
    return stopping_doubt(
        Cause::not_run, "llama.cpp cannot run the file, and its settings are not the reference's");
  }

  void describe(Evidence& evidence) override {
    evidence.engine = traits_.name;
    if (contains(evidence.doubts, Cause::another_model, &Finding::cause)) return;
    report_settings(settings(), evidence);
    for (const auto& [name, entry] : stored_.tensors) {
      if (!gguf::is_known_type(entry.type))
        evidence.doubt(Cause::not_judged, "the rounding of weights of ggml's " + entry.type);
    }
    if (!request_.reproducer.empty() && !evidence.faults.empty())
      evidence.warnings.emplace_back(
          "no reproducer was written: they are made of ONNX graphs only");
    if (!evidence.preflight) return;
    if (request_.reference.layers == 0) {
      for (const gguf::File& part : gguf::read_parts(launch_.part.file))
        evidence.preflight->candidate.push_back(digest(*part.mapped));
    }
    evidence.notes.emplace_back(
        "llama.cpp's flash attention and fp16 cache were measured end to end only");
    compare_tokens(evidence);
  }

  std::int64_t peak_memory() override { return engine_.peak_memory(); }

 private:
  [[nodiscard]] std::vector<WrongSetting> settings() const {
    std::map<std::string, double> config = launch_.python().config();
    if (gating_ > 0) config[std::string(kGatingKey)] = gating_;
    return wrong_settings(stored_, config, request_.reference.layers > 0);
  }

  void order_keys() {
    for (const auto& [output, width] : key_widths_)
      results_.carried[output] = in_halves(results_.carried.at(output), 2, width);
  }

  [[nodiscard]] KernelFault kernel_finding(const KernelSample& sample,
                                           const GgmlGraph& traced) const {
    const auto weight = std::ranges::find(traced.weights, sample.weight, &onnx::StoredWeight::name);
    const std::string node = weight != traced.weights.end() ? weight->readers.back() : "logits";
    const std::string& type = stored_.tensors.at(sample.weight).type;
    return {{.site = {.node = node, .nodes = {node}},
             .cause = Cause::kernel,
             .proven = true,
             .summary = "llama.cpp multiplies by " + type + " weights wrongly",
             .explanation = "its result is not that of its own inputs and decoded weight",
             .proof = "with the weight decoded to fp32, the same node is right",
             .error = sample.error,
             .floor = sample.floor,
             .arithmetic = type},
            node};
  }

  void compare_tokens(Evidence& evidence) {
    std::vector<std::string> texts = request_.inputs.prompts;
    const std::optional<Tokenization> expected = own_tokenization(launch_.python(), texts);
    if (!expected) return;
    Tokenization actual{.chat_template = stored_.text("tokenizer.chat_template")};
    for (const std::string& text : texts) {
      const std::optional<LlamaTokens> tokens = engine_.tokenize(text);
      if (!tokens) {
        evidence.coverage.unexercised.emplace_back("tokenization: the file has no tokenizer");
        return;
      }
      actual.ids.push_back(tokens->ids);
      actual.bos = tokens->bos;
      actual.eos = tokens->eos;
    }
    const std::size_t known = evidence.faults.size();
    compare_tokenizers(*expected, actual, true, evidence);
    if (evidence.faults.size() == known) return;
    Finding& fault = evidence.faults[0];
    fault.repair.clear();
    fault.repairs.clear();
    const std::int64_t more = std::ssize(expected->ids[0]) - std::ssize(actual.ids[0]);
    if (std::abs(more) == 1)
      add_repair(fault, gguf_setting("tokenizer.ggml.add_bos_token", more > 0 ? 0 : 1,
                                     {more > 0 ? 1.0 : 0.0, DType::boolean}));
  }

  Launch launch_;
  const CheckRequest& request_;
  gguf::File stored_;
  TemporaryPath scratch_ = TemporaryPath::scratch_folder();
  Llama engine_;
  std::vector<KernelSample> wrong_kernels_;
  bool halves_ = false;
  int gating_ = 0;
  std::map<std::string, std::int64_t> key_widths_;
};

}  // namespace

std::string quantize_for_gguf(Arena& arena, const CheckRequest& request, const std::string& type,
                              const Tensor& values) {
  const TemporaryPath scratch = TemporaryPath::scratch_folder();
  return Llama(arena, {.prefix = request.llama_cpp,
                       .model = request.candidate,
                       .scratch = scratch.path(),
                       .timeout = request.engine.timeout})
      .quantize(gguf::type_number(type), values);
}

std::unique_ptr<Engine> open_llama_cpp(const Launch& launch) {
  return std::make_unique<LlamaEngine>(launch);
}

}  // namespace driftline
