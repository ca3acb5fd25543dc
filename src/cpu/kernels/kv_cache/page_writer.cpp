#include "cpu/kernels/kv_cache/page_writer.h"

#include "cpu/kernels/formats/codec.h"
#include "cpu/kernels/kv_cache/value_range.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

struct Grid {
  Vec scale;
  Vec zero;
};

// What is known of one vector of channels.
struct Channels {
  Grid old;
  Grid chosen;
  Ints moves;  // whether the slots that are not written need new codes
  ValueRange range;
  Vec first;  // the values in the page's first slot
  Grid fits[CodeRange::kMostFits];
  Vec inverse_scales[CodeRange::kMostFits];
  Vec errors[CodeRange::kMostFits];  // the sums of their squares, in steps
};

// It goes over the page a few times, a row at a time, so its memory does not grow with the page.
class PageWriter {
 public:
  PageWriter(const PageWrite& page, float* memory)
      : w_(page),
        cache_(page.write.cache),
        page_(page.rows[0].slot / cache_.slots),
        head_(page.rows[0].head + page.head_offset),
        codes_(cache_.format.encoding),
        vectors_(static_cast<int>(ceil_div(cache_.channels, kLanes))),
        channels_(reinterpret_cast<Channels*>(memory)) {}

  void write() {
    const bool has_empty_channel = load_grids();
    const bool ends_page = slot_of(w_.count - 1) == cache_.slots - 1;
    if (w_.count == cache_.slots || (ends_page && w_.residuals && !has_empty_channel)) {
      fit();
    } else {
      widen();
    }
    Ints any_moves{};
    for_each_vector([&](Channels& x, int /*c*/) { any_moves |= x.moves; });
    for_each_row(any_greater(-to_float(any_moves), Vec{}),
                 [&](int64_t slot, bool is_new) { encode(slot, is_new); });
    const auto store_each = [&](Vec Grid::*member, const View& view) {
      for_each_vector([&](Channels& x, int c) { store(values_.values + c, x.chosen.*member); });
      store_row(values_.values, cache_.channels, view.at(page_, head_), view.dtype, view.strides[2]);
    };
    store_each(&Grid::scale, cache_.scale);
    store_each(&Grid::zero, cache_.zero);
  }

 private:
  int64_t slot_of(int64_t row) const { return w_.rows[row].slot - page_ * cache_.slots; }

  template <class Body>
  void for_each_vector(Body body) {
    for (int v = 0; v < vectors_; ++v) body(channels_[v], v * kLanes);
  }

  // Returns whether any channel has a scale of 0.
  bool load_grids() {
    load_row(cache_.scale.at(page_, head_), cache_.scale.dtype, cache_.scale.strides[2], cache_.channels,
             values_.values);
    load_row(cache_.zero.at(page_, head_), cache_.zero.dtype, cache_.zero.strides[2], cache_.channels,
             stored_.values);
    bool any_empty = false;
    for_each_vector([&](Channels& x, int c) {
      x.old = {load(values_.values + c), load(stored_.values + c)};
      x.range = {};
      const Vec spare = static_cast<float>(cache_.channels - c) - lane_numbers();  // above 0 for a channel
      any_empty |= any_greater(x.old.scale == 0 ? spare : Vec{}, Vec{});
    });
    return any_empty;
  }

  // Loads the new rows into `values_`, and if asked the page's other rows, and calls body(slot, whether it is
  // new) for each. The other rows' codes and residuals are left in `stored_` and `residuals_`.
  template <class Body>
  void for_each_row(bool with_others, Body body) {
    for (int64_t step = 0, row = 0; step < (with_others ? cache_.slots : w_.count); ++step) {
      const int64_t slot = with_others ? step : slot_of(step);
      const bool is_new = row < w_.count && slot_of(row) == slot;
      is_new ? load_new(w_.rows[row++]) : load_other(slot);
      body(slot, is_new);
    }
  }

  void load_new(const PageRow& row) {
    const View& rows = w_.write.rows;
    if (row.token < 0) {
      load_row(w_.means.at(~row.token), w_.means.dtype, w_.means.strides[1], cache_.channels, values_.values);
    } else {
      load_row(rows.at(row.token, row.head + w_.head_offset), rows.dtype, rows.strides[2], cache_.channels,
               values_.values);
    }
  }

  void load_other(int64_t slot) {
    const View& residuals = w_.residuals;
    decode_row(cache_, cache_.rows.at(page_, slot, head_), stored_.values);
    if (residuals)
      load_row(residuals.at(slot, head_), residuals.dtype, residuals.strides[2], cache_.channels,
               residuals_.values);
    for_each_vector([&](Channels& x, int c) {
      const Vec rest = residuals ? load(residuals_.values + c) * (1 / detail::kResidualsPerStep) : Vec{};
      store(values_.values + c, (load(stored_.values + c) + rest - x.old.zero) * x.old.scale);
    });
  }

