// The worker's side of ort.h: the only code that touches ONNX Runtime.
#include <dlfcn.h>
#include <onnxruntime_c_api.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <nlohmann/json.hpp>
#include <thread>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "engines/ort.h"

namespace driftline {
namespace {

constexpr std::uint32_t kOldestApi = 12;  // the release that added the newest call we make

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

class Server {
 public:
  explicit Server(std::byte* arena) : arena_(arena) {}

  Json answer(const Json& request) {
    const std::string call = request.at("call");
    if (call == "load") return load(request);
    if (call == "open") return open(request);
    return call == "run" ? run(request) : deliver(request);
  }

 private:
  Json load(const Json& request) {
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
    return {{"version", base->GetVersionString()}};
  }

  // The engine says "GraphTransformer NAME modified: 1 ..." for each pass that changed the graph.
  static void log(void* self, OrtLoggingLevel /*level*/, const char* /*category*/,
                  const char* /*id*/, const char* /*place*/, const char* message) {
    constexpr std::string_view kStart = "GraphTransformer ";
    const std::string_view text = message;
    const std::size_t end = text.find(" modified: 1");
    if (!text.starts_with(kStart) || end == std::string_view::npos) return;
    std::vector<std::string>& passes = static_cast<Server*>(self)->passes_;
    const std::string pass(text.substr(kStart.size(), end - kStart.size()));
    if (std::ranges::find(passes, pass) == passes.end()) passes.push_back(pass);
  }

  Json open(const Json& request) {
    close();
    passes_.clear();
    OrtSessionOptions* options = nullptr;
    require(api_->CreateSessionOptions(&options));
    const Owned<OrtSessionOptions> owned(options, api_->ReleaseSessionOptions);
    require(api_->DisablePerSessionThreads(options));
    require(api_->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL));
    if (!request.at("optimize"))
      require(api_->SetSessionGraphOptimizationLevel(options, ORT_DISABLE_ALL));
    single_use_ = !request.value("keep", true);
    if (!request.contains("path")) {
      open_memory(request, options);
    } else {
      open_file(request, options);
    }
    return {{"passes", passes_}};
  }

  void open_file(const Json& request, OrtSessionOptions* options) {
    const auto configure = [&](const char* key, const std::string& value) {
      require(api_->AddSessionConfigEntry(options, key, value.c_str()));
    };
    require(api_->SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_INFO));
    if (const std::string disabled = request.at("disabled"); !disabled.empty()) {
      configure("optimization.disable_specified_optimizers", disabled);
    }
    if (const std::filesystem::path save_to = request.at("save_to"); !save_to.empty()) {
      require(api_->SetOptimizedModelFilePath(options, save_to.c_str()));
      configure("session.optimized_model_external_initializers_file_name",
                save_to.filename().string() + ".weights");
    }
    const std::string path = request.at("path");
    require(api_->CreateSession(environment_, path.c_str(), options, &session_),
            "ONNX Runtime cannot load the model");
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

  Json run(const Json& request) {
    std::vector<Owned<OrtValue>> owned;
    std::vector<const OrtValue*> inputs;
    std::vector<const char*> input_names;
    for (const Json& feed : request.at("feeds")) {
      const Shape shape = feed[1].at("shape");
      const DType dtype = dtype_from_name(feed[1].at("dtype").get<std::string>()).value();
      owned.push_back(wrap(feed[1], element_count(shape) * dtype_bytes(dtype), shape,
                           onnx::element_type_of(dtype)));
      inputs.push_back(owned.back().get());
      input_names.push_back(feed[0].get_ref<const std::string&>().c_str());
    }
    std::vector<const char*> output_names;
    for (const Json& name : request.at("outputs"))
      output_names.push_back(name.get_ref<const std::string&>().c_str());
    std::vector<OrtValue*> outputs(output_names.size());
    for (const auto& [output, input] : request.at("aliases").items()) {
      const auto from = std::ranges::find(input_names, input.get_ref<const std::string&>());
      const auto to = std::ranges::find(output_names, output);
      if (from != input_names.end() && to != output_names.end())
        outputs[to - output_names.begin()] = owned[from - input_names.begin()].release();
    }
    require(api_->Run(session_, nullptr, input_names.data(), inputs.data(), inputs.size(),
                      output_names.data(), outputs.size(), outputs.data()),
            "ONNX Runtime cannot run the model on these inputs");
    Json tensors = Json::array();
    for (OrtValue* output : outputs)
      tensors.push_back(offer(Owned<OrtValue>(output, api_->ReleaseValue)));
    return {{"tensors", tensors}};
  }

  // Keeps the value for `deliver` and describes it, or gives null if it cannot be passed on.
  Json offer(Owned<OrtValue> value) {
    int present = 0;
    if (value) require(api_->HasValue(value.get(), &present));
    if (present != 0) require(api_->IsTensor(value.get(), &present));
    if (present == 0) return nullptr;
    OrtTensorTypeAndShapeInfo* info = nullptr;
    require(api_->GetTensorTypeAndShape(value.get(), &info));
    const Owned<OrtTensorTypeAndShapeInfo> owned(info, api_->ReleaseTensorTypeAndShapeInfo);
    ONNXTensorElementDataType type{};
    std::size_t rank = 0;
    require(api_->GetTensorElementType(info, &type));
    require(api_->GetDimensionsCount(info, &rank));
    Shape shape(rank);
    require(api_->GetDimensions(info, shape.data(), rank));
    const auto dtype = onnx::dtype_of(type);
    if (!dtype) return nullptr;
    offered_.emplace_back(std::move(value), element_count(shape) * dtype_bytes(*dtype));
    return {{"dtype", dtype_name(*dtype)}, {"shape", shape}};
  }

  Json deliver(const Json& request) {
    for (std::size_t i = 0; i < offered_.size(); ++i) {
      auto& [value, bytes] = offered_[i];
      void* data = nullptr;
      require(api_->GetTensorMutableData(value.get(), &data));
      if (bytes > 0)
        std::memcpy(arena_ + request.at("offsets").at(i).get<std::int64_t>(), data, bytes);
      value.reset();
    }
    offered_.clear();
    if (single_use_) close();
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

  void require(OrtStatus* status, const char* what = "ONNX Runtime refused a request") const {
    if (status == nullptr) return;
    std::string message = api_->GetErrorMessage(status);
    api_->ReleaseStatus(status);
    std::ranges::replace(message, '\n', ' ');
    throw Error(what).note(message.substr(0, 600));
  }

  std::byte* arena_;
  const OrtApi* api_ = nullptr;
  OrtEnv* environment_ = nullptr;
  OrtMemoryInfo* cpu_ = nullptr;
  OrtSession* session_ = nullptr;
  bool single_use_ = false;
  std::vector<std::string> passes_;
  std::vector<Owned<OrtValue>> stored_;
  std::vector<std::pair<Owned<OrtValue>, std::int64_t>> offered_;
};

}  // namespace

int serve_onnxruntime() {
  Line line(kWorkerSocket);
  const int descriptor = line.receive_descriptor();
  struct stat status{};
  if (descriptor < 0 || fstat(descriptor, &status) != 0) return 2;
  void* arena = mmap(nullptr, status.st_size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (arena == MAP_FAILED) return 2;
  // If the command is killed outright, a busy engine must not run on alone.
  std::thread([] {
    pollfd hang_up{kWorkerSocket, 0, 0};
    while (poll(&hang_up, 1, -1) <= 0) {
    }
    std::_Exit(0);
  }).detach();
  Server server(static_cast<std::byte*>(arena));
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
