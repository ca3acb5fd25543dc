#pragma once

// How rows get from global memory into a tile.

#include <bit>

#include "cuda/common/codec.h"
#include "cuda/common/tiles.h"

namespace attnkit::cuda {

// Where a tensor's channels lie within a row.
struct RowLayout {
  Encoding encoding = Encoding::kFloat32;
  bool holds_codes = false;  // if not, its elements have the type of the tile that they are copied to
  bool in_vectors = false;   // whether every vector is dense, aligned and whole
  int element_bytes = 0;
  int channels = 0;
  int row_bytes = 0;
  int group = 0;
  int64_t group_stride = 0;
  int64_t channel_stride = 0;

  // Whether a fixed kernel with tiles of this width can copy the rows.
  constexpr bool suits(int width) const { return in_vectors && group == channels && channels <= width; }

  ATTNKIT_DEVICE int64_t offset(int channel) const {
    if (group == channels) return channel * channel_stride;
    return channel / group * group_stride + channel % group * channel_stride;
  }
};

// `paged.rows` must have stride 0 along any axis of channels.
inline RowLayout layout_of(const detail::PagedView& paged) {
  const detail::KvFormat format{detail::encoding_of(paged.rows.dtype).value()};
  auto spacing = reinterpret_cast<uintptr_t>(paged.rows.data) | static_cast<uintptr_t>(paged.group_stride) |
                 static_cast<uintptr_t>(format.bytes(paged.group));
  for (const int64_t stride : paged.rows.strides) spacing |= static_cast<uintptr_t>(stride);
  static_assert(detail::kElementsHoldOneValue);
  return {.encoding = format.encoding,
          .holds_codes = format.quantized(),
          .in_vectors = paged.groups_are_dense() && spacing % kVectorBytes == 0,
          .element_bytes = size_of(paged.rows.dtype),
          .channels = paged.channels,
          .row_bytes = static_cast<int>(format.bytes(paged.channels)),
          .group = paged.group,
          .group_stride = paged.group_stride,
          .channel_stride = paged.channel_stride};
}

inline RowLayout layout_of_cache(detail::PagedView cache) {
  cache.rows.strides[3] = cache.rows.strides[4] = 0;
  return layout_of(cache);
}

inline RowLayout layout_of(View view, int channel_axis, int channels) {
  const int64_t stride = view.strides[channel_axis];
  view.strides[channel_axis] = 0;
  return layout_of({.rows = view, .channels = channels, .group = channels, .channel_stride = stride});
}

// A row that is not present is copied as zeros.
struct SourceRow {
  const std::byte* data;
  bool present;
};

// A row that has been looked up, or the lack of one. No address has its top bit set, so one instruction
// tells.
struct alignas(8) LocatedRow {
  uint32_t low = 0;
  int32_t high = -1;

  ATTNKIT_DEVICE SourceRow source() const {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    return {reinterpret_cast<const std::byte*>(uint64_t{static_cast<uint32_t>(high)} << 32 | low), high >= 0};
  }
};

// Rows at equal distances, of which the first `count` are present.
struct StridedRows {
  const std::byte* first;
  int64_t stride;
  int count;
};

// A code stands for (code - zero) * scale.
struct Affine {
  float scale = 1;
  float zero = 0;
};

// The same for each of a tile's channels.
struct ChannelAffine {
  Shared<float> scales;
  Shared<float> zeros;
  int width = 0;

  ChannelAffine() = default;
  ChannelAffine(SharedLayout& layout, int channels)
      : scales(layout.array<float>(padded(channels))),
        zeros(layout.array<float>(padded(channels))),
        width(padded(channels)) {}

  ATTNKIT_DEVICE void fill(const detail::Cache& cache, int64_t head, Chunk chunk, bool scaled = true) const {
    static_assert(detail::kScalesArePerChannelOrToken);
    for (int c = thread_index(); c < width; c += block_threads()) {
      const bool real = c < chunk.width;
      const int channel = chunk.first + c;
      scales[c] = !real                                        ? 0
                  : scaled && cache.format.scale_per_channel() ? number(cache.scale, head, channel)
                                                               : 1;
      zeros[c] = real && cache.format.zero_per_channel() ? number(cache.zero, head, channel) : 0;
    }
  }
};

// Eight threads take a row, and so read 128 bytes side by side.
inline constexpr int kRowThreads = 8;

// Fills `Rows` rows of a tile. `Threads` is a block's, or one warp's. A fixed kernel's chunk is the whole
// row.
template <class T, int Rows, int Threads, int Width>
class TileCopy {
 public:
  ATTNKIT_DEVICE TileCopy(Tile<T> tile, const RowLayout& layout, Chunk chunk)
      : tile_(tile), layout_(layout), chunk_(chunk) {}