  Vec nearest_code(Vec unrounded) const {
    return round_even(min(splat(codes_.most), max(splat(codes_.least), unrounded)));
  }

  // Chooses the grids anew, for all the page's rows. Each has the first slot's value on a code, since a
  // sequence's first key often draws most of the attention.
  void fit() {
    for_each_row(true, [&](int64_t slot, bool /*is_new*/) {
      for_each_vector([&](Channels& x, int c) {
        x.range.add(load(values_.values + c));
        if (slot == 0) x.first = load(values_.values + c);
      });
    });
    for_each_vector([&](Channels& x, int /*c*/) {
      for (int i = 0; i < codes_.fits; ++i) {
        const Vec scale = x.range.scale(codes_, 1 - static_cast<float>(i) * CodeRange::kShrink);
        const Vec first_code =
            nearest_code((x.first - x.range.middle()) / scale + (codes_.least + codes_.most) / 2);
        x.fits[i] = {scale, first_code - x.first / scale};
        x.inverse_scales[i] = 1 / scale;
        x.errors[i] = Vec{};
      }
      x.chosen = x.fits[0];
      x.moves = ~Ints{};
    });
    if (codes_.fits > 1) choose_best_fit();
  }

  void choose_best_fit() {
    for_each_row(true, [&](int64_t /*slot*/, bool /*is_new*/) {
      for_each_vector([&](Channels& x, int c) {
        unroll<CodeRange::kMostFits>([&](auto i) {
          const Vec unrounded = fma(load(values_.values + c), x.inverse_scales[i], x.fits[i].zero);
          const Vec error = nearest_code(unrounded) - unrounded;
          x.errors[i] = fma(error, error, x.errors[i]);
        });
      });
    });
    for_each_vector([&](Channels& x, int /*c*/) {
      Vec least = x.errors[0];
      for (int i = 1; i < CodeRange::kMostFits; ++i) {
        const Vec step = x.fits[i].scale * x.inverse_scales[0];
        const Vec error = x.errors[i] * step * step;
        x.chosen = {error < least ? x.fits[i].scale : x.chosen.scale,
                    error < least ? x.fits[i].zero : x.chosen.zero};
        least = min(error, least);
      }
    });
  }

  // Changes only the grids that do not reach the new rows.
  void widen() {
    for_each_row(false, [&](int64_t /*slot*/, bool /*is_new*/) {
      for_each_vector([&](Channels& x, int c) { x.range.add(load(values_.values + c)); });
    });
    const float headroom = w_.residuals ? 0 : detail::kHeadroom;
    for_each_vector([&](Channels& x, int /*c*/) {
      const auto [scale, zero] = x.old;
      const Ints is_empty = scale == 0;
      const ValueRange& added = x.range;
      const Vec low = is_empty ? added.low : (codes_.least - zero) * scale;
      const Vec high = is_empty ? added.high : (codes_.most - zero) * scale;
      const Ints below = added.low < low - scale * 0.5F;
      const Ints above = added.high > high + scale * 0.5F;
      const Vec room = max(high, added.high) * headroom - min(low, added.low) * headroom;
      const ValueRange range{below ? added.low - room : low, above ? added.high + room : high, added.spoiled};
      const Vec wider = range.scale(codes_);
      const Ints changes = is_empty | below | above | (added.spoiled != 0);
      x.chosen = {changes ? wider : scale,
                  changes ? (codes_.least + codes_.most) / 2 - range.middle() / wider : zero};
      x.moves = changes & ~is_empty;
    });
  }

  void encode(int64_t slot, bool is_new) {
    const View& residuals = w_.residuals;
    for_each_vector([&](Channels& x, int c) {
      const Vec unrounded = load(values_.values + c) / x.chosen.scale + x.chosen.zero;
      const Vec code = nearest_code(unrounded);
      const Ints takes = is_new ? ~Ints{} : x.moves;
      store(stored_.values + c, takes ? code : load(stored_.values + c));
      if (residuals)
        store(residuals_.values + c,
              takes ? (unrounded - code) * detail::kResidualsPerStep : load(residuals_.values + c));
    });
    encode_row(cache_, stored_.values, cache_.rows.at(page_, slot, head_));
    if (residuals)
      store_row(residuals_.values, cache_.channels, residuals.at(slot, head_), residuals.dtype,
                residuals.strides[2]);
  }

  FloatRow values_;
  FloatRow stored_;
  FloatRow residuals_;
  const PageWrite& w_;
  const Cache& cache_;
  int64_t page_;
  int64_t head_;
  CodeRange codes_;
  int vectors_;
  Channels* channels_;
};

}  // namespace

float* take_page_writer_memory(const detail::KvWrite& write, Arena& arena) {
  const int channels = std::max(+write.keys.cache.channels, +write.values.cache.channels);
  return reinterpret_cast<float*>(arena.take<Channels>(ceil_div(channels, kLanes)));
}

void write_page(const PageWrite& page, float* memory) { PageWriter(page, memory).write(); }

}  // namespace attnkit::cpu::ATTNKIT_ISA
