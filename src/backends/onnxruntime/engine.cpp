#include "backends/onnxruntime/engine.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "align/weights.h"
#include "backends/onnxruntime/crash.h"
#include "backends/onnxruntime/fallbacks.h"
#include "backends/onnxruntime/layer_cut.h"
#include "backends/onnxruntime/lowering.h"
#include "backends/onnxruntime/observed.h"
#include "backends/onnxruntime/piecewise.h"
#include "backends/onnxruntime/placement.h"
#include "backends/onnxruntime/reproducer.h"
#include "backends/onnxruntime/run_repairs.h"
#include "diagnose/diagnose.h"
#include "graph/cache_ports.h"
#include "graph/device_forms.h"
#include "graph/inline.h"
#include "graph/lower.h"
#include "graph/operators.h"
#include "graph/paging.h"
#include "graph/read.h"
#include "graph/recurrent.h"
#include "graph/write.h"
#include "pipeline/tokenizer.h"
#include "support/cleanup.h"
#include "support/digest.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr const char* kBranchInput = "use_cache_branch";
constexpr std::int64_t kMostRememberedBytes = 64'000'000;
constexpr std::int64_t kLargeCache = 128'000'000;

OnnxRun read_graph(const std::filesystem::path& file) {
  OnnxRun run{file, onnx::read_model(file)};
  onnx::inline_functions(run.source);
  return run;
}

// Two pieces of a cache, joined along `axis`.
Tensor joined(const Tensor& first, const Tensor& second, std::size_t axis) {
  Shape shape = first.shape;
  shape[axis] += second.shape[axis];
  const NewTensor result = allocate_tensor(first.dtype, shape);
  const std::int64_t outer =
      element_count({shape.begin(), shape.begin() + static_cast<std::ptrdiff_t>(axis)});
  std::byte* to = result.data;
  for (std::int64_t i = 0; i < outer; ++i) {
    for (const Tensor* part : {&first, &second})
      to = std::copy_n(part->data + (i * part->bytes() / outer), part->bytes() / outer, to);
  }
  return result.tensor;
}

std::int64_t bytes_in(const TensorMap& tensors) {
  std::int64_t bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.bytes();
  return bytes;
}

void remember_call(OnnxRun& run) {
  run.calls.push_back(run.feeds);
  std::int64_t bytes = 0;
  for (const TensorMap& feeds : run.calls) bytes += bytes_in(feeds);
  const std::size_t least = bytes_in(run.feeds) > kMostRememberedBytes ? 2 : 3;
  if (bytes > kMostRememberedBytes && run.calls.size() > least)
    run.calls.erase(run.calls.begin() + 1, run.calls.end() - static_cast<int>(least - 1));
}

class OnnxEngine final : public Engine {
 public:
  explicit OnnxEngine(const Launch& launch)
      : part_(launch.part),
        reference_(launch.python()),

        settings_(ort_settings(launch.request.engine, launch.python)),
        sessions_{Ort(launch.arena, settings_), Ort(launch.arena, settings_)},
        exact_session_(launch.arena, settings_.on_cpu()),
        prober_(launch.arena, settings_.on_cpu()),
        replayer_(launch.arena, settings_.on_cpu()),
        device_(launch.arena, settings_),
        tools_{launch.arena, prober_, replayer_, scratch_.path(), launch.request.reproducer},
        no_fallback_(launch.request.engine.no_fallback),
        calls_twice_(launch.request.sweep || !settings_.provider.is_cpu() ||
                     !settings_.custom_ops.empty()) {
    if (!tools_.reproducer.empty()) require_reproducer_folder(tools_.reproducer);
    if (!settings_.provider.is_cpu()) tools_.device = &device_;
    graphs_.push_back(read_given(part_.file));
    if (!part_.step_file.empty()) graphs_.push_back(read_given(part_.step_file));
    merged_ = contains(graphs_[0].source.graph.inputs, kBranchInput, &Port::name);
    for (OnnxRun& graph : graphs_) {
      whole_caches_ |= onnx::keep_whole_caches(graph.source);
      paged_ = onnx::is_paged(graph.source);
      if (paged_) onnx::undo_paging(graph.source);
      lower(graph);
      if ((whole_caches_ || paged_) && !needs_device(graph))
        graph = rewritten(graph.source, "whole-" + graph.file.filename().string());
    }
    traits_ = onnx_traits(graphs_[0].source, graphs_.back().source);
    if (part_.shares_buffers && traits_.convention.compacts)
      traits_.convention.room = launch.steps + 1;
    traits_.keeps_cache = !part_.step_file.empty();
    traits_.takes_chunks = !merged_ && part_.step_file.empty();
    traits_.rounds = std::ranges::any_of(graphs_, onnx::is_low_precision, &OnnxRun::source);
    links_ = traits_.cache_links;
    read_signatures();
    // Parsing has mapped the pages around each weight's header.
    for (const OnnxRun& graph : graphs_) graph.source.evict();
  }

