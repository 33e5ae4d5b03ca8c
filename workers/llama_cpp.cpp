// Runs a GGUF file in the user's own llama.cpp. Its ABI moves, so driftline compiles this file
// against that build on first use; it may need nothing but llama.cpp and the standard library.
// src/backends/llama_cpp/llama.h is the other end.
//
//   worker MODEL FOLDER THREADS LAYERS watched|plain|inputs
//
// Each request is a line of JSON on descriptor 3 that holds only integers: a command and its
// arguments. Each reply is a line of JSON. Tensors go to FOLDER/tensors, and replies say where.
//
// The file runs twice. The real run has llama.cpp's defaults. The exact run has an fp32 cache,
// plain attention, and each weight decoded to fp32 while it is used, so only its structure can
// differ.
#include <fcntl.h>
#include <ggml-backend.h>
#include <ggml.h>
#include <gguf.h>
#include <llama.h>
#include <poll.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace {

constexpr int kSocket = 3;
enum Command : char { kLoad, kTokenize, kStart, kRun, kTrace, kQuantize, kDecode };

std::string as_json(const std::string& text) {
  std::string out = "\"";
  for (const char letter : text)
    out += letter == '"' || letter == '\\' ? '\'' : (letter < ' ' || letter == 127 ? ' ' : letter);
  return out + '"';
}

// A write under FOLDER failed, which is no fault of llama.cpp's. The message is the path.
struct NoRoom : std::runtime_error {
  using runtime_error::runtime_error;
};

template <typename Items>
std::string list(const Items& items) {
  std::ostringstream out;
  for (const auto& item : items) out << (out.tellp() > 0 ? "," : "") << item;
  return "[" + out.str() + "]";
}

// In PyTorch's order, without leading ones.
std::vector<std::int64_t> shape_of(const ggml_tensor* tensor) {
  return {std::make_reverse_iterator(tensor->ne + ggml_n_dims(tensor)),
          std::make_reverse_iterator(tensor->ne)};
}

// The elements of a tensor of 32-bit values, in row-major order.
std::vector<float> elements(const ggml_tensor* tensor) {
  std::vector<float> span((ggml_nbytes(tensor) + 3) / 4);
  ggml_backend_tensor_get(tensor, span.data(), 0, ggml_nbytes(tensor));
  if (ggml_is_contiguous(tensor)) return span;
  std::vector<float> packed(ggml_nelements(tensor));
  for (std::size_t i = 0; i < packed.size(); ++i) {
    std::size_t offset = 0;
    for (std::size_t axis = 0, rest = i; axis < GGML_MAX_DIMS; rest /= tensor->ne[axis++])
      offset += rest % tensor->ne[axis] * tensor->nb[axis];
    packed[i] = span[offset / 4];
  }
  return packed;
}

int layer_of(const char* name) {
  return std::strncmp(name, "blk.", 4) == 0 ? static_cast<int>(std::strtol(name + 4, nullptr, 10))
                                            : -1;
}

void keep_layers(gguf_context* file, const gguf_context* source, int layers) {
  const std::string key =
      std::string(gguf_get_val_str(source, gguf_find_key(source, "general.architecture"))) +
      ".block_count";
  const std::size_t total = gguf_get_val_u32(source, gguf_find_key(source, key.c_str()));
  if (static_cast<std::size_t>(layers) >= total) return;
  gguf_set_val_u32(file, key.c_str(), layers);
  for (std::int64_t id = 0; id < gguf_get_n_kv(source); ++id) {
    const char* name = gguf_get_key(source, id);
    if (gguf_get_kv_type(source, id) == GGUF_TYPE_ARRAY && gguf_get_arr_n(source, id) == total &&
        gguf_get_arr_type(source, id) != GGUF_TYPE_STRING &&
        std::strstr(name, "tokenizer") == nullptr)
      gguf_set_arr_data(file, name, gguf_get_arr_type(source, id), gguf_get_arr_data(source, id),
                        layers);
  }
}

