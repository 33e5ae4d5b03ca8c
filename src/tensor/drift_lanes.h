// The vector loop of measure_drift, written once with the compiler's vector types.
//
// Lanes are doubles: differences and squares of f32 and narrower types can then neither overflow
// nor vanish, and memory, not arithmetic, still sets the pace. Two 16-bit tensors bring twice the
// elements in each byte, so they first try lanes of floats. An instruction set supplies:
//
//   using Vector = ...;                                 // of doubles
//   template <DType Type> static Vector load(const std::byte*);
//   using Narrow = ...;                                 // of floats
//   template <DType Type> static Narrow load_narrow(const std::byte*);  // f16 and bf16
//   min(a, b), max(a, b) and abs(a), for both
//
// It must be declared in an anonymous namespace, and nothing here may call an inline function of
// the standard library: the linker could keep a copy built for instructions the processor lacks.
#pragma once
#include "tensor/drift_kernel.h"

namespace driftline {

template <typename Isa>
class LaneSums {
 public:
  static KernelSums<double> sum(const Block& block, bool guarded) {
    return with_type(block.reference.dtype, [&]<DType Reference>() {
      return with_type(block.candidate.dtype, [&]<DType Candidate>() {
        if constexpr (is_half(Reference) && is_half(Candidate)) {
          KernelSums<double> sums{};
          if (!guarded && sum_halves<Reference, Candidate>(block, sums)) return sums;
        }
        return guarded ? sum_as<Reference, Candidate, true>(block)
                       : sum_as<Reference, Candidate, false>(block);
      });
    });
  }

 private:
  using Vector = Isa::Vector;
  using Mask = decltype(Vector{} < Vector{});  // -1 in each lane where true

  static constexpr std::int64_t kLanes = sizeof(Vector) / sizeof(double);
  static constexpr double kInfinity = __builtin_inf();
  // Hardware prefetchers stop at page boundaries; this distance carries the stream across them.
  static constexpr std::int64_t kPrefetchBytes = 2048;

  static constexpr bool is_half(DType dtype) { return dtype == DType::f16 || dtype == DType::bf16; }
  static double lesser(double a, double b) { return a < b ? a : b; }
  static double greater(double a, double b) { return a > b ? a : b; }

  template <typename Function>
  static KernelSums<double> with_type(DType dtype, const Function& function) {
    if (dtype == DType::f32) return function.template operator()<DType::f32>();
    if (dtype == DType::f16) return function.template operator()<DType::f16>();
    if (dtype == DType::bf16) return function.template operator()<DType::bf16>();
    return function.template operator()<DType::f64>();
  }

  template <DType Type>
  static Vector load(KernelRun run, std::int64_t index) {
    constexpr std::int64_t kWide = Type == DType::f64 ? 8 : 4;
    constexpr std::int64_t kBytes = is_half(Type) ? 2 : kWide;
    const std::byte* from = run.data + (index * kBytes);
    __builtin_prefetch(from + kPrefetchBytes);
    return Isa::template load<Type>(from);
  }