  void keep_layers(const ReferenceGraph& graph, const std::string& stack) override {
    if (merged_ && graphs_.size() == 1) graphs_.push_back(graphs_[0]);
    for (std::size_t i = 0; i < graphs_.size(); ++i) {
      onnx::Model& model = graphs_[i].source;
      const auto branch = [&](const onnx::Model&, const std::string&) {
        return make_tensor({}, {static_cast<float>(i)});
      };
      if (merged_) onnx::inline_control_flow(model, branch, kBranchInput);
      const onnx::Model cut = onnx::first_layers(model, measure_layers(graph, stack, i > 0));
      graphs_[i] = rewritten(cut, "layers" + std::to_string(i) + ".onnx");
    }
    given_files_.clear();
    read_signatures();
  }

  // A model that fails to load is shrunk like any other, so that waits for its inputs.
  void load() override {
    if (tools_.device != nullptr) {
      device_.require_provider();
      tools_.arithmetic = measure_arithmetic(device_, uses_narrow_floats(graphs_[0].source));
      device_.close();
    }
    try {
      open(0);
    } catch (const WorkerLost&) {
      failed_load_ = std::current_exception();
    }
  }

  void run(const PreparedInputs& inputs, Phase phase, bool more) override {
    const bool decoding = phase == Phase::decode;
    TensorMap feeds = inputs.feeds;
    if (decoding) {
      add_cache(feeds);
    } else {
      empty_cache_.clear();
      for (const std::string& name : inputs.states) empty_cache_[name] = feeds.at(name);
      cache_.clear();
    }
    decoding_ = decoding;
    opened_ = false;
    OnnxRun& graph = current();
    graph.feeds = std::move(feeds);
    for (const auto& [name, tensor] : graph.feeds) first_shapes_.try_emplace(name, tensor.shape);
    graph.exact_outputs.clear();
    if (failed_load_) std::rethrow_exception(std::exchange(failed_load_, nullptr));
    if (!open_[index_of(decoding)]) open(index_of(decoding));
    loading_ = false;
    if (!graph.real.emulated) graph.real.outputs = run_untouched(more);

    if (graph.real.emulated || !graph.observed) open_graph();
    if (graph.real.emulated) {
      graph.real.outputs = emulate(graph.opened.model, prober_, graph.feeds);
      traits_.name = "ONNX Runtime " + prober_.version();
    }
    if (tools_.device != nullptr && placed_.insert(decoding).second) observe_placement();
    added_ = inputs.added;
    publish_results();
  }

  void meet(const ReferenceGraph& /*graph*/) override { met_ = true; }

  void interrupt() override {
    sessions_[0].interrupt();
    prober_.interrupt();
    device_.interrupt();
  }

  std::optional<TensorMap> exact_outputs() override {
    OnnxRun& graph = current();
    // Which way a branch goes may be all that tells a prefill from a step.
    const bool other_branch = merged_ && observed_decoding_ != decoding_ && graphs_.size() == 1;
    if (!graph.observed || (other_branch && (traits_.rounds || !observed_both_)))
      return std::nullopt;
    if (!graph.exact) return results_.outputs;
    if (!graph.exact_outputs.empty()) return graph.exact_outputs;
    try {
      if (std::exchange(exact_graph_, &graph) != &graph) exact_session_.open(*graph.exact);
      OnnxRun exact{.feeds = widen(graph.feeds)};
      exact.source.graph.outputs = graph.exact->graph.outputs;
      return exact.run_in(exact_session_);
    } catch (const Error&) {
      return std::nullopt;  // a branch that was opened for other shapes
    }
  }