// The tensors of a file, as they are stored. llama.cpp may have repacked its own copies.
class Weights {
 public:
  explicit Weights(const std::string& path)
      : header_(gguf_init_from_file(path.c_str(), {true, &described_})),
        in_(path, std::ios::binary) {
    if (header_ == nullptr) throw std::runtime_error("the file is damaged");
  }

  [[nodiscard]] const gguf_context* header() const { return header_; }
  [[nodiscard]] const ggml_tensor* find(const char* name) const {
    return ggml_get_tensor(described_, name);
  }

  // Calls visit(bytes) for each of those rows.
  template <typename Visit>
  void read(const ggml_tensor* tensor, std::int64_t first, std::int64_t count, Visit visit) {
    std::string bytes(ggml_row_size(tensor->type, tensor->ne[0]), '\0');
    in_.seekg(static_cast<std::streamoff>(
        gguf_get_data_offset(header_) + (first * bytes.size()) +
        gguf_get_tensor_offset(header_, gguf_find_tensor(header_, tensor->name))));
    for (std::int64_t row = 0; row < count; ++row) {
      if (!in_.read(bytes.data(), std::ssize(bytes)))
        throw std::runtime_error("the file is truncated");
      visit(bytes);
    }
  }

  // Calls visit(values) for each of those rows.
  template <typename Visit>
  void decode(const ggml_tensor* tensor, std::int64_t first, std::int64_t count, Visit visit) {
    const auto to_float = ggml_get_type_traits(tensor->type)->to_float;
    std::vector<float> values(tensor->ne[0]);
    read(tensor, first, count, [&](const std::string& bytes) {
      if (to_float != nullptr) to_float(bytes.data(), values.data(), tensor->ne[0]);
      if (tensor->type == GGML_TYPE_F32) std::memcpy(values.data(), bytes.data(), bytes.size());
      visit(values);
    });
  }

 private:
  ggml_context* described_ = nullptr;
  const gguf_context* header_;
  std::ifstream in_;
};

void copy_first_layers(const std::string& from, const std::string& to, int layers) {
  Weights source(from);
  gguf_context* file = gguf_init_empty();
  gguf_set_kv(file, source.header());
  gguf_remove_key(file, "general.alignment");
  keep_layers(file, source.header(), layers);
  std::vector<const ggml_tensor*> kept;
  for (std::int64_t id = 0; id < gguf_get_n_tensors(source.header()); ++id) {
    const ggml_tensor* tensor = source.find(gguf_get_tensor_name(source.header(), id));
    if (layer_of(tensor->name) < layers) gguf_add_tensor(file, kept.emplace_back(tensor));
  }
  gguf_write_to_file(file, to.c_str(), true);
  std::ofstream out(to, std::ios::binary | std::ios::app | std::ios::ate);
  for (const ggml_tensor* tensor : kept) {
    source.read(tensor, 0, ggml_nrows(tensor), [&](const std::string& bytes) { out << bytes; });
    out << std::string(
        (GGUF_DEFAULT_ALIGNMENT - (out.tellp() % GGUF_DEFAULT_ALIGNMENT)) % GGUF_DEFAULT_ALIGNMENT,
        '\0');
  }
  if (!out.flush()) throw NoRoom(to);
}

// Takes the pages of a mapped file out of resident memory. They stay readable.
void evict(const std::string& path) {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    char* start = nullptr;
    char* end = nullptr;
    if (line.ends_with(path) && std::sscanf(line.c_str(), "%p-%p", &start, &end) == 2)
      madvise(start, end - start, MADV_DONTNEED);
  }
}

