// Recomputes the reference's rotary embeddings another way, for the rope and position causes.
#pragma once
#include <functional>
#include <vector>

#include "diagnose/inquiry.h"

namespace driftline {

// One entry of a rotary table.
struct Turn {
  double position = 0;
  double frequency = 0;    // radians a position
  std::int64_t token = 0;  // its index along the table's token axis
  std::int64_t row = 0;    // its row of the table
  double pair = 0;         // which pair of channels, from 0 for the fastest up to 1
};

struct RotaryVariant {
  std::function<double(const Turn&)> extra_angle = [](const Turn&) { return 0.0; };
  bool other_pairing = false;  // neighbours in place of halves, or the reverse
  bool same_table = false;     // with the other pairing: the table is not rearranged to suit it
  double amplitude = 1;
  bool backwards = false;
  int part = 1;  // only the first 1/part of the channels turn, as those of a smaller head would
};

class Rotaries {
 public:
  // With `undoing`: the rotations whose results the span starts from, to be turned back.
  explicit Rotaries(Inquiry& inquiry, bool undoing = false);

  [[nodiscard]] bool empty() const { return sites_.empty(); }
  [[nodiscard]] const std::vector<Rotation>& sites() const { return sites_; }
  [[nodiscard]] double base() const;  // as the tables imply
  [[nodiscard]] const Shape& shape() const { return tables_[0].shape; }
  [[nodiscard]] double slowest() const { return tables_[0].turns[shape().back() - 1].frequency; }
  [[nodiscard]] double amplitude() const;  // of the tables; 1 unless they carry a scaling factor

  // Applies the variant to every site, or just to site `only`.
  [[nodiscard]] Change apply(const RotaryVariant& variant, int only = -1) const;

  // Proposes the variant for all sites, then for each alone.
  bool propose(const Propose& propose, const RotaryVariant& variant, Hypothesis described) const;

 private:
  struct Table {
    Tensor in;
    Shape shape;
    bool neighbours = false;
    std::vector<double> angles;
    std::vector<Turn> turns;
    double amplitude = 1;
  };

  static bool read_single_token(Table& table, const std::optional<Floats>& angles);

  const ReferenceGraph& graph_;
  std::vector<Rotation> sites_;
  std::vector<Table> tables_;
};

}  // namespace driftline
