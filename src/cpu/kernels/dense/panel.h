#pragma once

// Dense attention's forward pass has its rows in the lanes of vectors: it computes the transposes of the
// scores and of the outputs. A row's maximum and sum then never cross lanes, and the GEMMs take exactly the
// keys that are visible and the channels that there are, with no padding to whole vectors.

#include "cpu/kernels/dense/head.h"
#include "cpu/kernels/gemm/registry.h"

namespace attnkit::cpu::ATTNKIT_ISA {

inline constexpr int kPanelRows = MicroKernelFor<Operands::kFloat32>::kTile.columns;
static_assert(kPanelRowStep % kPanelRows == 0);

// Up to kPanelRows neighbouring rows of a KV head, and their online softmax. Its matrices have a column for
// each row. The lanes of the last vector that have no row repeat the last one.
class Panel {
 public:
  // The softmax takes this many keys at a time, so a range of keys has to start at a multiple of it.
  static constexpr int kKeyStep = 4;

  // `rows` count as in a work item. `outputs` has a row for each of the values' channels, and one more.
  void place(Range rows, int64_t group, float* outputs);
  int columns() const { return vectors_ * kLanes; }
  Matrix outputs() const { return {outputs_, kPanelRows}; }

  // Finds which of the scanner's keys each row sees. With `trusts_finite_mask` it leaves out those that the
  // mask only lowers, and `is_proven` has to be asked in the end.
  void find_keys(const DenseHead& head, MaskScanner& scan, bool trusts_finite_mask);
  Range keys() const { return visible_.to_any; }
  // Whether the mask has to be applied to those keys. If so, it may yet hide some of them from all the rows.
  bool reads_mask() const { return reads_mask_; }
  bool mask_hides(const detail::Mask& mask, Range keys);

  void load_queries(const DenseHead& head, Matrix target) const;
  // Starts the softmax.
  void start(const DenseHead& head);
  bool has_outputs() const { return has_outputs_; }

  // Replaces the dot products with these keys by their weights, and rescales the outputs if a maximum moves.
  // The caller then adds the PV product, which has `output_rows`. `mask` is room for a tile of floats.
  void step(const ScoreRule& rule, Range keys, float* scores, float* mask, int output_rows);

  bool relies_on_finite_mask() const { return relies_on_finite_mask_; }
  // Whether the keys that were left out have weights of 0, given an upper bound on their scores.
  bool is_proven(float score_bound) const;

  // Normalises the outputs, unless they are one split's, and returns whether they are finite. With
  // `has_rounded_sums`, their last row holds the sums of the weights as the PV product saw them.
  bool finish(const DenseHead& head, bool has_rounded_sums, bool is_split);

  // Views of a head's rows, as DenseHead makes them.
  struct Results {
    View out, max, sum, lse;
  };
  void write(const Results& results, int channels) const;

 private:
  struct Lanes {
    LaneRules rules;
    Vec floor;  // the most that the mask adds to a key that was left out
    Vec max;
    Vec sum;
    Bits dropout_key[2];  // the lower and the upper half
  };

  Vec edit_scores(const ScoreRule& rule, const Lanes& lanes, Range keys, float* scores,
                  const float* mask) const;
  void list_rows(const View& rows, std::byte** starts) const;

  Lanes lanes_[kPanelRows / kLanes];
  std::byte* mask_rows_[kPanelRows];
  int32_t tokens_[kPanelRows];
  int32_t members_[kPanelRows];
  float* outputs_;
  Visibility visible_;
  int rows_;
  int vectors_;
  bool reads_mask_;
  bool trusts_finite_mask_;
  bool relies_on_finite_mask_;
  bool has_outputs_;
};

}  // namespace attnkit::cpu::ATTNKIT_ISA