// Lends one product at a time an fp32 copy of its matrix. Any other kernel would round its input.
class Widener {
 public:
  void lend(ggml_tensor* product, Weights& weights) {
    ggml_tensor* matrix = product->src[0];
    if ((product->op != GGML_OP_MUL_MAT && product->op != GGML_OP_MUL_MAT_ID) ||
        ggml_get_type_traits(matrix->type)->to_float == nullptr)
      return;
    const ggml_tensor* base = matrix->view_src != nullptr ? matrix->view_src : matrix;
    values_.clear();
    values_.reserve(ggml_nelements(base));
    if (const ggml_tensor* stored = base->op == GGML_OP_NONE ? weights.find(base->name) : nullptr) {
      weights.decode(stored, 0, ggml_nrows(stored), [&](const std::vector<float>& row) {
        values_.insert(values_.end(), row.begin(), row.end());
      });
    } else {
      values_.resize(ggml_nelements(base));
      ggml_get_type_traits(base->type)->to_float(base->data, values_.data(), std::ssize(values_));
    }
    const auto elements_in = [&](std::size_t bytes) {
      return bytes / ggml_type_size(matrix->type) * ggml_blck_size(matrix->type);
    };
    wide_ = {};
    wide_.type = GGML_TYPE_F32;
    wide_.data = values_.data() + elements_in(matrix->view_offs);
    for (int axis = 0; axis < GGML_MAX_DIMS; ++axis) {
      wide_.ne[axis] = matrix->ne[axis];
      wide_.nb[axis] = sizeof(float) * elements_in(matrix->nb[axis]);
    }
    if (ggml_is_quantized(matrix->type)) wide_.nb[0] = sizeof(float);
    own_ = std::exchange(product->src[0], &wide_);
  }

  void take_back(ggml_tensor* product) {
    if (own_ != nullptr) product->src[0] = std::exchange(own_, nullptr);
  }

  void release() { values_ = std::vector<float>(); }

 private:
  std::vector<float> values_;
  ggml_tensor wide_{};
  ggml_tensor* own_ = nullptr;
};

// Every node of the exact run: what it reads, and what it gave.
class Trace {
 public:
  struct Node {
    std::string described;
    std::vector<float> values;
    bool cached = false;  // the values are what it wrote to a cache
  };

  // Since it wants every node, each is computed alone between the two calls.
  static bool observe(ggml_tensor* tensor, bool ask, void* self) {
    Trace& trace = *static_cast<Trace*>(self);
    if (ask) {
      trace.widener.lend(tensor, *trace.weights);
    } else {
      trace.widener.take_back(tensor);
      trace.add(tensor);
    }
    return true;
  }

  void clear() {
    nodes.clear();
    numbers_.clear();
  }

  std::vector<Node> nodes;
  Weights* weights = nullptr;
  Widener widener;

 private:
  void add(const ggml_tensor* tensor) {
    std::vector<std::string> reads;
    for (const ggml_tensor* source : tensor->src) {
      if (source == nullptr) continue;
      const auto made = numbers_.find(source);
      reads.push_back(made != numbers_.end() ? std::to_string(made->second)
                                             : as_json(source->name));
    }
    const bool writes =
        tensor->view_src != nullptr && tensor->view_src->op == GGML_OP_NONE &&
        (std::strcmp(ggml_op_name(tensor->op), "SET_ROWS") == 0 || tensor->op == GGML_OP_CPY);
    const bool moves = tensor->op == GGML_OP_VIEW || tensor->op == GGML_OP_RESHAPE ||
                       tensor->op == GGML_OP_PERMUTE || tensor->op == GGML_OP_TRANSPOSE;
    // Scores are padded to the size of the cache, so no value of the reference has their shape.
    const bool scores =
        std::strncmp(tensor->name, "kq-", 3) == 0 || std::strncmp(tensor->name, "kq_", 3) == 0;
    const ggml_tensor* shown = writes ? tensor->src[0] : tensor;
    Node node{{}, {}, writes};
    if (!moves && !scores && (shown->type == GGML_TYPE_F32 || shown->type == GGML_TYPE_I32))
      node.values = elements(shown);
    node.described = R"({"op":)" + as_json(ggml_op_desc(tensor)) + R"(,"name":)" +
                     as_json(writes ? tensor->view_src->name : tensor->name) + R"(,"reads":)" +
                     list(reads) + R"(,"shape":)" + list(shape_of(shown)) + R"(,"integers":)" +
                     (shown->type == GGML_TYPE_I32 ? "true" : "false") + R"(,"settings":)" +
                     list(std::vector(tensor->op_params, tensor->op_params + 3));
    numbers_[tensor] = nodes.size();
    if (writes) numbers_[tensor->view_src] = nodes.size();
    nodes.push_back(std::move(node));
  }

