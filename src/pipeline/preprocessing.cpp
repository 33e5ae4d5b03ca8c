#include "pipeline/preprocessing.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "judge/margins.h"
#include "support/lists.h"
#include "support/text.h"

namespace driftline {
namespace {

constexpr std::size_t kChannels = 3;

struct Alteration {
  std::string change;
  std::string summary;
};
using Alterations = std::vector<Alteration>;

// The reference's tensor in the runtime's shape. A runtime may leave out padding at the end.
std::optional<Tensor> fitted_to(Tensor expected, const Tensor& actual) {
  const Shape wanted = squeezed(actual.shape);
  expected = reshaped(expected, squeezed(expected.shape));
  if (expected.shape == wanted) return expected;
  if (expected.shape.size() != wanted.size()) return std::nullopt;
  const std::size_t axis = std::ranges::mismatch(expected.shape, wanted).in2 - wanted.begin();
  if (expected.shape[axis] < wanted[axis]) return std::nullopt;
  const Floats rest(sliced(expected, axis, wanted[axis], expected.shape[axis] - wanted[axis]));
  const Tensor kept = sliced(expected, axis, 0, wanted[axis]);
  const bool padding = std::ranges::all_of(rest, [&](float value) { return value == rest[0]; });
  return padding && kept.shape == wanted ? std::optional(kept) : std::nullopt;
}

// actual = scale * expected + shift, within one channel.
struct Line {
  double scale = 1;
  double shift = 0;
};

struct Outcome {
  Alterations made;
  double plain = HUGE_VAL;   // RMS error, in the reference's units
  double fitted = HUGE_VAL;  // the same, after `lines`
  std::array<Line, kChannels> lines;
};

// The channel of each value, and what the reference makes of no light and of full light there.
struct Channels {
  std::vector<std::uint8_t> of;
  std::array<double, kChannels> black{};
  std::array<double, kChannels> white{};
};

class Comparison {
 public:
  Comparison(Stages& stages, const Tensor& actual, bool picture)
      : stages_(stages), tensor_(actual), actual_(actual), picture_(picture) {
    const Floats expected(own({}));
    const Floats moved(own({{picture ? "brighter" : "dither"}}));
    double error = 0;
    for (std::int64_t i = 0; i < expected.size(); ++i) {
      error += std::pow(moved[i] - expected[i], 2);
      size_ += std::pow(expected[i], 2);
    }
    size_ = std::sqrt(size_ / static_cast<double>(expected.size()));
    floor_ = std::max(std::sqrt(error / static_cast<double>(expected.size())),
                      size_ * std::max(rounding_step(actual.dtype), kFloatMargin * kFloatStep));
    floor_ *= picture ? 1 : kCoarseMargin;
    first_ = attempt({});
    best_ = first_;
  }

  [[nodiscard]] bool agrees() const { return first_.plain <= floor_; }

  // Adds to the changes made so far the one of `options` that helps most, if any clearly does.
  void try_each(const std::vector<Alterations>& options) {
    const Outcome start = best_;
    for (const Alterations& option : options) {
      if (best_.fitted <= floor_ && start.fitted <= floor_) return;
      Alterations made = start.made;
      append(made, option);
      const Outcome outcome = attempt(made);
      const bool simpler = made.size() <= best_.made.size();
      if (outcome.fitted < (simpler ? 1 : 0.8) * best_.fitted) best_ = outcome;
    }
  }

