#pragma once

// Writes rows to a page that has a scale and a zero point for each channel, by the rules of docs/formats.md.

#include "cuda/common/cache_rows.h"
#include "cuda/runtime/launcher.h"

namespace attnkit::cuda {

// A block lists a page's new rows in shared memory.
inline void check_page_fits(std::string_view op, const detail::Cache& cache) {
  constexpr int64_t kMostSlots = 4096;
  if (cache.slots <= kMostSlots) return;
  detail::Checker(op).fail("the cache has pages of ", cache.slots,
                           " slots, but with scales for each page a GPU needs at most ", kMostSlots);
}

// One thread takes one channel of one head of the page. `new_row(slot)` gives a Line, whose data is null for
// a slot that the call does not write. `residuals` are [slot, head, channel].
template <class NewRow>
class ChannelWriter {
 public:
  ATTNKIT_DEVICE ChannelWriter(const detail::Cache& cache, int64_t page, int64_t head, const View& residuals,
                               NewRow new_row, int channel)
      : cache_(cache),
        page_(page),
        head_(head),
        residuals_(residuals),
        new_row_(new_row),
        is_spare_(channel >= cache.channels),
        channel_(smaller(channel, cache.channels - 1)),
        codes_(cache.format.encoding) {
    if (!is_spare_) old_ = {stored(cache.scale), stored(cache.zero)};
  }

  // The whole warp has to call it, as two lanes may share an element.
  ATTNKIT_DEVICE void write(bool fits_anew) {
    if (!is_spare_) fits_anew ? fit() : widen();
    const bool any_moves = any_lane(moves_);
#pragma unroll 1
    for (int slot = 0; slot < cache_.slots; ++slot) {
      const bool is_new = new_row_(slot).data != nullptr;
      if (is_new || any_moves) encode(slot, is_new || moves_);
    }
    if (is_spare_) return;
    stored(cache_.scale) = chosen_.scale;
    stored(cache_.zero) = chosen_.zero;
  }

 private:
  using CodeRange = detail::CodeRange;

  ATTNKIT_DEVICE float& stored(const View& view) const {
    return element<float>(view.at(page_, head_, channel_));
  }
  ATTNKIT_DEVICE std::byte* code_at(int slot) const {
    return RowTarget{cache_, page_, slot, head_}.at(channel_);
  }
  ATTNKIT_DEVICE int8_t& residual(int slot) const {
    return element<int8_t>(residuals_.at(slot, head_, channel_));
  }
  ATTNKIT_DEVICE float nearest_code(float x) const {
    return rintf(fminf(fmaxf(x, codes_.least), codes_.most));
  }

  ATTNKIT_DEVICE float old_code(int slot) const {
    float code = 0;
    if_quantized(cache_.format.encoding, [&](auto codec) {
      code = codec.decode_one(code_at(slot), channel_ % cache_.values_per_element);
    });
    return code;
  }

  ATTNKIT_DEVICE float value(int slot) const {
    const Line row = new_row_(slot);
    if (row.data != nullptr) return load_number(row.data + channel_ * row.stride, row.dtype);
    const float rest = residuals_ ? residual(slot) * (1 / detail::kResidualsPerStep) : 0;
    return (old_code(slot) + rest - old_.zero) * old_.scale;
  }

  // Chooses the grid anew, for all the page's rows, with the first slot's value on a code.
  ATTNKIT_DEVICE void fit() {
    ValueRange range;
#pragma unroll 1
    for (int slot = 0; slot < cache_.slots; ++slot) range.add(value(slot));
    const float first = value(0);
    Affine fits[CodeRange::kMostFits];
    Floats<CodeRange::kMostFits> inverse_scales;
    Floats<CodeRange::kMostFits> errors{};  // the sums of their squares, in steps
#pragma unroll
    for (int i = 0; i < CodeRange::kMostFits; ++i) {
      const float scale = range.scale(codes_, 1 - static_cast<float>(i) * CodeRange::kShrink);
      fits[i] = {scale, nearest_code((first - range.middle()) / scale + (codes_.least + codes_.most) / 2) -
                            first / scale};
      inverse_scales.at[i] = 1 / scale;
    }
#pragma unroll 1
    for (int slot = 0; codes_.fits > 1 && slot < cache_.slots; ++slot) {
      const float x = value(slot);
#pragma unroll
      for (int i = 0; i < CodeRange::kMostFits; ++i) {
        const float unrounded = fmaf(x, inverse_scales.at[i], fits[i].zero);
        const float error = nearest_code(unrounded) - unrounded;
        errors.at[i] = fmaf(error, error, errors.at[i]);
      }
    }
    // With one fit all the errors are 0, and the first stays.
    chosen_ = fits[0];
    float least = errors.at[0];
#pragma unroll
    for (int i = 1; i < CodeRange::kMostFits; ++i) {
      const float step = fits[i].scale * inverse_scales.at[0];
      const float error = errors.at[i] * step * step;
      if (error < least) chosen_ = fits[i];
      least = fminf(error, least);
    }
    moves_ = true;
  }