  // Sums to about six digits. The candidate's squares and the dot product are derived from the
  // error, so that a small angle keeps those digits. False, and `sums` is void, if the sides are
  // too far apart for that or a sum leaves the range of floats.
  template <DType Reference, DType Candidate>
  static bool sum_halves(const Block& block, KernelSums<double>& sums) {
    using Narrow = Isa::Narrow;
    constexpr double kSmallestSafe = 1e-28;
    Narrow reference_squares{};
    Narrow error_squares{};
    Narrow error_dot{};
    Narrow max_abs{};
    Narrow low = Narrow{} + __builtin_inff();
    Narrow high = -low;
    decltype(Narrow{} < Narrow{}) unequal{};
    for (std::int64_t offset = 0; offset < 2 * block.count; offset += 4 * kLanes) {
      __builtin_prefetch(block.reference.data + offset + kPrefetchBytes);
      __builtin_prefetch(block.candidate.data + offset + kPrefetchBytes);
      const Narrow r = Isa::template load_narrow<Reference>(block.reference.data + offset);
      const Narrow c = Isa::template load_narrow<Candidate>(block.candidate.data + offset);
      const Narrow error = c - r;
      reference_squares += r * r;
      error_squares += error * error;
      error_dot += r * error;
      max_abs = Isa::max(max_abs, Isa::abs(error));
      low = Isa::min(low, r);
      high = Isa::max(high, r);
      unequal -= r != c;
    }
    sums = {0, 0, 0, 0, 0, kInfinity, -kInfinity, 0, 0, 0};
    double along = 0;
    for (int lane = 0; lane < 2 * kLanes; ++lane) {
      sums.reference_squares += reference_squares[lane];
      sums.error_squares += error_squares[lane];
      along += error_dot[lane];
      sums.max_abs = greater(sums.max_abs, max_abs[lane]);
      sums.reference_min = lesser(sums.reference_min, low[lane]);
      sums.reference_max = greater(sums.reference_max, high[lane]);
      sums.unequal += unequal[lane];
    }
    sums.dot = sums.reference_squares + along;
    sums.candidate_squares = sums.dot + along + sums.error_squares;
    return sums.reference_squares > kSmallestSafe && sums.reference_squares < kInfinity &&
           sums.error_squares < sums.reference_squares / 4 &&
           (sums.unequal == 0 || sums.error_squares > kSmallestSafe);
  }

  template <DType Reference, DType Candidate, bool Guarded>
  static KernelSums<double> sum_as(const Block& block) {
    const Vector zero{};
    const Vector infinity = zero + kInfinity;
    const Vector fill = zero + block.fill;
    Vector reference_squares{};
    Vector candidate_squares{};
    Vector error_squares{};
    Vector dot{};
    Vector max_abs{};
    Vector low = infinity;
    Vector high = -infinity;
    Mask nonfinite{};
    Mask disagreeing{};
    Mask unequal{};
    for (std::int64_t i = 0; i < block.count; i += kLanes) {
      Vector r = load<Reference>(block.reference, i);
      Vector c = load<Candidate>(block.candidate, i);
      if constexpr (Guarded) {
        const Mask unmasked = ~((r <= fill) & (c <= fill));
        const Mask finite = (Isa::abs(r) < infinity) & (Isa::abs(c) < infinity);
        const Mask both_nan = ~((r <= infinity) | (c <= infinity));
        nonfinite -= unmasked & ~finite;
        disagreeing -= unmasked & ~(finite | both_nan | (r == c));
        const Mask counted = unmasked & finite;
        low = Isa::min(low, counted ? r : infinity);
        high = Isa::max(high, counted ? r : -infinity);
        r = counted ? r : zero;
        c = counted ? c : zero;
      } else {
        low = Isa::min(low, r);
        high = Isa::max(high, r);
      }
      const Vector error = c - r;
      reference_squares += r * r;
      candidate_squares += c * c;
      error_squares += error * error;
      dot += r * c;
      max_abs = Isa::max(max_abs, Isa::abs(error));
      unequal -= r != c;
    }
    KernelSums<double> sums{0, 0, 0, 0, 0, kInfinity, -kInfinity, 0, 0, 0};
    for (int lane = 0; lane < kLanes; ++lane) {
      sums.reference_squares += reference_squares[lane];
      sums.candidate_squares += candidate_squares[lane];
      sums.error_squares += error_squares[lane];
      sums.dot += dot[lane];
      sums.max_abs = greater(sums.max_abs, max_abs[lane]);
      sums.reference_min = lesser(sums.reference_min, low[lane]);
      sums.reference_max = greater(sums.reference_max, high[lane]);
      sums.nonfinite += nonfinite[lane];
      sums.disagreeing += disagreeing[lane];
      sums.unequal += unequal[lane];
    }
    return sums;
  }
};

}  // namespace driftline
