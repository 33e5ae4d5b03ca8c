// The worker's side of ort.h. With ort_api.cpp, the only code that touches ONNX Runtime.
#include <dlfcn.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "backends/onnxruntime/ort.h"
#include "backends/onnxruntime/ort_api.h"
#include "backends/onnxruntime/ort_device.h"
#include "support/memory.h"

namespace driftline {
namespace {

constexpr std::uint32_t kOldestApi = 12;  // later calls are made only where they exist
constexpr int kDeviceInputsSince = 23;

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

class Server {
 public:
  Server(std::byte* arena, std::size_t size) : arena_(arena), arena_size_(size) {}

  Json answer(const Json& request) {
    const std::string call = request.at("call");
    if (call == "load") return load(request);
    if (call == "open") return open(request);
    if (call == "start") return start(request);
    if (call == "time") return time(request);
    if (call == "silence") return {{"done", std::freopen("/dev/null", "w", stderr) != nullptr}};
    if (call == "assignments") return {{"nodes", provider_->assignments(session_)}};
    if (call == "end_profile") return end_profile();
    return call == "run" ? run(request) : deliver(request);
  }

 private:
  Json load(const Json& request) {
    if (const std::string library = request.at("driftline"); library != DRIFTLINE_VERSION) {
      throw Error("the driftline program is release " DRIFTLINE_VERSION ", and the library " +
                  library)
          .at(own_executable())
          .help("install both from one release");
    }
    const std::string path = request.at("library");
    void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library != nullptr ? dlsym(library, "OrtGetApiBase") : nullptr;
    const char* reason = entry == nullptr ? dlerror() : "it is older than release 1.12";
    const OrtApiBase* base =
        entry != nullptr ? reinterpret_cast<decltype(&OrtGetApiBase)>(entry)() : nullptr;
    api_ = base != nullptr ? base->GetApi(kOldestApi) : nullptr;
    if (api_ == nullptr) {
      throw Error("cannot load ONNX Runtime")
          .at(path)
          .note(reason != nullptr ? reason : "")
          .help("pass --ort-library with the path of libonnxruntime");
    }
    OrtThreadingOptions* threading = nullptr;
    require(api_->CreateThreadingOptions(&threading));
    require(api_->SetGlobalIntraOpNumThreads(threading, request.at("threads")));
    require(api_->SetGlobalInterOpNumThreads(threading, 1));
    require(api_->SetGlobalSpinControl(threading, 0));  // the reference needs those cores
    require(api_->CreateEnvWithCustomLoggerAndGlobalThreadPools(
        log, this, ORT_LOGGING_LEVEL_FATAL, "driftline", threading, &environment_));
    api_->ReleaseThreadingOptions(threading);
    require(api_->DisableTelemetryEvents(environment_));
    require(api_->CreateCpuMemoryInfo(OrtDeviceAllocator, OrtMemTypeDefault, &cpu_));
    const std::string version = base->GetVersionString();
    const int release = std::stoi(version.substr(version.find('.') + 1));
    binds_ = release >= kDeviceInputsSince && !is_cpu(request.at("provider").get<std::string>());
    provider_.emplace(
        *api_, environment_, release,
        Provider{request.at("provider"), request.at("options"),
                 request.at("plugin").get<std::string>(), request.at("plugin_is_spare")});
    frugal_ = request.at("frugal");
    custom_ops_ = request.at("custom_ops");
    if (!custom_ops_.empty()) new_options();  // says so now if one cannot be loaded
    return {{"version", version}, {"provider", provider_->name()}};
  }