  MediaDifference conclude(const std::string& what) {
    const bool rescaled = best_.plain > floor_ && best_.fitted < best_.plain / 2;
    const double left = rescaled ? best_.fitted : best_.plain;
    MediaDifference found{{.cause = Cause::preprocessing}};
    Finding& fault = found.fault;
    found.named = left <= floor_ || left < kMostLeft * std::min(first_.plain, size_);
    found.slight = first_.plain <= kCoarseMargin * floor_;
    if (std::isfinite(first_.plain)) {
      fault.error = first_.plain / size_;
      fault.floor = floor_ / size_;
      fault.arithmetic = picture_ ? "8-bit" : "16-bit";
    }
    if (!found.named) {
      fault.summary = std::isfinite(first_.plain)
                          ? "the runtime's " + what + " differ from the reference processor's"
                          : fmt::format("the runtime's {} are {}, and the reference's {}", what,
                                        describe(tensor_.shape), describe(own({}).shape));
      fault.explanation = "compare the folder's processor config with the reference's";
      return found;
    }
    std::vector<std::string> summaries;
    for (const Alteration& made : best_.made) summaries.push_back(made.summary);
    if (rescaled) summaries.push_back(describe_lines(fault));
    fault.summary = fmt::format("{}", fmt::join(summaries, "; "));
    fault.proven = left <= floor_;
    fault.proof = fmt::format("with that change, the reference's processor matches to {}",
                              scientific(left / size_));
    return found;
  }

 private:
  Tensor own(const Alterations& made) {
    std::vector<std::string> changes;
    for (const Alteration& one : made) changes.push_back(one.change);
    const TensorMap tensors = stages_.alter(changes);
    if (main_tensor(tensors) == nullptr) throw Error("the reference's processor gives no features");
    return main_tensor(tensors)->second;
  }

  // Pictures of one colour show where each channel lies, however the pixels are cut into patches.
  void find_channels(const Alterations& made) {
    channels_.of.assign(actual_.size(), 0);
    if (!picture_) return;
    const auto solid = [&](const char* colour) {
      Alterations all = made;
      all.push_back({colour});
      return Floats(fitted_to(own(all), tensor_).value_or(tensor_));
    };
    const std::array lit{solid("black"), solid("white"), solid("red"), solid("green")};
    for (std::int64_t i = 0; i < actual_.size(); ++i) {
      const std::uint8_t channel = lit[2][i] != lit[0][i] ? 0 : (lit[3][i] != lit[0][i] ? 1 : 2);
      channels_.of[i] = channel;
      if (lit[1][i] == lit[0][i]) continue;
      channels_.black.at(channel) = lit[0][i];
      channels_.white.at(channel) = lit[1][i];
    }
  }

  // By least squares, on a third of the values.
  [[nodiscard]] std::array<Line, kChannels> fit(const Floats& expected) const {
    std::array<std::array<double, 5>, kChannels> sums{};
    for (std::int64_t i = 0; i < expected.size(); ++i) {
      if ((i / 7) % 3 != 0) continue;
      auto& [count, x, y, xx, xy] = sums.at(channels_.of[i]);
      count += 1;
      x += expected[i];
      y += actual_[i];
      xx += static_cast<double>(expected[i]) * expected[i];
      xy += static_cast<double>(expected[i]) * actual_[i];
    }
    std::array<Line, kChannels> lines;
    for (std::size_t channel = 0; channel < kChannels; ++channel) {
      const auto& [count, x, y, xx, xy] = sums.at(channel);
      const double scale = ((count * xy) - (x * y)) / ((count * xx) - (x * x));
      if (std::isfinite(scale) && scale != 0)
        lines.at(channel) = {scale, (y - (scale * x)) / count};
    }
    return lines;
  }

  Outcome attempt(const Alterations& made) {
    Outcome outcome{made};
    std::optional<Tensor> tensor;
    try {
      tensor = fitted_to(own(made), tensor_);
    } catch (const Error&) {
      if (made.empty()) throw;  // else this processor does not allow the change
    }
    if (!tensor) return outcome;
    const Floats expected(*tensor);
    const auto error_after = [&](const auto& undo) {
      double sum = 0;
      for (std::int64_t i = 0; i < expected.size(); ++i) sum += std::pow(undo(i) - expected[i], 2);
      return std::isnan(sum) ? HUGE_VAL : std::sqrt(sum / static_cast<double>(expected.size()));
    };
    outcome.plain = error_after([&](std::int64_t i) { return actual_[i]; });
    outcome.fitted = outcome.plain;
    if (outcome.plain <= floor_) return outcome;
    if (channels_.of.empty()) find_channels(made);
    outcome.lines = fit(expected);
    outcome.fitted = error_after([&](std::int64_t i) {
      const Line& line = outcome.lines.at(channels_.of[i]);
      return (actual_[i] - line.shift) / line.scale;
    });
    return outcome;
  }