  Observed observe() override {
    open_graph();
    clear_spare_rows();
    // The replay holds several copies of the cache, so the session makes room until it is next run.
    if (decoding_ && bytes_in(current().feeds) > kLargeCache && !current().real.emulated) {
      sessions_[index_of(true)].close();
      open_[index_of(true)] = false;
    }
    exact_session_.close();
    exact_graph_ = nullptr;
    observed_both_ |= current().observed && observed_decoding_ != decoding_;
    observed_decoding_ = decoding_;
    const std::vector<std::string>& here = current().opened.not_taken;
    if (!not_taken_) not_taken_ = here;
    std::erase_if(*not_taken_, [&](const std::string& branch) { return !contains(here, branch); });
    std::unique_ptr<ObservedGraph> graph = observe_graph(current(), tools_);
    graph->id = static_cast<int>(index_of(decoding_));
    return graph;
  }

  std::optional<Finding> compare_with_fresh_session() override {
    clear_spare_rows();
    return current().real.emulated
               ? std::nullopt
               : driftline::compare_with_fresh_session(current(), tools_.real());
  }

  // The weights inside branches are not known before those have been opened.
  std::optional<Finding> explain_misfit() override {
    if (refused_) return std::nullopt;  // the engine's own message says more
    onnx::Model model = graphs_[0].for_cpu();
    const auto branches = [](const onnx::Node& node) {
      return node.op == "If" || node.op == "Loop";
    };
    if (std::ranges::any_of(model.graph.nodes, branches)) return std::nullopt;
    onnx::expand_integer_operators(model);
    return doubt_any_weight(reference_, model, onnx::weights_as_parameters(onnx::Flow(model)));
  }

  Finding explain_crash(const WorkerLost& lost) override {
    const OnnxRun& graph = current();
    const Excerpt whole{graph.source, graph.calls.empty() ? std::vector{graph.feeds} : graph.calls};
    Crash crash = shrink_crash(
        tools_.arena, settings_,
        {graph.file, whole, aliases(), lost, loading_, std::exchange(engine_message_, {})});
    if (!crash.excerpt) return crash.fault;
    crash.fault.site.modules = {module_of(crash.excerpt->main_node())};
    if (!tools_.reproducer.empty()) {
      notes_.push_back(write_reproducer(crash, sessions_[index_of(decoding_)],
                                        std::exchange(tools_.reproducer, {})));
    }
    return crash.fault;
  }

  Finding explain_refusal(const Error& error) override {
    Finding fault = Engine::explain_refusal(error);
    if (const onnx::Node* node = explain_traced_shapes(current(), first_shapes_, prober_, fault))
      fault.site.modules = {module_of(*node)};
    return fault;
  }

  [[nodiscard]] std::string maker_of(const std::string& output) const override {
    const onnx::Flow flow(graphs_[index_of(decoding_)].source);
    return flow.producer(output) != nullptr ? flow.producer(output)->label() : output;
  }

  void describe(Evidence& evidence) override {
    evidence.engine = "ONNX";
    for (Finding& fault : evidence.faults) undo_stray_write(graphs_.back(), fault);
    if (second_call_ && !contains(evidence.faults, second_call_->site.node,
                                  [](const Finding& fault) { return fault.site.node; }))
      evidence.faults.push_back(*second_call_);
    evidence.rounds |= tools_.arithmetic.is_coarse();
    if (whole_caches_) {
      evidence.coverage.unexercised.emplace_back(
          "dropping old rows from a window-sized cache (sliding_window_cache): attention kept to "
          "its window, over a cache that held every row");
    }
    if (paged_) {
      evidence.coverage.unexercised.emplace_back(
          "PagedAttention's own kernel and its block tables: GroupQueryAttention stood in, on one "
          "sequence at a time");
    }
    if (std::ranges::any_of(graphs_, [&](const OnnxRun& graph) { return needs_device(graph); })) {
      evidence.notes.push_back(
          fmt::format("emulated: the CPU has no kernel for {}, so the graph ran as plainer "
                      "operators in fp32, rounded after each node",
                      fmt::join(device_forms_, " or ")));
    } else if (graphs_[0].real.emulated) {
      evidence.notes.emplace_back(
          "emulated: this ONNX Runtime has no kernels for the graph's narrow floats, so it ran in "
          "fp32, rounded after each node");
    }
    if (Piecewise::is_needed(graphs_[0].source)) {
      evidence.coverage.unexercised.emplace_back(
          "the whole model in one session: under --memory it ran in pieces, each optimised alone "
          "and for these shapes, and no session was reused");
    }
    if (not_taken_) append(evidence.coverage.unexercised, *not_taken_);
    append(evidence.notes, notes_);
    for (const std::string& what : unplaced_) evidence.doubt(Cause::not_judged, what);
    for (const auto& [index, placement] : placements_) {
      const auto module =
          [&, nodes = onnx::list_nodes(graphs_[index].source.graph)](const std::string& label) {
            const auto found =
                std::ranges::find(nodes, label, [](auto listed) { return listed.node->label(); });
            return found != nodes.end() ? module_of(*found->node) : "";
          };
      judge_placement(placement, no_fallback_, module, evidence);
    }
    if (!evidence.preflight) return;
    for (const auto& file : given_files_) evidence.preflight->candidate.push_back(digest(*file));
    const onnx::Flow flow(graphs_[0].source);
    for (const auto& [name, constant] : graphs_[0].source.graph.constants) {
      if (flow.value(name).consumers.empty() && constant.shape.size() > 1)
        evidence.preflight->unused.push_back(name);
    }
    compare_folder(reference_, part_, evidence);
  }