  // Changes the grid only if it does not reach the new rows.
  ATTNKIT_DEVICE void widen() {
    ValueRange added;
#pragma unroll 1
    for (int slot = 0; slot < cache_.slots; ++slot) {
      if (new_row_(slot).data != nullptr) added.add(value(slot));
    }
    const auto [scale, zero] = old_;
    const bool is_empty = scale == 0;
    const float low = is_empty ? added.low : (codes_.least - zero) * scale;
    const float high = is_empty ? added.high : (codes_.most - zero) * scale;
    const bool below = added.low < low - scale * 0.5F;
    const bool above = added.high > high + scale * 0.5F;
    const float headroom = residuals_ ? 0 : detail::kHeadroom;
    const float room = fmaxf(high, added.high) * headroom - fminf(low, added.low) * headroom;
    const ValueRange range{below ? added.low - room : low, above ? added.high + room : high, added.spoiled};
    const float wider = range.scale(codes_);
    const bool changes = is_empty || below || above || added.spoiled != 0;
    chosen_ = changes ? Affine{wider, (codes_.least + codes_.most) / 2 - range.middle() / wider} : old_;
    moves_ = changes && !is_empty;
  }

  ATTNKIT_DEVICE void encode(int slot, bool takes_new_code) const {
    Floats<kRun> codes{};
    if (!is_spare_ && takes_new_code) {
      const float unrounded = value(slot) / chosen_.scale + chosen_.zero;
      codes.at[0] = nearest_code(unrounded);
      if (residuals_) residual(slot) = narrow<int8_t>((unrounded - codes.at[0]) * detail::kResidualsPerStep);
    } else if (!is_spare_) {
      codes.at[0] = old_code(slot);
    }
    codes.at[1] = __shfl_xor_sync(~0U, codes.at[0], 1);
    if (is_spare_ || channel_ % cache_.values_per_element != 0) return;
    if_quantized(cache_.format.encoding,
                 [&](auto codec) { codec.encode(codes, cache_.values_per_element, code_at(slot), 0); });
  }

  const detail::Cache& cache_;
  int64_t page_, head_;
  const View& residuals_;
  NewRow new_row_;
  bool is_spare_;
  int channel_;
  CodeRange codes_;
  Affine old_, chosen_;
  bool moves_ = false;  // whether the slots that are not written need new codes
};

// The whole block has to call it.
template <class NewRow>
ATTNKIT_DEVICE void write_page(const detail::Cache& cache, int64_t page, int64_t head, const View& residuals,
                               NewRow new_row) {
  bool has_old_slot = false;
  bool has_empty_channel = false;
  for (int slot = thread_index(); slot < cache.slots; slot += block_threads())
    has_old_slot |= new_row(slot).data == nullptr;
  for (int c = thread_index(); c < cache.channels; c += block_threads())
    has_empty_channel |= element<float>(cache.scale.at(page, head, c)) == 0;
  const bool is_whole = __syncthreads_or(has_old_slot) == 0;
  const bool is_complete = __syncthreads_or(has_empty_channel) == 0 && residuals &&
                           new_row(static_cast<int>(cache.slots) - 1).data != nullptr;
#pragma unroll 1
  for (int c = thread_index(); c < round_up(cache.channels, kWarp); c += block_threads())
    ChannelWriter(cache, page, head, residuals, new_row, c).write(is_whole || is_complete);
}

}  // namespace attnkit::cuda