  std::string describe_lines(Finding& fault) const {
    if (!picture_) {
      const auto [scale, shift] = best_.lines[0];
      fault.parameters = {{"factor", {scale}}, {"offset", {shift}}};
      return fmt::format("the features are scaled by {:.4g} and shifted by {:.4g}", scale, shift);
    }
    const auto normalisation = [&](const std::array<Line, kChannels>& lines) {
      std::vector<Parameter> found{{"mean"}, {"deviation"}};
      for (std::size_t c = 0; c < kChannels; ++c) {
        const auto [scale, shift] = lines.at(c);
        const double deviation = 1 / (scale * (channels_.white.at(c) - channels_.black.at(c)));
        const double mean = -((scale * channels_.black.at(c)) + shift) * deviation;
        found[0].values.push_back((std::round(1e3 * mean) / 1e3) + 0.0);
        found[1].values.push_back(deviation);
      }
      return found;
    };
    const auto spelled = [](const std::vector<Parameter>& both) {
      return fmt::format("mean {::.3g} and deviation {::.3g}", both[0].values, both[1].values);
    };
    fault.parameters = normalisation(best_.lines);
    fault.explanation = "the reference has " + spelled(normalisation({}));
    return "pixels are normalised with " + spelled(fault.parameters);
  }

  Stages& stages_;
  Tensor tensor_;
  Floats actual_;
  bool picture_;
  double size_ = 0;  // RMS of the reference's values
  double floor_ = 0;
  Channels channels_;
  Outcome first_;
  Outcome best_;
};

}  // namespace

const std::pair<const std::string, Tensor>* main_tensor(const TensorMap& tensors) {
  const std::pair<const std::string, Tensor>* found = nullptr;
  for (const auto& named : tensors) {
    if (is_float(named.second.dtype) && named.first.find("mask") == std::string::npos &&
        (found == nullptr || named.second.size() > found->second.size()))
      found = &named;
  }
  return found;
}

std::optional<MediaDifference> compare_pixels(Stages& stages, const Tensor& actual) {
  Comparison comparison(stages, actual, true);
  if (comparison.agrees()) return std::nullopt;
  const Alteration order{"bgr", "the channel order is reversed: BGR for RGB"};
  const Alterations framings{
      {"crop", "the picture is cropped to its centre"},
      {"stretch", "the picture is stretched to a square, not cropped or padded"},
      {"pad", "the picture is padded to a square"},
      {"pad-grey", "the picture is padded to a square, with grey"},
      {"pad-white", "the picture is padded to a square, with white"},
      {"pad-corner", "the picture is padded to a square, from its corner"}};
  std::vector<Alterations> options{{order}};
  for (const Alteration& framing : framings) append(options, {{framing}, {order, framing}});
  comparison.try_each(options);
  options.clear();
  for (const std::string method : {"nearest", "bilinear", "bicubic", "lanczos"})
    options.push_back({{method, "the picture is resized by another method: " + method}});
  for (const std::string method : {"nearest", "bilinear", "bicubic"})
    options.push_back(
        {{"aliased:" + method, "the picture is resized without antialiasing: " + method}});
  comparison.try_each(options);
  return comparison.conclude("pixels");
}

std::optional<MediaDifference> compare_sound(Stages& stages, const Tensor& actual) {
  Comparison comparison(stages, actual, false);
  if (comparison.agrees()) return std::nullopt;
  std::vector<Alterations> options{
      {{"rate:0", fmt::format("the sound keeps its own sample rate, not {} Hz", stages.rate())}}};
  for (const int rate : {8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000}) {
    if (rate == stages.rate()) continue;
    options.push_back({{fmt::format("rate:{}", rate),
                        fmt::format("the sound is taken at a sample rate of {} Hz, not {}", rate,
                                    stages.rate())}});
  }
  comparison.try_each(options);
  return comparison.conclude("audio features");
}

}  // namespace driftline
