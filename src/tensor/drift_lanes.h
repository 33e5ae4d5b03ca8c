// The vector loop of measure_drift, written once with the compiler's vector types.
//
// Lanes are doubles: differences and squares of f32 and narrower types can then neither overflow
// nor vanish, and memory, not arithmetic, still sets the pace. An instruction set supplies:
//
//   using Vector = ...;                                 // of doubles
//   template <DType Type> static Vector load(const std::byte*);
//   static Vector min(Vector, Vector), max(Vector, Vector), abs(Vector);
//
// It must be declared in an anonymous namespace, and nothing here may call an inline function of
// the standard library: the linker could keep a copy built for instructions the processor lacks.
#pragma once
#include "tensor/drift_kernel.h"

namespace driftline {

template <typename Isa>
class LaneSums {
 public:
  static Sums<double> sum(const Block& block, bool guarded) {
    return with_type(block.reference.dtype, [&]<DType Reference>() {
      return with_type(block.candidate.dtype, [&]<DType Candidate>() {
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

  template <typename Function>
  static Sums<double> with_type(DType dtype, const Function& function) {
    if (dtype == DType::f32) return function.template operator()<DType::f32>();
    if (dtype == DType::f16) return function.template operator()<DType::f16>();
    if (dtype == DType::bf16) return function.template operator()<DType::bf16>();
    return function.template operator()<DType::f64>();
  }

  template <DType Type>
  static Vector load(Run run, std::int64_t index) {
    constexpr std::int64_t kWide = Type == DType::f64 ? 8 : 4;
    constexpr std::int64_t kBytes = Type == DType::f16 || Type == DType::bf16 ? 2 : kWide;
    const std::byte* from = run.data + (index * kBytes);
    __builtin_prefetch(from + kPrefetchBytes);
    return Isa::template load<Type>(from);
  }

  template <DType Reference, DType Candidate, bool Guarded>
  static Sums<double> sum_as(const Block& block) {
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
    Sums<double> sums{0, 0, 0, 0, 0, kInfinity, -kInfinity, 0, 0, 0};
    for (int lane = 0; lane < kLanes; ++lane) {
      sums.reference_squares += reference_squares[lane];
      sums.candidate_squares += candidate_squares[lane];
      sums.error_squares += error_squares[lane];
      sums.dot += dot[lane];
      sums.max_abs = __builtin_fmax(sums.max_abs, max_abs[lane]);
      sums.reference_min = __builtin_fmin(sums.reference_min, low[lane]);
      sums.reference_max = __builtin_fmax(sums.reference_max, high[lane]);
      sums.nonfinite += nonfinite[lane];
      sums.disagreeing += disagreeing[lane];
      sums.unequal += unequal[lane];
    }
    return sums;
  }
};

}  // namespace driftline