 private:
  [[nodiscard]] std::size_t index_of(bool decoding) const {
    return decoding ? graphs_.size() - 1 : 0;
  }
  OnnxRun& current() { return graphs_[index_of(decoding_)]; }

  [[nodiscard]] bool needs_device(const OnnxRun& graph) const {
    return graph.lowered && tools_.device == nullptr;
  }

  // Only the engine reads its own format. It saves such a graph as ONNX, and runs the given file.
  OnnxRun read_given(const std::filesystem::path& file) {
    if (!onnx::is_ort_file(file)) {
      OnnxRun graph = read_graph(file);
      append(given_files_, graph.source.files);
      return graph;
    }
    const std::filesystem::path saved = scratch_.path() / (file.filename().string() + ".onnx");
    try {
      prober_.open(file, {.optimize = false, .save_to = saved});
    } catch (Error& error) {
      throw std::move(error).at(file).help(
          "this is the engine's own message; use the release that made the file, or check the ONNX "
          "file that it was made from");
    }
    prober_.close();
    OnnxRun graph = read_graph(saved);
    graph.file = file;
    given_files_.push_back(map_file(file));
    return graph;
  }

  void lower(OnnxRun& graph) {
    onnx::Model lowered = graph.source;
    const std::vector<std::string> forms = onnx::lower_device_forms(lowered);
    if (!forms.empty()) graph.lowered = std::move(lowered);
    add_new(device_forms_, forms);
  }

  // The engine is given files, so a changed graph becomes one.
  OnnxRun rewritten(const onnx::Model& model, const std::string& name) {
    onnx::write_model(model, scratch_.path() / name);
    OnnxRun graph = read_graph(scratch_.path() / name);
    lower(graph);
    return graph;
  }

  void read_signatures() {
    const onnx::Graph& prefill = graphs_[0].source.graph;
    const onnx::Graph& step = graphs_.back().source.graph;
    signature_ = {prefill.inputs, prefill.outputs};
    decode_signature_ = {step.inputs, step.outputs};
  }

  void publish_results() {
    const OnnxRun& graph = current();
    results_ = {graph.real.outputs, graph.real.outputs};
    for (const Port& output : signature_.outputs) {
      if (onnx::is_named_as_present(output.name)) results_.cache_axes[output.name] = -1;
    }
    for (const auto& [input, output] : links_) {
      if (graph.feeds.contains(input)) results_.past[output] = graph.feeds.at(input);
      const auto fed = empty_cache_.find(input);
      if (fed == empty_cache_.end()) continue;
      const Shape& shape = fed->second.shape;
      const auto empty = std::ranges::find(shape, 0);
      results_.cache_axes[output] =
          empty != shape.end() ? static_cast<int>(empty - shape.begin()) : -1;
    }
  }

  void open_graph() {
    if (!std::exchange(opened_, true))
      current().opened = open_up(current().for_cpu(), prober_, current().feeds);
  }

  [[nodiscard]] std::string module_of(const onnx::Node& node) const {
    // Until the two have met, what the reference has recorded may be another part of the pipeline.
    if (!met_ && !part_.stream.empty()) return node.module_path();
    ReferenceGraph& graph = reference_.graph();
    if (graph.live.empty()) {  // the engine died before anything was compared
      std::vector<ValueId> outputs;
      for (const ReferenceOutput& output : graph.outputs) outputs.push_back(output.value);
      graph.analyse(outputs);
    }
    return module_named_by(node, graph).value_or(node.module_path());
  }

