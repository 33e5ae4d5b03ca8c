// A reference that needs no PyTorch: blocks of `x + down(relu(up(x)))`, replayed in C++.
#pragma once

#include <algorithm>
#include <random>

#include "reference/reference.h"

namespace driftline {

class ToyReference final : public Reference {
 public:
  static constexpr std::int64_t kRows = 24;
  static constexpr std::int64_t kWidth = 32;

  ToyReference(Arena& arena, int blocks) : Reference(arena, {}) {
    ValueId x = store(Value::Kind::input, "x", {kRows, kWidth}, 1);
    for (int block = 0; block < blocks; ++block) {
      const std::string name = "blocks." + std::to_string(block);
      const ValueId up = linear(name + ".up", x);
      const ValueId down = linear(name + ".down", add(name + ".act", "relu", {{"self", up}}));
      x = add(name, "add", {{"self", x}, {"other", down}});
    }
    graph().outputs = {{"y", x}};
    graph().analyse({x});
  }

  // Every value of a run in which `edit` may change each result before later operations read it.
  std::map<ValueId, Tensor> all_values(
      const std::function<void(const Operation&, std::vector<float>&)>& edit) {
    std::map<ValueId, Tensor> values = stored_;
    for (const Operation& operation : graph().operations) {
      std::vector<float> result =
          compute(operation, [&](ValueId id) { return Floats(values.at(id)).copy(); });
      edit(operation, result);
      values[operation.outputs[0]] = make_tensor({kRows, kWidth}, result);
    }
    return values;
  }

  std::vector<Tensor> run(const std::vector<Step>& steps, const std::map<ValueId, Tensor>& feeds,
                          const std::vector<ValueId>& wants, int seed) override {
    std::map<ValueId, Tensor> values = feeds;
    values.insert(stored_.begin(), stored_.end());
    std::mt19937 random(seed);
    const auto disturbed = [&](std::vector<float> numbers, double noise) {
      std::uniform_real_distribution<double> share(-noise, noise);
      for (float& number : numbers) number *= static_cast<float>(1 + share(random));
      return numbers;
    };
    for (const Step& step : steps) {
      const std::map<ValueId, double> noise(step.input_noise.begin(), step.input_noise.end());
      const Operation& operation = graph().operations[step.operation];
      std::vector<float> result = compute(operation, [&](ValueId id) {
        return disturbed(Floats(values.at(id)).copy(), noise.contains(id) ? noise.at(id) : 0);
      });
      for (const Shift& shift : step.shifts)
        std::ranges::transform(result, Floats(shift.tensor), result.begin(), std::plus<>());
      values.try_emplace(operation.outputs[0],
                         make_tensor({kRows, kWidth}, disturbed(result, step.relative_noise)));
    }
    std::vector<Tensor> found;
    for (const ValueId id : wants) found.push_back(values.at(id));
    return found;
  }

 private:
  static std::vector<float> compute(const Operation& operation,
                                    const std::function<std::vector<float>(ValueId)>& read) {
    std::vector<float> result = read(operation.inputs[0]);
    if (operation.is({"relu"})) {
      for (float& number : result) number = std::max(number, 0.0F);
      return result;
    }
    const std::vector<float> other = read(operation.inputs[1]);
    if (operation.is({"add"})) {
      std::ranges::transform(result, other, result.begin(), std::plus<>());
      return result;
    }
    std::vector<float> product(result.size());
    for (std::int64_t i = 0; i < std::ssize(product); ++i) {
      for (std::int64_t k = 0; k < kWidth; ++k)
        product[i] += result[(i / kWidth * kWidth) + k] * other[(i % kWidth * kWidth) + k];
    }
    return product;
  }

  ValueId store(Value::Kind kind, const std::string& name, const Shape& shape, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<float> numbers(element_count(shape));
    for (float& number : numbers) number = normal(weights_);
    const auto id = static_cast<ValueId>(graph().values.size());
    graph().values.push_back({kind, name, DType::f32, shape});
    stored_[id] = make_tensor(shape, numbers);
    return id;
  }

  ValueId add(const std::string& module, const std::string& name,
              const std::vector<std::pair<std::string, ValueId>>& arguments) {
    const auto id = static_cast<ValueId>(graph().values.size());
    graph().values.push_back({.shape = {kRows, kWidth}, .leaves = {module}});
    Operation operation{.name = name, .outputs = {id}, .module = module};
    for (const auto& [argument, value] : arguments) {
      operation.arguments[argument].values = {value};
      operation.inputs.push_back(value);
    }
    graph().operations.push_back(operation);
    return id;
  }

  ValueId linear(const std::string& module, ValueId input) {
    const ValueId weight = store(Value::Kind::weight, module + ".weight", {kWidth, kWidth}, 0.2F);
    return add(module, "linear", {{"input", input}, {"weight", weight}});
  }

  std::mt19937 weights_{0};
  std::map<ValueId, Tensor> stored_;
};

}  // namespace driftline