  Owned<OrtSessionOptions> new_options() {
    OrtSessionOptions* options = nullptr;
    require(api_->CreateSessionOptions(&options));
    Owned<OrtSessionOptions> owned(options, api_->ReleaseSessionOptions);
    require(api_->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
    for (const std::string& library : custom_ops_) {
      try {
        void* handle = nullptr;  // it stays loaded
        require(api_->RegisterCustomOpsLibrary(options, library.c_str(), &handle),
                "cannot load the custom operators");
      } catch (Error& error) {
        throw std::move(error).at(library).help("give a library that exports RegisterCustomOps");
      }
    }
    provider_->add_to(options);
    return owned;
  }

  // The engine says "GraphTransformer NAME modified: 1 ..." for each pass that changed the graph.
  static void log(void* self, OrtLoggingLevel /*level*/, const char* /*category*/,
                  const char* /*id*/, const char* /*place*/, const char* message) {
    constexpr std::string_view kStart = "GraphTransformer ";
    const std::string_view text = message;
    const std::size_t end =
        text.find(static_cast<Server*>(self)->list_all_passes_ ? " modified: " : " modified: 1");
    if (!text.starts_with(kStart) || end == std::string_view::npos) return;
    std::vector<std::string>& passes = static_cast<Server*>(self)->passes_;
    const std::string pass(text.substr(kStart.size(), end - kStart.size()));
    if (std::ranges::find(passes, pass) == passes.end()) passes.push_back(pass);
  }

  Json open(const Json& request) {
    close();
    passes_.clear();
    list_all_passes_ = request.value("list_all_passes", false);
    const Owned<OrtSessionOptions> owned = new_options();
    OrtSessionOptions* options = owned.get();
    require(api_->DisablePerSessionThreads(options));
    if (!request.at("optimize"))
      require(api_->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    single_use_ = !request.value("keep", true);
    if (request.contains("disabled")) configure_session(request, options);
    if (!request.contains("path")) {
      open_memory(request, options);
    } else {
      create_session(request.at("path"), options);
      trim_heap();  // of the file as it was parsed, and of weights before they were packed
    }
    return {{"passes", passes_}};
  }

  void configure_session(const Json& request, OrtSessionOptions* options) {
    const auto configure = [&](const char* key, const std::string& value) {
      require(api_->AddSessionConfigEntry(options, key, value.c_str()));
    };
    require(api_->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_INFO));
    if (!request.at("memory_patterns")) require(api_->DisableMemPattern(options));
    if (const std::string disabled = request.at("disabled"); !disabled.empty()) {
      configure("optimization.disable_specified_optimizers", disabled);
    }
    if (const std::filesystem::path save_to = request.at("save_to"); !save_to.empty()) {
      require(api_->SetOptimizedModelFilePath(options, save_to.c_str()));
      configure("session.optimized_model_external_initializers_file_name",
                save_to.filename().string() + ".weights");
    }
    if (const std::string profile_to = request.value("profile_to", ""); !profile_to.empty())
      require(api_->EnableProfiling(options, profile_to.c_str()));
  }

  void create_session(const std::string& path, const OrtSessionOptions* options) {
    require(api_->CreateSession(environment_, path.c_str(), options, &session_),
            "ONNX Runtime cannot load the model");
  }

  Json end_profile() {
    OrtAllocator* allocator = nullptr;
    char* path = nullptr;
    require(api_->GetAllocatorWithDefaultOptions(&allocator));
    require(api_->SessionEndProfiling(session_, allocator, &path));
    Json reply{{"path", std::string(path)}};
    require(api_->AllocatorFree(allocator, path));
    return reply;
  }

  Json start(const Json& request) {
    close();
    const Owned<OrtSessionOptions> owned = new_options();
    OrtSessionOptions* options = owned.get();
    require(api_->SetIntraOpNumThreads(options, request.at("threads")));
    // Between runs, the cores belong to the next model.
    require(api_->AddSessionConfigEntry(options, "session.force_spinning_stop", "1"));
    const Clock::time_point started = Clock::now();
    create_session(request.at("path"), options);
    return {{"seconds", seconds_since(started)}};
  }

  // Of the outputs in `links`, those that feed an input on the provider's device.
  [[nodiscard]] DevicePlaces device_outputs(const Json& links) const {
    DevicePlaces outputs;
    if (!binds_ || links.empty()) return outputs;
    const DevicePlaces inputs = device_inputs(*api_, session_);
    for (const auto& [output, input] : links.items()) {
      if (const auto found = inputs.find(input); found != inputs.end())
        outputs[output] = found->second;
    }
    return outputs;
  }

  // An output in `buffers` is written there, and one in `places` stays on that device.
  std::vector<SharedValue> run_session(const NamedValues& feeds,
                                       const std::vector<std::string>& wanted,
                                       const NamedValues& buffers, const DevicePlaces& places) {
    if (!places.empty()) return run_bound(*api_, session_, feeds, wanted, buffers, places, cpu_);
    std::vector<const char*> input_names;
    std::vector<const OrtValue*> inputs;
    for (const auto& [name, value] : feeds) {
      input_names.push_back(name.c_str());
      inputs.push_back(value.get());
    }
    std::vector<const char*> output_names;
    std::vector<OrtValue*> outputs;
    for (const std::string& name : wanted) {
      output_names.push_back(name.c_str());
      outputs.push_back(buffers.contains(name) ? buffers.at(name).get() : nullptr);
    }
    require(api_->Run(session_, nullptr, input_names.data(), inputs.data(), inputs.size(),
                      output_names.data(), outputs.size(), outputs.data()),
            "ONNX Runtime cannot run the model on these inputs");
    std::vector<SharedValue> results;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      results.push_back(buffers.contains(wanted[i]) ? buffers.at(wanted[i])
                                                    : SharedValue(outputs[i], api_->ReleaseValue));
    }
    return results;
  }