  std::map<const ggml_tensor*, std::size_t> numbers_;
};

// Holds samples of each product of the real run against the decoded weights on the same inputs.
class Kernels {
 public:
  static bool observe(ggml_tensor* tensor, bool ask, void* self) {
    const bool wanted = tensor->op == GGML_OP_MUL_MAT && tensor->src[0]->op == GGML_OP_NONE &&
                        ggml_is_matrix(tensor->src[0]) && tensor->src[1]->type == GGML_TYPE_F32;
    if (!ask && wanted) static_cast<Kernels*>(self)->sample(tensor);
    return wanted || !ask;
  }

  std::vector<std::string> results;
  Weights* weights = nullptr;

 private:
  // The error of rounding one input: quantized kernels take it in 8 bits, in blocks of up to 256.
  static double noise(ggml_type type, const float* input, std::int64_t width) {
    if (!ggml_is_quantized(type)) return 0;
    const auto [low, high] = std::minmax_element(input, input + width);
    return std::max(*high, -*low) / 127 / std::sqrt(12.0);
  }

  void sample(const ggml_tensor* product) {
    const ggml_tensor* weight = product->src[0];
    const ggml_tensor* stored = weights->find(weight->name);
    if (stored == nullptr || ggml_nelements(product) == 0) return;
    const std::int64_t width = weight->ne[0];
    const std::int64_t tokens = ggml_nrows(product);
    const std::vector<float> inputs = elements(product->src[1]);
    const double step = weight->type == GGML_TYPE_F32
                            ? 0x1p-20
                            : (weight->type == GGML_TYPE_F16 ? 0x1p-10 : 0x1p-8);
    std::vector<float> row;
    double error = 0;
    double floor = 0;
    double norm = 0;
    for (std::int64_t pick = 0; pick < 24; ++pick) {
      const std::int64_t channel = (weight->ne[1] - 1) * pick / 23;
      const std::int64_t token = tokens - 1 - (pick * 7 % tokens);
      weights->decode(stored, channel, 1, [&](const std::vector<float>& values) { row = values; });
      const float* input = &inputs[token * width];
      const double rounding = noise(weight->type, input, width);
      double sum = 0;
      for (std::int64_t i = 0; i < width; ++i) {
        sum += static_cast<double>(row[i]) * input[i];
        floor += row[i] * row[i] * ((rounding * rounding) + (input[i] * input[i] * step * step));
      }
      float result = 0;
      ggml_backend_tensor_get(product, &result, ((token * weight->ne[1]) + channel) * 4, 4);
      error += (result - sum) * (result - sum);
      floor += sum * sum * step * step;
      norm += sum * sum;
    }
    if (!(norm > 0 && std::isfinite(norm + floor))) return;
    const double relative = std::isfinite(error) ? std::sqrt(error / norm) : 1e30;
    results.push_back("[" + as_json(weight->name) + "," +
                      list(std::vector{relative, std::sqrt(floor / norm)}) + "]");
  }
};

// Writes what each weight is multiplied by. Products that follow one another may share that.
class Inputs {
 public:
  explicit Inputs(std::ostream& out) : out_(out) {}