  void open(std::size_t index) {
    OnnxRun& graph = graphs_[index];
    graph.calls.clear();
    if (needs_device(graph)) {
      open_[index] = graph.real.emulated = true;
      return;
    }
    loading_ = true;
    std::filesystem::path save_to;
    if (is_low_precision(graph.source) && graph.real.optimized.empty() &&
        tools_.device == nullptr && !Piecewise::is_needed(graph.source))
      save_to = scratch_.path() / ("optimized-" + graph.file.filename().string());
    try {
      graph.real.passes = sessions_[index].open(graph.file, {.save_to = save_to});
      traits_.name = "ONNX Runtime " + sessions_[index].version();
      if (!save_to.empty()) graph.real.optimized = std::move(save_to);
    } catch (const WorkerLost&) {
      throw;
    } catch (Error& error) {
      if (sessions_[index].version().empty()) throw;
      const bool no_kernel =
          error.note_text().find("Could not find an implementation") != std::string::npos ||
          error.note_text().find("bfloat16") != std::string::npos;
      graph.real.emulated =
          no_kernel && uses_narrow_floats(graph.source) && tools_.device == nullptr;
      if (!graph.real.emulated) {
        blame_engine_if_valid(graph, error);
        refused_ = true;
        throw std::move(error)
            .at(graph.file)
            .help("this is the engine's own message; a newer ONNX Runtime may load it");
      }
    }
    open_[index] = true;
    sessions_[index].write_in_place(aliases());
  }

  // An error is a finding, as a crash is, unless the model or its inputs are at fault.
  void blame_engine_if_valid(const OnnxRun& graph, const Error& error) {
    if (!runs_plainly(tools_.arena, settings_, graph.file, {graph.source, graph.calls})) return;
    engine_message_ = error.note_text();
    throw WorkerLost(WorkerLost::How::failed, "failed");
  }

  [[nodiscard]] std::map<std::string, std::string> aliases() const {
    std::map<std::string, std::string> shared;
    for (const auto& [input, output] : links_) {
      if (traits_.convention.room > 0) shared[output] = input;
    }
    return shared;
  }

  // A step that runs the prefill's own nodes has the prefill's placement.
  void observe_placement() {
    if (decoding_ && graphs_.size() == 1 && !merged_) return;
    OnnxRun& graph = current();
    open_graph();
    try {
      const PlacementSurvey survey(device_, graph.file, graph.source, {{graph.feeds}});
      Placement placement = survey.placement(graph.source);
      if (decoding_ && merged_) placement.graph += ", decoding";
      if (!part_.stream.empty()) placement.stream = part_.stream;
      placement.arithmetic = driftline::describe(tools_.arithmetic, traits_.rounds);
      placement.attention =
          survey.attention(prober_, widen(graph.opened.unexpanded).model, widen(graph.feeds));
      placements_.emplace_back(index_of(decoding_), std::move(placement));
    } catch (const Error& error) {
      unplaced_.push_back(std::string("where the nodes ran (") + error.what() + ")");
    }
  }

  // A shared buffer keeps what padding left in its spare rows, and any other has zeros there. The
  // runs that probe this one share nothing, so that difference is taken out first.
  void clear_spare_rows() {
    const std::size_t index = index_of(decoding_);
    if (traits_.convention.room == 0 || !decoding_ || current().real.emulated) return;
    sessions_[index].write_in_place({});
    for (const auto& [name, apart] : current().run_in(sessions_[index])) {
      Tensor& shared = current().real.outputs.at(name);
      const auto agrees = [](float ours, float theirs) { return ours == theirs || ours == 0; };
      if (is_float(apart.dtype) && std::ranges::equal(Floats(apart), Floats(shared), agrees))
        shared = apart;
    }
    sessions_[index].write_in_place(aliases());
    publish_results();
  }

  TensorMap run_untouched(bool more) {
    const std::size_t index = index_of(decoding_);
    OnnxRun& graph = current();
    const auto call = [&] {
      remember_call(graph);
      return graph.run_in(sessions_[index]);
    };
    try {
      TensorMap outputs = call();
      // Memory patterns and captured graphs come into play only when shapes repeat.
      if (std::exchange(calls_twice_, false)) {
        graph.real.outputs = call();
        if (!same_bits(outputs, graph.real.outputs))
          second_call_ = driftline::compare_with_fresh_session(graph, tools_.real());
      }
      open_[index] = more;
      if (!more) sessions_[index].close();
      return outputs;
    } catch (const WorkerLost&) {
      open_[index] = false;
      throw;
    } catch (Error& error) {
      open_[index] = false;
      blame_engine_if_valid(graph, error);
      throw std::move(error)
          .at(current().file)
          .help(
              "if the export fixed a shape that it declares dynamic, pass --inputs of the shape it "
              "was exported with");
    }
  }