  // The rows are in the tile once the threads have waited for their copies and met. Codes lie side by side at
  // the start of their row until `expand`. `row_at` gives a SourceRow.
  template <class RowAt>
  ATTNKIT_DEVICE void start(RowAt row_at) const {
    if constexpr (Width != kAnyWidth) {
      // A read of shared memory between two copies would stall the second.
      SourceRow sources[kRowsEach];
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) sources[i] = row_at(own_row() + i);
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) {
        start_dense_row(i, sources[i].data + own_byte(), sources[i].present);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kRowsEach; ++i) start_any_row(tile_.bytes(row(i)), row_at(row(i)));
    }
  }

  // The same with one addition for each row's address.
  ATTNKIT_DEVICE void start(StridedRows rows) const {
    if constexpr (Width != kAnyWidth) {
      const std::byte* source =
          ptx::as_base(rows.first + own_byte() + static_cast<unsigned>(own_row()) * rows.stride);
      const int count = rows.count - own_row();
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i, source = ptx::as_base(source + rows.stride))
        start_dense_row(i, source, i < count);
    } else {
      start([&](int r) { return SourceRow{rows.first + r * rows.stride, r < rows.count}; });
    }
  }

  // Each warp widens, in place, the rows that it has copied and waited for. So a quantised cache needs
  // neither a second buffer nor another barrier, and the GEMMs never learn of it.
  template <class AffineOf>
  ATTNKIT_DEVICE void expand(const ChannelAffine* channels, bool has_zero, AffineOf affine_of_row) const {
    constexpr int kCount = kVectorElements<T>;
    constexpr int kStride = kRowThreads * kCount;
    const int width = Width != kAnyWidth ? Width : padded(chunk_.width);
    __syncwarp();
    if_quantized(layout_.encoding, [&]<class AnyCodec>(AnyCodec) {
      using Codes = Words<kCount * AnyCodec::kBits / 32>;
      // It starts from the end of the row, where the values cover only codes that have been read.
#pragma unroll 1
      for (int c = (width - 1) / kStride * kStride + vector() * kCount; c >= 0; c -= kStride) {
        const bool inside = Width != kAnyWidth || c < width;
        Codes codes[kRowsEach];
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i)
          codes[i] = element<Codes>(tile_.bytes(row(i)) + (inside ? c : 0) * AnyCodec::kBits / 8);
        __syncwarp();
        if (!inside) continue;
        Floats<kCount> scales;
#pragma unroll
        for (int k = 0; k < kCount; ++k) scales.at[k] = channels != nullptr ? channels->scales[c + k] : 1;
#pragma unroll
        for (int i = 0; i < kRowsEach; ++i) {
          Floats<kCount> x = AnyCodec::template decode<kCount>(&codes[i]);
          const Affine own = affine_of_row(row(i));
          if (has_zero) {
#pragma unroll
            for (int k = 0; k < kCount; ++k) x.at[k] -= channels->zeros[c + k] + own.zero;
          }
#pragma unroll
          for (int k = 0; k < kCount; ++k) x.at[k] *= scales.at[k] * own.scale;
          x.template store<T>(tile_.at(row(i), c));
        }
      }
    });
  }

 private:
  static constexpr int kRowStep = Threads / kRowThreads;
  static constexpr int kRowsEach = Rows / kRowStep;
  static constexpr int kTeamBytes = kRowThreads * kVectorBytes;
  static_assert(Rows % kRowStep == 0 && Width * sizeof(T) % kTeamBytes == 0);

  static ATTNKIT_DEVICE int row(int i) {
    return static_cast<int>(thread_number() % Threads / kRowThreads) * kRowsEach + i;
  }
  static ATTNKIT_DEVICE int vector() { return static_cast<int>(thread_number() % kRowThreads); }

  // The first row, and the first byte in it, once more for the copies of a hot loop.
  static ATTNKIT_DEVICE int own_row() {
    return static_cast<int>(lasting_thread_number() % Threads / kRowThreads) * kRowsEach;
  }
  static ATTNKIT_DEVICE int own_byte() {
    return static_cast<int>(lasting_thread_number() % kRowThreads) * kVectorBytes;
  }

  // Takes one instruction for each vector of the thread's row i, whatever the rows hold.
  ATTNKIT_DEVICE void start_dense_row(int i, const std::byte* source, bool present) const {
    const ptx::SharedAddress target =
        ptx::address_of(tile_.bytes(own_row()) + own_byte()) + i * tile_.pitch_bytes();
#pragma unroll
    for (int byte = 0; byte < Width * int{sizeof(T)}; byte += kTeamBytes)
      ptx::copy_async(target + byte, source + byte, present && own_byte() < layout_.row_bytes - byte);
  }

  ATTNKIT_DEVICE void start_any_row(std::byte* target, SourceRow source) const {
    const int size = layout_.element_bytes;
    const int count = layout_.holds_codes ? kVectorBytes : kVectorElements<T>;
    const int present = source.present ? chunk_.width : 0;
#pragma unroll 1
    for (int c = vector() * count; c < padded(chunk_.width); c += kRowThreads * count) {
      if (layout_.in_vectors) {
        ptx::copy_async(ptx::address_of(target + c * size), source.data + layout_.offset(chunk_.first + c),
                        c < present);
        continue;
      }
#pragma unroll 1
      for (int i = c; i < c + count; ++i) {
        const std::byte* from = source.data + layout_.offset(chunk_.first + i);
        if (layout_.holds_codes) {
          target[i] = i < present ? *from : std::byte{};
        } else {
          element<T>(target + i * size) = i < present ? element<T>(from) : T{};
        }
      }
    }
  }

  Tile<T> tile_;
  const RowLayout& layout_;
  Chunk chunk_;
};

}  // namespace attnkit::cuda
