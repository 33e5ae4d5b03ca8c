// driftline capture MODEL -o TRACE
#include "capture/capture.h"

#include <fmt/format.h>

#include <memory>
#include <nlohmann/json.hpp>

#include "cli/model_options.h"
#include "report/json_report.h"
#include "support/files.h"
#include "support/text.h"

namespace driftline {

Command capture_command() {
  struct Arguments {
    CaptureRequest request;
    std::string output;
  };
  const auto arguments = std::make_shared<Arguments>();
  CaptureRequest& request = arguments->request;
  Command command{
      "capture",
      "Run a model and store its tensors as a trace",
      "  driftline capture distilbert/distilgpt2 --prompt \"Hello\" -o reference.trace\n"
      "  driftline capture model.onnx --inputs reference.trace -o port.trace\n"
      "  driftline compare reference.trace port.trace",
      {{"MODEL", &request.model.name, "",
        "A Hugging Face id or folder, file.py:function, or an ONNX or GGUF file"},
       {"-o,--output", &arguments->output, "TRACE", "The folder to write", true},
       {"--reference", &request.preprocessor, "REFERENCE",
        "For such a file: the model whose tokenizer or processor makes its inputs"}}};
  add_model_options(command.options, request.model, request.inputs, request.engine);
  command.options.push_back(llama_cpp_option(request.llama_cpp));
  command.inputs = [arguments] {
    return files_read({arguments->request.model.name, arguments->request.preprocessor},
                      arguments->request.inputs);
  };
  command.run = [arguments, inputs = command.inputs](const CommonOptions& common) {
    CaptureRequest full = arguments->request;
    full.output = arguments->output;
    finish_engine_options(full.engine, common);
    require_writable(full.output, inputs());
    const auto [tensors, bytes] = capture(full);
    print(printable(fmt::format("wrote {} ({}) to {}", counted(tensors, "tensor"), byte_size(bytes),
                                arguments->output)) +
              "\n",
          common);
    if (!common.json.empty()) {
      write_json(common.json, {{"schema", kJsonSchema},
                               {"command", "capture"},
                               {"trace", arguments->output},
                               {"tensors", tensors},
                               {"bytes", bytes}});
    }
    return 0;
  };
  return command;
}

}  // namespace driftline
