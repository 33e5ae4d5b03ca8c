// Records a TensorRT engine's debug tensors as a driftline trace. Needs TensorRT 10 or newer, the
// CUDA runtime, and recorder.h beside it. See docs/recording.md.
//
//   driftline::TensorRTListener listener("run.trace");
//   listener.attach(*context);
//   context->enqueueV3(stream);
//   listener.next_step();
#pragma once
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstring>

#include "recorder.h"

namespace driftline {

// Must outlive the contexts that it is attached to.
class TensorRTListener : public nvinfer1::IDebugListener, public Recorder {
 public:
  using Recorder::Recorder;

  // Turns on every tensor that was marked when the engine was built.
  bool attach(nvinfer1::IExecutionContext& context) {
#if NV_TENSORRT_MAJOR > 10 || NV_TENSORRT_MINOR >= 12
    context.setUnfusedTensorsDebugState(true);
#endif
    return context.setDebugListener(this) && context.setAllTensorsDebugState(true);
  }

  // Records the engine's inputs or outputs, which TensorRT does not report. Call it with kINPUT
  // before enqueueV3, and with kOUTPUT after.
  bool add_bindings(const nvinfer1::IExecutionContext& context, nvinfer1::TensorIOMode mode,
                    cudaStream_t stream) {
    const nvinfer1::ICudaEngine& engine = context.getEngine();
    bool stored = true;
    for (std::int32_t i = 0; i < engine.getNbIOTensors(); ++i) {
      const char* name = engine.getIOTensorName(i);
      if (engine.getTensorIOMode(name) != mode) continue;
      stored &= store(context.getTensorAddress(name), engine.getTensorLocation(name),
                      engine.getTensorDataType(name), context.getTensorShape(name), name, stream,
                      mode == nvinfer1::TensorIOMode::kINPUT ? kInput : kOutput);
    }
    return stored;
  }

  bool processDebugTensor(void const* addr, nvinfer1::TensorLocation location,
                          nvinfer1::DataType type, nvinfer1::Dims const& shape, char const* name,
                          cudaStream_t stream) override {
    return store(addr, location, type, shape, name, stream, kIntermediate);
  }

 private:
  // By number, since older headers lack the later names.
  static constexpr std::size_t kInt4 = 9;
  static constexpr std::size_t kFp4 = 10;
  static constexpr std::array<const char*, 12> kTypes{
      "F32", "F16", "I8", "I32", "BOOL", "U8", "F8_E4M3", "BF16", "I64", "I8", "F32", "U8"};

  static std::vector<char> widened(const char* packed, std::size_t count, bool floats) {
    constexpr std::array<float, 8> kMagnitudes{0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    std::vector<char> wide(count * (floats ? sizeof(float) : 1));
    for (std::size_t i = 0; i < count; ++i) {
      const unsigned code = (static_cast<unsigned char>(packed[i / 2]) >> (4 * (i % 2))) & 15U;
      const float value = code < 8 ? kMagnitudes[code] : -kMagnitudes[code - 8];
      if (floats) std::memcpy(&wide[i * sizeof value], &value, sizeof value);
      if (!floats) wide[i] = static_cast<char>(static_cast<int>(code ^ 8U) - 8);
    }
    return wide;
  }

  // No exception may cross into TensorRT.
  bool store(const void* data, nvinfer1::TensorLocation location, nvinfer1::DataType type,
             const nvinfer1::Dims& dims, const char* name, cudaStream_t stream,
             const char* role) noexcept {
    try {
      const auto index = static_cast<std::size_t>(type);
      const bool packed = index == kInt4 || index == kFp4;
      const std::vector<std::int64_t> shape(dims.d, dims.d + (dims.nbDims > 0 ? dims.nbDims : 0));
      std::size_t count = 1;
      for (const std::int64_t size : shape) count *= static_cast<std::size_t>(size > 0 ? size : 0);
      if (count > 0 && data == nullptr) throw std::runtime_error("it has no address");
      std::vector<char> copy;
      if (location == nvinfer1::TensorLocation::kDEVICE) {
        copy.resize(packed ? (count + 1) / 2 : count * element_bytes(kTypes.at(index)));
        cudaError_t status = cudaStreamSynchronize(stream);
        if (status == cudaSuccess)
          status = cudaMemcpy(copy.data(), data, copy.size(), cudaMemcpyDeviceToHost);
        if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
        data = copy.data();
      }
      if (packed) {
        copy = widened(static_cast<const char*>(data), count, index == kFp4);
        data = copy.data();
      }
      add(name, kTypes.at(index), shape, data, role);
      return true;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "driftline: %s was not recorded: %s\n", name, error.what());
      return false;
    }
  }
};

}  // namespace driftline
