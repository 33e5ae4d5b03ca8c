// Every number that a verdict or an alignment depends on, each with its reason.
//
// A *floor* is the error that rounding alone explains; it is measured for each tensor. A *margin*
// is how many floors an error must pass to count. Errors are relative L2 unless a comment says
// more.
#pragma once

#include <cstdint>

namespace driftline {

// ---- Formats

inline constexpr double kFloatStep = 0x1p-24;  // one fp32 rounding
inline constexpr double kLargestHalf = 65504;
inline constexpr double kPrintedStep = 5e-6;  // of a number that is printed with six digits
// Attention masks are filled with anything from -1e4 down, and no real score is below half of that.
inline constexpr float kMaskFill = -5e3F;

// ---- Floors

// Noise as small as fp32's step would be rounded away, so it is applied this large, 128 times that,
// and its effect is scaled down.
inline constexpr double kSmallestNoise = 0x1p-17;
// Half a step of FP8's three mantissa bits, and of FP4's one bit less what its block scales save.
inline constexpr double kFp8Noise = 0x1p-4;
inline constexpr double kFp4Noise = 0.2;
// One step of an 8-bit quantizer over a tensor without outliers; with a few, the second.
inline constexpr double kQuantizedStep = 0x1p-7;
inline constexpr double kUnknownQuantizer = 0.05;
// A device's fp32 exponentials, roots and divisions may be 16 steps off, by their specifications.
inline constexpr double kProviderStep = 0x1p-20;
// The steps that another order of summing costs in a matmul whose length is not known.
inline constexpr double kMatmulGain = 4;
// A scalar under this is an epsilon: too small a part of its sum for its rounding to matter.
inline constexpr double kLargestEpsilon = 2e-3;
// No measured floor is this high, so a larger error is a fault without a noisy replay.
inline constexpr double kAboveAnyFloor = 0.25;

// On one value, a sample of noise is under a tenth of its usual size one time in twelve. So the
// floor of fewer values than the first is the largest of several samples.
inline constexpr std::int64_t kFewValues = 8;
inline constexpr int kSamplesOfFew = 5;
// This share of the noise moves a result far less, unless an operation jumps at any noise.
inline constexpr double kLesserNoise = 1.0 / 16;

// ---- Margins

// fp32 kernels add error that the noise does not model, such as other polynomials and sum orders.
inline constexpr double kFloatMargin = 16;
// A coarser step swamps those, and leaves only the chance in one sample of noise.
inline constexpr double kCoarseMargin = 4;
// A recording's floor is the larger of two samples, and so needs less room. One row or column of it
// is a smaller sample than the whole, and needs the second factor more.
inline constexpr double kRecordedMargin = 3;
inline constexpr double kPartOverWhole = 2.5;
// A provider's fused run rounds fewer values than an exposed one, but keeps fewer of them in fp32.
inline constexpr double kFusedMargin = 2 * kCoarseMargin;
// Over the rounding that a weight needs. Seven-bit ranges double that, and GPTQ moves single
// weights further so that the layer's output moves less. A checkpoint's need is known less exactly.
inline constexpr double kQuantizerMargin = 2.75;
inline constexpr double kCheckpointMargin = 3;
// Calibration data never has quite the range of other data, so an activation's step may be this
// many times what it needs. That still leaves 8 bits over 20 levels.
inline constexpr double kActivationStepMargin = 12;
// A later pass is judged in full once a row is this many times worse than the worst of a sound
// pass, taken to be at least the second. It only costs time, so it sits well under kFloatMargin.
inline constexpr double kTrigger = 4;
inline constexpr double kLeastRounding = 8 * kFloatStep;
// In a long prompt, a few rows magnify rounding a hundred times. One more run of the reference with
// this noise shows which, for less than a replay costs. It excuses no error above the second.
inline constexpr double kProductNoise = 0x1p-20;
inline constexpr double kMostMagnified = 1e-3;

// A server's floor is the larger of two samples, each of the whole model's rounding, and of
// operands as well as results. Real servers measure at under half of it. One position is a small
// sample, and some amplify rounding far more than others, so it needs the second factor more.
inline constexpr double kServerMargin = 1.5;
inline constexpr double kPositionOverWhole = 5;
// Rounding grows slowly with the length. A gap that rises this many times at one place is not that.
inline constexpr double kServerJump = 8;

// ---- Faults and doubts

// An output that is this wrong cannot be told from a fault that was missed, in any precision.
inline constexpr double kHalfWrong = 0.5;
// Nor can this in fp32, where it is 170,000 steps. The second is plainly wrong within one provider.
inline constexpr double kMostFloatError = 0.01;
inline constexpr double kPlainlyWrong = 1e-3;
// A kernel is merely less exact if its unexplained error is under the first, a half of fp16's
// rounding, and moves the outputs by under the second: 1,024 fp32 steps, as deep models gather.
inline constexpr double kLessExact = 0x1p-12;
inline constexpr double kRoundingEffect = 0x1p-14;
// A faithful port with less top-1 agreement passes, but says so in its first line.
inline constexpr double kCollapsedAgreement = 0.5;
// With no proven cause, an error must pass this many margins in a recording, whose floors are
// samples; and the second many in a graph, if a later point agrees again.
inline constexpr double kClearFault = 2;
inline constexpr double kFaintExcess = 4;
// What 4-bit weights and inputs leave of one matmul. A recording may have had them, undeclared.
inline constexpr double kCoarsestWeights = 0.35;
// Within this share of its margin, a tensor shows that its inputs were right after all.
inline constexpr double kCleared = 0.5;
// A router's choice may flip if the gap between two scores is under this many times their noise.
inline constexpr double kNearTie = 6;
// Writing a cache row again with the same result, by another kernel, moves it by less.
inline constexpr double kRewritten = 0.05;
// Calibration clips outliers on purpose. It is a fault if a tenth of the values is clipped with
// this error, or if the range is an eighth of what they need and they are half wrong.
inline constexpr double kBulk = 0.1;
inline constexpr double kBulkError = 0.2;
inline constexpr double kSmallRange = 0.125;
// Taking out a factor that is this share of a weight's error lowers that by under 1%: it is
// clipping.
inline constexpr double kClippingShare = 0.125;
// An integer bias takes its step from two other scales, but over this share of its range is too
// much.
inline constexpr double kCoarsestBias = 0.05;
// A checkpoint may store any weight in bf16, which leaves under this. A common factor that is
// further from 1 than the second is no smoothing.
inline constexpr double kPlainWeightError = 0.01;
inline constexpr double kOneFactor = 0.25;

// ---- Proof

// A hypothesis holds in a recording within this share of the margin, since many are tried there.
inline constexpr double kProofShare = 0.6;
// It also holds if it leaves this share of the error, near the floor, and has no noise of its own.
inline constexpr double kNearlyAll = 0.01;
// A rival that leaves this many times the error has failed, even within the margin.
inline constexpr double kRivalFails = 2;
// A fitted value does as well as another, or as none, if it leaves under this many times as much.
inline constexpr double kAsWell = 1.2;
// One rank, step or reading is the wrong one if its error is this many times another's.
inline constexpr double kWorseGroup = 4;
// A row with this many times the median row's squares is a sink token, whose rounding drowns the
// rest.
inline constexpr double kOutlierRow = 100;
// Turning off an optimiser pass cures a fault if this share of the difference remains.
inline constexpr double kCured = 0.05;
// A change to preprocessing is named without proof if it leaves this share of the error.
inline constexpr double kMostLeft = 1.0 / 3;

// ---- Alignment. Unrelated tensors of one size are about 1.4 apart.

inline constexpr double kCloseMatch = 0.05;   // worth judging: above any fp32 or fp16 floor
inline constexpr double kUnmistakable = 0.1;  // that tensor, whatever its name
inline constexpr double kResembles = 0.3;     // that tensor, in 4 bits or after a slight fault
inline constexpr double kRankedByValue =
    0.5;                                   // above it, position in the graph is the better guide
inline constexpr double kUnrelated = 0.7;  // halfway to chance; above it, distance says nothing
// The score over which two weights look alike, on samples too few for chance to stay under a half.
inline constexpr double kAlikeWeights = 0.55;
// A slight fault may shrink this many times before the next matched tensor. What shrinks more is a
// rewrite, such as a bias that a softmax removes.
inline constexpr double kMostDilution = 200;
// A stand-in tensor that leaves under this share of an error has found one of several faults,
// unless it leaves over the second: any small tensor would leave about 1.
inline constexpr double kPartialCure = 0.85;
inline constexpr double kNoCure = 0.6;
// Tensors of fewer values may agree by chance. On fewer than the second, any stand-in may lessen an
// error by chance.
inline constexpr std::int64_t kTellingValues = 16;
inline constexpr std::int64_t kFewestValues = 4;

// ---- `compare`, which has no floors to measure. docs/compare.md derives these.

inline constexpr double kGrowth = 3;     // of an error through one layer
inline constexpr double kClearJump = 3;  // over what is explained; less is a doubt
inline constexpr double kNarrowSteps =
    4;  // 16-bit types: sums are taken in fp32, then rounded once
inline constexpr double kWideSteps = 256;  // fp32 and fp64: long sums round at every term
inline constexpr double kUnseenDepth = 3;  // a dump's first tensor may come from deep in the model
inline constexpr double kHiddenNarrowing = 8e-3;  // of fp16 or TF32, in a tensor stored as fp32
// With this much incoming error, up to the second share of argmax or top-k results can flip on
// ties.
inline constexpr double kFlipsTies = 1e-4;
inline constexpr double kMostFlipped = 0.1;
// Runs are unrelated if most tensors are this far apart, and the first has a cosine under the
// second.
inline constexpr double kFarApart = 0.1;
inline constexpr double kLeastRelatedCosine = 0.9;

}  // namespace driftline