  static bool observe(ggml_tensor* tensor, bool ask, void* self) {
    const bool wanted = (tensor->op == GGML_OP_MUL_MAT || tensor->op == GGML_OP_MUL_MAT_ID) &&
                        tensor->src[0]->op == GGML_OP_NONE && tensor->src[1]->type == GGML_TYPE_F32;
    if (!ask && wanted) static_cast<Inputs*>(self)->add(tensor->src[0]->name, tensor->src[1]);
    return wanted || !ask;
  }

  std::string take() {
    offsets_.clear();
    return list(std::exchange(entries_, {}));
  }

 private:
  void add(const char* weight, const ggml_tensor* input) {
    const auto [place, fresh] = offsets_.emplace(input, out_.tellp());
    if (fresh) {
      const std::vector<float> values = elements(input);
      out_.write(reinterpret_cast<const char*>(values.data()), std::ssize(values) * 4);
    }
    entries_.push_back("[" + as_json(weight) + "," + std::to_string(place->second) + "," +
                       list(std::vector{ggml_nrows(input), input->ne[0]}) + "]");
  }

  std::ostream& out_;
  std::map<const ggml_tensor*, std::int64_t> offsets_;
  std::vector<std::string> entries_;
};

template <typename Settings>
void use_plain_attention(Settings& settings) {
  if constexpr (requires { settings.flash_attn_type; }) {
    settings.flash_attn_type = static_cast<decltype(settings.flash_attn_type)>(0);  // disabled
  } else {
    settings.flash_attn = false;
  }
}

// Gives logits for every token. Returns 0 if that worked.
int decode(llama_context* context, const std::vector<int>& tokens, llama_pos position) {
#ifdef DRIFTLINE_LLAMA_PROCESS  // the build has this call, and has dropped the other
  llama_batch_ext* batch = llama_batch_ext_init(context);
  for (const int token : tokens) {
    const int index = llama_batch_ext_add_token(batch, 0, token);
    llama_batch_ext_set_pos(batch, index, &position);
    llama_batch_ext_set_output_logits(batch, index, true);
    ++position;
  }
  const int status = llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch);
  llama_batch_ext_free(batch);
#else
  llama_batch batch = llama_batch_init(static_cast<int>(tokens.size()), 0, 1);
  for (const int token : tokens) {
    batch.token[batch.n_tokens] = token;
    batch.pos[batch.n_tokens] = position++;
    batch.n_seq_id[batch.n_tokens] = 1;
    batch.seq_id[batch.n_tokens][0] = 0;
    batch.logits[batch.n_tokens++] = 1;
  }
  const int status = llama_decode(context, batch);
  llama_batch_free(batch);
#endif
  return status;
}

std::string& errors() {
  static std::string text;
  return text;
}

std::string seconds_since(std::int64_t microseconds) {
  return std::to_string(static_cast<double>(ggml_time_us() - microseconds) / 1e6);
}

class Server {
 public:
  explicit Server(char** arguments)
      : model_path_(arguments[1]),
        folder_(arguments[2]),
        threads_(std::stoi(arguments[3])),
        layers_(std::stoi(arguments[4])),
        plain_(std::strcmp(arguments[5], "watched") != 0),
        gives_inputs_(std::strcmp(arguments[5], "inputs") == 0) {}

  std::string answer(int command, const std::vector<int>& numbers) {
    if (command == kLoad) return load();
    if (command == kTokenize) return tokenize({numbers.begin(), numbers.end()});
    if (command == kStart) return start(numbers.at(0), numbers.at(1));
    unlink((folder_ + "/tensors").c_str());  // the last one may still be mapped
    out_ = std::ofstream(folder_ + "/tensors", std::ios::binary);
    std::string reply = "{}";
    if (command == kQuantize)
      quantize(static_cast<ggml_type>(numbers.at(0)), numbers.at(1), numbers.at(2));
    if (command == kDecode)
      write_rows({numbers.begin() + 2, numbers.end()}, numbers.at(0), numbers.at(1));
    if (command == kRun) reply = run(numbers);
    if (command == kTrace) reply = R"({"nodes":)" + nodes(false) + "}";
    if (!out_.flush()) throw NoRoom(folder_);
    return reply;
  }