  // Runs one step and returns its seconds. Outputs that are carried replace their inputs.
  double time_step(NamedValues& feeds, const std::vector<std::string>& wanted, const Json& carried,
                   const DevicePlaces& places) {
    const Clock::time_point started = Clock::now();
    const std::vector<SharedValue> outputs = run_session(feeds, wanted, {}, places);
    const double seconds = seconds_since(started);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      // A merged decoder gives its cross-attention cache once, and empty tensors after that.
      if (carried.contains(wanted[i]) && element_count(shape_of(outputs[i].get())) > 0)
        feeds[carried[wanted[i]]] = outputs[i];
    }
    return seconds;
  }

  Json time(const Json& request) {
    std::vector<NamedValues> steps;
    for (const Json& feeds : request.at("steps")) {
      NamedValues& step = steps.emplace_back();
      for (const auto& [name, entry] : feeds.items()) step[name] = wrap_feed(entry);
    }
    const std::vector<std::string> outputs = request.at("outputs");
    const int repeats = request.at("repeats");
    const Json& carried = request.at("carried");
    const DevicePlaces places = device_outputs(carried);
    StepTimes total;
    for (int repeat = 0; repeat < repeats; ++repeat) {
      NamedValues feeds;
      for (std::size_t step = 0; step < steps.size(); ++step) {
        for (const auto& [name, value] : steps[step]) feeds[name] = value;
        (step == 0 ? total.first : total.rest) += time_step(feeds, outputs, carried, places);
      }
    }
    return {{"first", total.first / repeats}, {"rest", total.rest / repeats}};
  }

  void open_memory(const Json& request, OrtSessionOptions* options) {
#ifdef __GLIBC__
    // Spans come and go quickly; keep their memory rather than fault it in again each time.
    mallopt(M_MMAP_THRESHOLD, 32 << 20);
    mallopt(M_TRIM_THRESHOLD, 128 << 20);
#endif
    require(api_->DisableCpuMemArena(options));
    require(api_->DisableMemPattern(options));
    for (const Json& entry : request.at("stored")) {
      const std::string name = entry.at("name");
      const char* names = name.c_str();
      const Json& bytes = entry.at("bytes");
      const OrtValue* value =
          stored_
              .emplace_back(wrap(bytes, bytes.at("shape")[0], entry.at("shape"), entry.at("type")))
              .get();
      require(api_->AddExternalInitializers(options, &names, &value, 1));
    }
    const Json& model = request.at("model");
    require(api_->CreateSessionFromArray(environment_, address(model), model.at("shape")[0],
                                         options, &session_),
            "ONNX Runtime cannot load a part of the model");
  }

  SharedValue copied(const SharedValue& value, const OrtMemoryInfo* to) {
    if (!copier_) {
      Owned<OrtSessionOptions> options = new_options();
      require(api_->DisablePerSessionThreads(options.get()));
      copier_.emplace(*api_, environment_, std::move(options));
    }
    ONNXTensorElementDataType type{};
    shape_of(value.get(), &type);
    return copier_->copy(value, type, to);
  }

  Json run(const Json& request) {
    NamedValues feeds;
    for (const Json& feed : request.at("feeds")) feeds[feed[0]] = wrap_feed(feed[1]);
    const std::vector<std::string> wanted = request.at("outputs");
    Json aliases = Json::object();
    for (const auto& [output, input] : request.at("aliases").items()) {
      if (feeds.contains(input) && std::ranges::count(wanted, output) > 0) aliases[output] = input;
    }
    const DevicePlaces places = device_outputs(aliases);
    NamedValues buffers;
    for (const auto& [output, input] : aliases.items()) {
      if (places.contains(output)) feeds[input] = copied(feeds[input], places.at(output));
      buffers[output] = feeds[input];
    }
    const std::vector<SharedValue> outputs = run_session(feeds, wanted, buffers, places);
    Json tensors = Json::array();
    for (std::size_t i = 0; i < outputs.size(); ++i)
      tensors.push_back(offer(places.contains(wanted[i]) ? copied(outputs[i], cpu_) : outputs[i]));
    return {{"tensors", tensors}};
  }

  // Keeps the value for `deliver` and describes it, or gives null if it cannot be passed on.
  Json offer(SharedValue value) {
    int present = 0;
    if (value) require(api_->HasValue(value.get(), &present));
    if (present != 0) require(api_->IsTensor(value.get(), &present));
    if (present == 0) return nullptr;
    ONNXTensorElementDataType type{};
    const Shape shape = shape_of(value.get(), &type);
    const auto dtype = onnx::dtype_of(type);
    if (!dtype) return nullptr;
    offered_.emplace_back(std::move(value), element_count(shape) * dtype_bytes(*dtype));
    return {{"dtype", dtype_name(*dtype)}, {"shape", shape}};
  }

