// driftline capture MODEL -o TRACE
#include "capture/capture.h"

#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "cli/options.h"
#include "cli/output.h"
#include "support/files.h"
#include "support/text.h"

namespace driftline {

Command capture_command() {
  const auto request = std::make_shared<CaptureRequest>();
  Command command{
      "capture",
      "Run a model and store its tensors as a trace",
      "  driftline capture distilbert/distilgpt2 --prompt \"Hello\" -o reference.trace\n"
      "  driftline capture model.onnx --inputs reference.trace -o port.trace\n"
      "  driftline compare reference.trace port.trace",
      {{"MODEL", &request->model.name, "",
        "A Hugging Face id or folder, file.py:function, or an ONNX or GGUF file"},
       {"-o,--output", &request->output, "TRACE", "The folder to write", true},
       {"--reference", &request->preprocessor, "REFERENCE",
        "For such a file: the model whose tokenizer or processor makes its inputs"}}};
  add_model_options(command.options, request->model, request->inputs, request->engine);
  command.options.push_back(llama_cpp_option(&request->llama_cpp));
  command.inputs = [request] {
    return files_read({request->model.name, request->preprocessor}, request->inputs);
  };
  command.run = [request, inputs = command.inputs](const CommonOptions& common) {
    CaptureRequest full = *request;
    finish_engine_options(full.engine, common);
    require_writable(full.output, inputs());
    const auto [tensors, bytes] = capture(full);
    print(printable(fmt::format("wrote {} ({}) to {}", counted(tensors, "tensor"), byte_size(bytes),
                                full.output.string())) +
              "\n",
          common);
    write_result("capture",
                 {{"trace", full.output.string()}, {"tensors", tensors}, {"bytes", bytes}}, common);
    return 0;
  };
  return command;
}

}  // namespace driftline
