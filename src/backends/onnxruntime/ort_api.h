// What the files of ONNX Runtime's worker share. Nothing else includes the engine's header.
#pragma once
#include <onnxruntime_c_api.h>

#include <memory>
#include <string>
#include <vector>

#include "engine/provider.h"
#include "support/json.h"

namespace driftline {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// Throws Error with the status's message, if there is one.
void require_ok(const OrtApi& api, OrtStatus* status,
                const std::string& what = "ONNX Runtime refused a request");

// The provider that a worker's sessions use.
class LoadedProvider {
 public:
  // `release` is the 24 of 1.24. Throws Error if the installation has no such provider.
  LoadedProvider(const OrtApi& api, OrtEnv* environment, int release, Provider wanted);

  // As the engine spells it.
  [[nodiscard]] const std::string& name() const { return name_; }

  void add_to(OrtSessionOptions* options) const;

  // Each node's name, operator, domain and provider; null if the release cannot tell.
  [[nodiscard]] Json assignments(const OrtSession* session) const;

 private:
  [[nodiscard]] std::vector<std::string> built_in() const;
  void load_plugin();
  void require(OrtStatus* status) const;

  const OrtApi& api_;
  OrtEnv* environment_;
  int release_;
  Provider wanted_;
  std::string name_;
  const OrtEpDevice* device_ = nullptr;  // of a plugin
};

}  // namespace driftline