  Shape shape_of(const OrtValue* tensor, ONNXTensorElementDataType* type = nullptr) const {
    OrtTensorTypeAndShapeInfo* info = nullptr;
    require(api_->GetTensorTypeAndShape(tensor, &info));
    const Owned<OrtTensorTypeAndShapeInfo> owned(info, api_->ReleaseTensorTypeAndShapeInfo);
    std::size_t rank = 0;
    if (type != nullptr) require(api_->GetTensorElementType(info, type));
    require(api_->GetDimensionsCount(info, &rank));
    Shape shape(rank);
    require(api_->GetDimensions(info, shape.data(), rank));
    return shape;
  }

  Json deliver(const Json& request) {
    constexpr std::int64_t kLarge = 128'000'000;
    std::int64_t total = 0;
    for (std::size_t i = 0; i < offered_.size(); ++i) {
      auto& [value, bytes] = offered_[i];
      void* data = nullptr;
      require(api_->GetTensorMutableData(value.get(), &data));
      if (bytes > 0)
        std::memcpy(arena_ + request.at("offsets").at(i).get<std::int64_t>(), data, bytes);
      value.reset();
      total += bytes;
    }
    // The pages stay in the shared file, but stop counting towards this process too.
    if (frugal_ || total > kLarge) madvise(arena_, arena_size_, MADV_DONTNEED);
    offered_.clear();
    if (single_use_) close();
    if (frugal_) trim_heap();
    return Json::object();
  }

  void close() {
    offered_.clear();
    if (session_ != nullptr) api_->ReleaseSession(std::exchange(session_, nullptr));
    stored_.clear();
  }

  [[nodiscard]] std::byte* address(const Json& entry) const {
    return arena_ + entry.at("offset").get<std::int64_t>();
  }

  [[nodiscard]] Owned<OrtValue> wrap(const Json& entry, std::size_t bytes, const Shape& shape,
                                     int type) const {
    OrtValue* value = nullptr;
    require(api_->CreateTensorWithDataAsOrtValue(
        cpu_, address(entry), bytes, shape.data(), shape.size(),
        static_cast<ONNXTensorElementDataType>(type), &value));
    return {value, api_->ReleaseValue};
  }

  [[nodiscard]] Owned<OrtValue> wrap_feed(const Json& entry) const {
    const Shape shape = entry.at("shape");
    const DType dtype = dtype_from_name(entry.at("dtype").get<std::string>()).value();
    return wrap(entry, element_count(shape) * dtype_bytes(dtype), shape,
                onnx::element_type_of(dtype));
  }

  void require(OrtStatus* status, const char* what = "ONNX Runtime refused a request") const {
    require_ok(*api_, status, what);
  }

  std::byte* arena_;
  std::size_t arena_size_;
  const OrtApi* api_ = nullptr;
  OrtEnv* environment_ = nullptr;
  OrtMemoryInfo* cpu_ = nullptr;
  std::optional<LoadedProvider> provider_;
  bool binds_ = false;  // a cache may stay on the provider's device
  std::optional<DeviceCopier> copier_;
  std::vector<std::string> custom_ops_;
  OrtSession* session_ = nullptr;
  bool single_use_ = false;
  bool frugal_ = false;  // there is a memory limit
  bool list_all_passes_ = false;
  std::vector<std::string> passes_;
  std::vector<Owned<OrtValue>> stored_;
  std::vector<std::pair<SharedValue, std::int64_t>> offered_;
};

}  // namespace

int serve_onnxruntime() {
  Line line(kWorkerSocket);
  const int descriptor = line.receive_descriptor();
  struct stat status{};
  if (descriptor < 0 || fstat(descriptor, &status) != 0) return 2;
  void* arena = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (arena == MAP_FAILED) return 2;
  // Shrinking a crash repeats it many times.
  const rlimit no_core_files{};
  setrlimit(RLIMIT_CORE, &no_core_files);
  // If the command is killed outright, a busy engine must not run on alone.
  std::thread([] {
    pollfd hang_up{kWorkerSocket, 0, 0};
    while (poll(&hang_up, 1, -1) <= 0) {
    }
    std::_Exit(0);
  }).detach();
  Server server(static_cast<std::byte*>(arena), status.st_size);
  for (Json request; line.receive(request, 0) == Line::Outcome::received;) {
    Json reply;
    try {
      reply = server.answer(request);
    } catch (const Error& error) {
      reply["error"] = {{"what", error.what()},
                        {"where", error.where()},
                        {"note", error.note_text()},
                        {"help", error.help_text()}};
    }
    if (!line.send(reply)) break;
  }
  std::_Exit(0);
}

}  // namespace driftline