 private:
  // Reads FOLDER/values. The types that need an importance for each column get the same for all.
  void quantize(ggml_type type, std::int64_t rows, std::int64_t width) {
    std::ifstream in(folder_ + "/values", std::ios::binary);
    std::vector<float> row(width);
    const std::vector<float> importance(width, 1);
    std::string bytes(ggml_row_size(type, width), '\0');
    for (; rows > 0 && in.read(reinterpret_cast<char*>(row.data()), width * 4); --rows) {
      ggml_quantize_chunk(type, row.data(), bytes.data(), 0, 1, width,
                          ggml_quantize_requires_imatrix(type) ? importance.data() : nullptr);
      out_ << bytes;
    }
  }

  void write_rows(const std::string& name, std::int64_t first, std::int64_t count) {
    const ggml_tensor* tensor = weights_->find(name.c_str());
    if (tensor == nullptr) throw std::runtime_error("it has no tensor " + name);
    weights_->decode(tensor, first, count, [&](const std::vector<float>& row) {
      out_.write(reinterpret_cast<const char*>(row.data()), std::ssize(row) * 4);
    });
  }

  std::string load() {
    llama_log_set(
        [](ggml_log_level level, const char* text, void*) {
          if (level == GGML_LOG_LEVEL_ERROR && errors().size() < 400) errors() += text;
        },
        nullptr);
    ggml_backend_load_all();
    llama_backend_init();
    llama_model_params settings = llama_model_default_params();
    static ggml_backend_dev_t no_device = nullptr;
    settings.devices = &no_device;
    settings.n_gpu_layers = 0;
    if (layers_ > 0) {
      copy_first_layers(model_path_, folder_ + "/real.gguf", layers_);
      model_path_ = folder_ + "/real.gguf";
    }
    model_path_ = std::filesystem::canonical(model_path_);
    const std::int64_t started = ggml_time_us();
    model_ = llama_model_load_from_file(model_path_.c_str(), settings);
    const std::string seconds = seconds_since(started);
    if (model_ == nullptr) throw std::runtime_error(errors());
    weights_ = std::make_unique<Weights>(model_path_);
    kernels_.weights = trace_.weights = weights_.get();
    if (!plain_) evict(model_path_);
    return R"({"seconds":)" + seconds + "}";
  }

  [[nodiscard]] std::string tokenize(const std::string& text) const {
    const llama_vocab* vocabulary = llama_model_get_vocab(model_);
    if (llama_vocab_type(vocabulary) == LLAMA_VOCAB_TYPE_NONE) return R"({"ids":null})";
    std::vector<llama_token> ids(text.size() + 8);
    ids.resize(std::max(llama_tokenize(vocabulary, text.data(), static_cast<int>(text.size()),
                                       ids.data(), static_cast<int>(ids.size()), true, true),
                        0));
    return R"({"ids":)" + list(ids) + R"(,"bos":)" + std::to_string(llama_vocab_bos(vocabulary)) +
           R"(,"eos":)" + std::to_string(llama_vocab_eos(vocabulary)) + "}";
  }

  std::string start(int prompt, int room) {
    llama_free(real_);
    llama_free(exact_);
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = prompt + room;
    settings.n_batch = settings.n_ubatch = std::max(prompt, 64);
    settings.n_threads = settings.n_threads_batch = threads_;
    settings.cb_eval = plain_ ? nullptr : Kernels::observe;
    settings.cb_eval_user_data = &kernels_;
    if (gives_inputs_) {
      settings.cb_eval = Inputs::observe;
      settings.cb_eval_user_data = &inputs_;
    }
    real_ = llama_init_from_model(model_, settings);
    use_plain_attention(settings);
    settings.type_k = settings.type_v = GGML_TYPE_F32;
    settings.cb_eval = Trace::observe;
    settings.cb_eval_user_data = &trace_;
    exact_ = plain_ ? nullptr : llama_init_from_model(model_, settings);
    if (real_ == nullptr || (exact_ == nullptr && !plain_)) throw std::runtime_error(errors());
    position_ = 0;
    return "{}";
  }

