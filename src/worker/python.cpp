#include "worker/python.h"

#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "driftline/program.h"
#include "support/memory.h"

namespace driftline {
namespace {

// Idle PyTorch threads must soon sleep: the engine needs those cores. Large tensors stay off the
// heap, where the recorder's small objects would pin their space. Huge pages spare most page
// faults, but hold more memory.
std::vector<std::string> python_environment() {
  return {"OMP_WAIT_POLICY=PASSIVE",
          "GOMP_SPINCOUNT=2000",
          memory_limit() > 0 ? "MALLOC_MMAP_THRESHOLD_=200000" : "MALLOC_MMAP_THRESHOLD_=4000000",
          "MALLOC_TRIM_THRESHOLD_=32000000",
          "PYTHONWARNINGS=ignore",
          "HF_HUB_DISABLE_TELEMETRY=1",
          memory_limit() > 0 ? "GLIBC_TUNABLES=" : "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"};
}

}  // namespace

// pip puts a launcher beside the binary. Starting Python first would slow every command.
std::string python_program() {
  if (const char* named = std::getenv("DRIFTLINE_PYTHON")) return named;
  const auto launcher = program_path().replace_filename("driftline-python");
  std::error_code ignored;
  const bool there = launcher.is_absolute() && std::filesystem::exists(launcher, ignored);
  return there ? launcher.string() : "python3";
}

// Unlike -m, this keeps the working folder off the path, so a downloaded model's files cannot stand
// in for a library.
std::vector<std::string> python_command(const std::string& package) {
  return {python_program(), "-c",
          "import sys; sys.path = [p for p in sys.path if p]; import " + package + ".__main__"};
}

std::unique_ptr<Worker> start_python(Arena& arena) {
  try {
    return std::make_unique<Worker>(arena, python_command("driftline.reference"),
                                    python_environment());
  } catch (Error& error) {
    throw std::move(error).help(kPythonHelp);
  }
}

std::unique_ptr<Worker> start_other_python(Arena& arena, const std::string& program,
                                           const std::filesystem::path& folder) {
  const std::string script =
      "import sys; sys.path = [sys.argv.pop(), *filter(None, sys.path)]; "
      "import driftline.reference.__main__";
  try {
    return std::make_unique<Worker>(arena, std::vector<std::string>{program, "-c", script, folder},
                                    python_environment());
  } catch (Error& error) {
    throw std::move(error).help("give --engine-python the `python` of the engine's environment");
  }
}

TensorMap collect_named(Worker& worker, const Json& reply) {
  TensorMap tensors;
  auto name = reply.at("names").begin();
  for (const auto& tensor : worker.collect(reply.at("tensors"))) {
    if (tensor) tensors[*name] = *tensor;
    ++name;
  }
  return tensors;
}

}  // namespace driftline
