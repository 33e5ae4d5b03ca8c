#include "judge/profile.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace driftline {
namespace {

// A sum over fewer elements is too noisy to judge on its own.
constexpr std::int64_t kSmallestPart = 16;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

double worst_part(std::span<const Sums> error, std::span<const Sums> noise, double step,
                  double noise_scale) {
  std::vector<double> floors(error.size());
  for (std::size_t i = 0; i < error.size(); ++i) {
    const double disturbed = i < noise.size() ? noise[i].error * noise_scale * noise_scale : 0;
    floors[i] = std::max(error[i].reference * step * step, disturbed);
  }
  std::vector<double> nonzero = floors;
  std::erase(nonzero, 0.0);
  double median = 0;
  if (!nonzero.empty()) {
    const auto middle = nonzero.begin() + (std::ssize(nonzero) / 2);
    std::ranges::nth_element(nonzero, middle);
    median = *middle;
  }
  double worst = 0;
  for (std::size_t i = 0; i < error.size(); ++i) {
    if (error[i].error > 0) worst = std::max(worst, error[i].error / std::max(floors[i], median));
  }
  return std::sqrt(worst);
}

// The stride between tokens; 0 if the shape has no batch and token axes.
std::int64_t token_stride(const Shape& shape, std::int64_t rows, std::int64_t tokens) {
  if (shape.empty() || shape[0] == 0) return 0;
  const Shape strides = row_major_strides(shape);
  if (shape[0] == rows * tokens && shape.size() > 1) return strides[0];
  if (shape[0] % rows != 0) return 0;
  if (shape.size() == 4 && shape[2] == tokens) return strides[2];  // [rows, heads, tokens, ...]
  // The last of four axes is keys, whose padding is the mask's business.
  for (std::size_t axis = 1; axis < std::min<std::size_t>(shape.size(), 3); ++axis) {
    if (shape[axis] == tokens) return strides[axis];
  }
  return 0;
}

}  // namespace

double Profile::error() const {
  if (disagreeing > 0) return kInfinity;
  return whole.error == 0 ? 0 : std::sqrt(whole.error / whole.reference);
}

Profile profile_error(const Tensor& reference, const Tensor& candidate, const Ignored& ignored) {
  const Floats ours(reference);
  const Floats theirs(candidate);
  Profile profile;
  if (ours.size() == 0) return profile;
  const std::int64_t width = reference.shape.empty() ? 1 : reference.shape.back();
  const std::int64_t height = ours.size() / width;
  const std::int64_t joined = (kSmallestPart + width - 1) / width;
  profile.rows.resize(std::max<std::int64_t>(height / joined, 1));
  profile.columns.resize(width);
  const float fill = ignored.masked ? kMaskFill : -std::numeric_limits<float>::infinity();
  for (std::int64_t row = 0; row < height; ++row) {
    const float* a = ours.begin() + (row * width);
    const float* b = theirs.begin() + (row * width);
    const std::uint8_t* padded = ignored.padded.empty() ? nullptr : &ignored.padded[row * width];
    Sums sums;
    for (std::int64_t column = 0; column < width; ++column) {
      if ((a[column] <= fill && b[column] <= fill) || (padded != nullptr && padded[column] != 0))
        continue;
      const double own = a[column];
      const double difference = b[column] - own;
      if (!std::isfinite(difference)) [[unlikely]] {
        const bool same =
            a[column] == b[column] || (std::isnan(a[column]) && std::isnan(b[column]));
        profile.disagreeing += same ? 0 : 1;
        continue;
      }
      // Masked here and not there: as wrong as can be, whatever the fill.
      if (a[column] <= fill || b[column] <= fill) [[unlikely]] {
        if (std::abs(difference) > -kMaskFill / 2) ++profile.disagreeing;
        continue;
      }
      sums.error += difference * difference;
      sums.reference += own * own;
      profile.columns[column].error += difference * difference;
      profile.columns[column].reference += own * own;
    }
    for (Sums* total :
         {&profile.whole, &profile.rows[std::min(row / joined, std::ssize(profile.rows) - 1)]}) {
      total->error += sums.error;
      total->reference += sums.reference;
    }
  }
  if (height < kSmallestPart) profile.columns.clear();
  return profile;
}

double worst_ratio(const Profile& error, double step, const Profile* noise, double noise_scale) {
  if (error.disagreeing > 0) return kInfinity;
  const Profile none;
  const Profile& disturbed = noise != nullptr ? *noise : none;
  return std::max({worst_part({&error.whole, 1}, {&disturbed.whole, 1}, step, noise_scale),
                   worst_part(error.rows, disturbed.rows, step, noise_scale),
                   worst_part(error.columns, disturbed.columns, step, noise_scale)});
}

std::vector<std::uint8_t> padded_entries(const Shape& shape, std::span<const Tensor> masks) {
  for (const Tensor& tensor : masks) {
    const Floats mask(tensor);
    if (std::ranges::find(mask, 0.0F) == mask.end()) continue;
    const std::int64_t tokens = tensor.shape[1];
    const std::int64_t stride = token_stride(shape, tensor.shape[0], tokens);
    if (stride == 0) continue;
    std::vector<std::uint8_t> padded(element_count(shape));
    const std::int64_t per_row = std::ssize(padded) / tensor.shape[0];
    for (std::int64_t start = 0; start < std::ssize(padded); start += stride) {
      if (mask[(start / per_row * tokens) + (start / stride % tokens)] == 0)
        std::fill_n(padded.begin() + start, stride, 1);
    }
    return padded;
  }
  return {};
}

}  // namespace driftline