  std::string run(const std::vector<int>& tokens) {
    const std::int64_t width = llama_vocab_n_tokens(llama_model_get_vocab(model_));
    const int count = static_cast<int>(tokens.size());
    trace_.clear();
    kernels_.results.clear();
    errors().clear();
    std::string seconds;
    for (llama_context* context : {real_, exact_}) {
      if (context == nullptr) continue;
      const std::int64_t started = ggml_time_us();
      if (decode(context, tokens, position_) != 0) throw std::runtime_error(errors());
      const float* logits = llama_get_logits(context);
      if (context == real_) seconds = seconds_since(started);
      if (!gives_inputs_) out_.write(reinterpret_cast<const char*>(logits), count * width * 4);
      if (!plain_) evict(model_path_);
    }
    trace_.widener.release();
    position_ += count;
    if (gives_inputs_) return R"({"inputs":)" + inputs_.take() + "}";
    return R"({"width":)" + std::to_string(width) + R"(,"seconds":)" + seconds + R"(,"kernels":)" +
           list(kernels_.results) + R"(,"nodes":)" + nodes(true) + "}";
  }

  std::string nodes(bool only_cached) {
    std::vector<std::string> entries;
    for (const Trace::Node& node : trace_.nodes) {
      if (only_cached && !node.cached) continue;
      const std::int64_t offset =
          node.values.empty() ? -1 : static_cast<std::int64_t>(out_.tellp());
      entries.push_back(node.described + R"(,"offset":)" + std::to_string(offset) + "}");
      out_.write(reinterpret_cast<const char*>(node.values.data()), std::ssize(node.values) * 4);
    }
    return list(entries);
  }

  std::string model_path_;
  std::string folder_;
  int threads_;
  int layers_;
  bool plain_;  // only the real run
  bool gives_inputs_;
  llama_model* model_ = nullptr;
  std::unique_ptr<Weights> weights_;
  llama_context* real_ = nullptr;
  llama_context* exact_ = nullptr;
  int position_ = 0;
  Trace trace_;
  Kernels kernels_;
  std::ofstream out_;
  Inputs inputs_{out_};
};

}  // namespace

int main(int count, char** arguments) {
  std::FILE* requests = fdopen(kSocket, "r");
  char first = 0;  // it carries a descriptor that we have no use for
  if (count != 6 || requests == nullptr || read(kSocket, &first, 1) != 1) return 2;
  // If the command is killed outright, a busy engine must not run on alone.
  std::thread([] {
    pollfd hang_up{kSocket, 0, 0};
    while (poll(&hang_up, 1, -1) <= 0) {
    }
    std::_Exit(0);
  }).detach();
  Server server(arguments);
  std::array<char, 16> digits{};
  std::vector<int> numbers;
  while (std::fscanf(requests, " %*[[,]%15[-0-9]", digits.data()) == 1) {
    numbers.push_back(std::stoi(digits.data()));
    const int next = std::fgetc(requests);
    if (next != ']') {
      std::ungetc(next, requests);
      continue;
    }
    std::string reply;
    try {
      reply = server.answer(numbers[0], {numbers.begin() + 1, numbers.end()});
    } catch (const NoRoom& error) {
      reply = R"({"error":{"what":"cannot write a scratch file","where":)" + as_json(error.what()) +
              R"(,"help":"set TMPDIR to a folder with room for its largest weight in fp32"}})";
    } catch (const std::exception& error) {
      reply = R"({"error":{"what":"llama.cpp cannot run the model","note":)" +
              as_json(error.what()) + "}}";
    }
    numbers.clear();
    if (dprintf(kSocket, "%s\n", reply.c_str()) < 0) break;
  }
  std::_Exit(0);
}