  // Feeds back what the last pass gave. An output that is empty or absent leaves its tensor as it
  // was, and one with only the new rows is appended.
  void add_cache(TensorMap& feeds) {
    const std::map<std::string, int>& axes = results_.cache_axes;
    for (const auto& [input, output] : links_) {
      const auto made = results_.outputs.find(output);
      if (feeds.contains(input) || made == results_.outputs.end() || made->second.size() == 0)
        continue;
      const auto held = cache_.find(output);
      const int axis = axes.contains(output) ? axes.at(output) : -1;
      const bool only_new = held != cache_.end() && axis >= 0 &&
                            made->second.shape[axis] == added_ && held->second.shape[axis] > 0;
      cache_[output] = only_new ? joined(held->second, made->second, axis) : made->second;
    }
    for (const onnx::Port& input : decode_signature_->inputs) {
      if (feeds.contains(input.name)) continue;
      const auto link = links_.find(input.name);
      if (link != links_.end() && cache_.contains(link->second)) {
        feeds[input.name] = converted(cache_[link->second], onnx::dtype_of(input.type).value());
      } else if (const onnx::Flow flow(graphs_.back().source);
                 flow.value(input.name).consumers.empty()) {
        links_[input.name] = input.name;
        cache_[input.name] = unread(input);
        feeds[input.name] = cache_[input.name];
      } else {
        throw Error("no output can be told to feed the cache input `" + input.name + "`")
            .help("name the two alike, as in past.0.key and present.0.key");
      }
    }
  }

  // Zeros for an input that nothing reads, such as the cache of a layer that was cut.
  static Tensor unread(const onnx::Port& input) {
    Shape shape;
    for (const onnx::Dimension& dimension : input.shape.value_or(std::vector<onnx::Dimension>()))
      shape.push_back(std::max<std::int64_t>(dimension.size, 0));
    return converted(make_tensor(shape, std::vector<float>(element_count(shape))),
                     onnx::dtype_of(input.type).value());
  }

  Part part_;
  Reference& reference_;
  TemporaryPath scratch_ = TemporaryPath::scratch_folder();
  std::vector<OnnxRun> graphs_;  // the prefill's, then the steps' if that is another
  OrtSettings settings_;
  std::array<Ort, 2> sessions_;  // one for each of those, as the user would run it
  std::array<bool, 2> open_{};
  Ort exact_session_;
  const OnnxRun* exact_graph_ = nullptr;  // whose exact graph that session has open
  Ort prober_;
  Ort replayer_;
  Ort device_;
  OnnxTools tools_;
  bool no_fallback_;
  bool calls_twice_;
  bool merged_ = false;  // one graph branches into the prefill and the step
  bool met_ = false;
  bool refused_ = false;       // the engine would not load a graph
  bool whole_caches_ = false;  // in place of window-sized ones
  bool paged_ = false;
  std::vector<std::string> device_forms_;
  std::vector<std::shared_ptr<const MappedFile>> given_files_;  // none once layers are cut
  std::optional<Finding> second_call_;
  std::exception_ptr failed_load_;
  std::string engine_message_;
  std::set<bool> placed_;  // whether a prefill and a step have been looked at
  std::vector<std::pair<std::size_t, Placement>> placements_;  // with their graphs
  std::vector<std::string> unplaced_;
  std::vector<std::string> notes_;

  std::map<std::string, std::string> links_;  // the output that feeds each cache input

  std::map<std::string, Shape> first_shapes_;
  TensorMap empty_cache_;  // by input
  TensorMap cache_;        // by output
  std::int64_t added_ = 0;
  bool decoding_ = false;
  bool opened_ = false;  // the current graph, for its present feeds
  bool observed_decoding_ = false;
  bool observed_both_ = false;
  std::optional<std::vector<std::string>> not_taken_;
  bool loading_ = true;
};

}  // namespace

std::unique_ptr<Engine> open_onnx(const Launch& launch) {
  if (launch.purpose != Purpose::check) return open_onnx_plainly(launch);
  return std::make_unique<OnnxEngine>(launch);
}

}  // namespace driftline
