#pragma once

// How rows get from global memory into a tile.

#include <bit>

#include "cuda/common/code_scales.h"
#include "cuda/common/codec.h"
#include "cuda/common/tiles.h"

namespace attnkit::cuda {

// Where a tensor's channels lie within a row.
struct RowLayout {
  Encoding encoding = Encoding::kFloat32;
  bool is_narrow = false;   // if not, its elements have the type of the tile that they are copied to
  bool in_vectors = false;  // whether every vector is dense, aligned and whole
  int element_bytes = 0;
  int place_bits = 0;  // how many of a channel's low bits give its place within an element
  int channels = 0;
  int row_bytes = 0;
  int group = 0;
  int64_t group_stride = 0;
  int64_t channel_stride = 0;

  // Whether a fixed kernel with tiles of this width can copy the rows.
  constexpr bool suits(int width) const { return in_vectors && group == channels && channels <= width; }

  // Of the element that holds this channel.
  ATTNKIT_DEVICE int64_t offset(int channel) const {
    if (group == channels) return (channel >> place_bits) * channel_stride;
    return channel / group * group_stride + (channel % group >> place_bits) * channel_stride;
  }
};

// `paged.rows` must have stride 0 along any axis of channels.
inline RowLayout layout_of(const detail::PagedView& paged) {
  const detail::KvFormat format{detail::encoding_of(paged.rows.dtype).value()};
  auto spacing = reinterpret_cast<uintptr_t>(paged.rows.data) | static_cast<uintptr_t>(paged.group_stride) |
                 static_cast<uintptr_t>(format.bytes(paged.group));
  for (const int64_t stride : paged.rows.strides) spacing |= static_cast<uintptr_t>(stride);
  return {.encoding = format.encoding,
          .is_narrow = format.quantized(),
          .in_vectors = paged.groups_are_dense() && spacing % kVectorBytes == 0,
          .element_bytes = size_of(paged.rows.dtype),
          .place_bits = std::countr_zero(static_cast<unsigned>(paged.values_per_element)),
          .channels = paged.channels,
          .row_bytes = static_cast<int>(format.bytes(paged.channels)),
          .group = paged.group,
          .group_stride = paged.group_stride,
          .channel_stride = paged.channel_stride};
}

inline RowLayout layout_of_cache(detail::PagedView cache, DType query_type) {
  cache.rows.strides[3] = cache.rows.strides[4] = 0;
  RowLayout layout = layout_of(cache);
  layout.is_narrow |= cache.rows.dtype != query_type;
  return layout;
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

// Rows at equal distances, of which `count` are present after the `skipped` ones.
struct StridedRows {
  const std::byte* first;
  int64_t stride;
  int count;
  unsigned skipped = 0;  // apart from `first`, so that a thread adds its own row to it in 32 bits
};

// Eight threads take a row, and so read 128 bytes side by side.
inline constexpr int kRowThreads = 8;

// Whether a hot loop keeps a thread's place in the copy in registers, or has none and finds it in each turn.
enum class CopyPlace : uint8_t { kKept, kFoundAnew };

// Fills `Rows` rows of a tile. `Threads` is a block's, or one warp's. A fixed kernel's chunk is the whole
// row.
template <class T, int Rows, int Threads, int Width, CopyPlace Place = CopyPlace::kKept>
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
      const int first = row(0);
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) sources[i] = row_at(first + i);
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
          ptx::as_base(rows.first + own_byte() + (rows.skipped + own_row()) * rows.stride);
      const int count = rows.count - own_row();
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i, source = ptx::as_base(source + rows.stride))
        start_dense_row(i, source, i < count);
    } else {
      start([&](int r) { return SourceRow{rows.first + (rows.skipped + r) * rows.stride, r < rows.count}; });
    }
  }

  // Each warp widens, in place, the rows that it has copied and waited for. So a quantised cache needs
  // neither a second buffer nor another barrier, and the GEMMs never learn of it. `scales` has an entry for
  // each row. A thread takes `Batch` rows at a time, which is faster and takes more registers.
  template <int Batch = 1>
  ATTNKIT_DEVICE void expand(const detail::Cache& cache, const ChannelScales& channels,
                             const RowScales* scales) const {
    for_each_column([&](int column, bool is_inside) {
      if constexpr (Batch > 1) {
        Dequantizer<kCount> dequantizer(cache, channels, chunk_, is_inside ? column : 0);
        expand_column<Batch>(column, is_inside, [&](int r, float* x) { dequantizer.apply(scales[r], x); });
      } else {
        expand_column<1>(column, is_inside, [&](int r, float* x) {
#pragma unroll
          for (int i = 0; i < kCount; i += 4)
            Dequantizer<4>(cache, channels, chunk_, column + i).apply(scales[r], x + i);
        });
      }
    });
  }

  // The same for codes that stand for themselves.
  ATTNKIT_DEVICE void expand() const {
    for_each_column(
        [&](int column, bool is_inside) { expand_column<1>(column, is_inside, [](int, float*) {}); });
  }

 private:
  static constexpr int kCount = kVectorElements<T>;
  static constexpr int kRowStep = Threads / kRowThreads;
  static constexpr int kRowsEach = Rows / kRowStep;
  static constexpr int kTeamBytes = kRowThreads * kVectorBytes;
  static_assert(Rows % kRowStep == 0 && Width * sizeof(T) % kTeamBytes == 0);

  static ATTNKIT_DEVICE int row(int i) {
    return static_cast<int>(thread_number() % Threads / kRowThreads) * kRowsEach + i;
  }
  static ATTNKIT_DEVICE int vector() { return static_cast<int>(thread_number() % kRowThreads); }

  static ATTNKIT_DEVICE unsigned own_thread() {
    return Place == CopyPlace::kKept ? lasting_thread_number() : thread_number();
  }
  // The first row, and the first byte in it, once more for the copies of a hot loop.
  static ATTNKIT_DEVICE int own_row() {
    return static_cast<int>(own_thread() % Threads / kRowThreads) * kRowsEach;
  }
  static ATTNKIT_DEVICE int own_byte() { return static_cast<int>(own_thread() % kRowThreads) * kVectorBytes; }

  // Takes one instruction for each vector of the thread's row i, whatever the rows hold.
  ATTNKIT_DEVICE void start_dense_row(int i, const std::byte* source, bool present) const {
    const ptx::SharedAddress target =
        ptx::address_of(tile_.bytes(own_row()) + own_byte()) + i * tile_.pitch_bytes();
#pragma unroll
    for (int byte = 0; byte < Width * int{sizeof(T)}; byte += kTeamBytes)
      ptx::copy_async(target + byte, source + byte, present && own_byte() < layout_.row_bytes - byte);
  }

  ATTNKIT_DEVICE void start_any_row(std::byte* target, SourceRow source) const {
    const int shift = layout_.place_bits;
    const int size = layout_.element_bytes;
    const int count = size == 1 ? kVectorBytes : size == 2 ? kVectorBytes / 2 : kCount;
    const int present = source.present ? chunk_.width >> shift : 0;
    const auto source_of = [&](int index) {
      return source.data + layout_.offset(chunk_.first + (index << shift));
    };
#pragma unroll 1
    for (int first = vector() * count; first < padded(chunk_.width) >> shift; first += kRowThreads * count) {
      if (layout_.in_vectors) {
        ptx::copy_async(ptx::address_of(target + first * size), source_of(first), first < present);
        continue;
      }
#pragma unroll 1
      for (int i = first; i < first + count; ++i) {
        const auto copy = [&]<class Element>(Element zero) {
          element<Element>(target + i * size) = i < present ? element<Element>(source_of(i)) : zero;
        };
        if (size == 1) {
          copy(uint8_t{});
        } else if (sizeof(T) == 2 || size == 2) {
          copy(uint16_t{});
        } else {
          copy(uint32_t{});
        }
      }
    }
  }

  // It starts from the end of the rows, where the values cover only codes that have been read.
  template <class Visit>
  ATTNKIT_DEVICE void for_each_column(Visit visit) const {
    constexpr int kStride = kRowThreads * kCount;
    const int width = Width != kAnyWidth ? Width : padded(chunk_.width);
    __syncwarp();
#pragma unroll 1
    for (int column = (width - 1) / kStride * kStride + vector() * kCount; column >= 0; column -= kStride)
      visit(column, Width != kAnyWidth || column < width);
  }

  template <int Batch, class Edit>
  ATTNKIT_DEVICE void expand_column(int column, bool is_inside, Edit edit) const {
    static_assert(kRowsEach % Batch == 0);
#pragma unroll 1
    for (int first = row(0); first < row(kRowsEach); first += Batch) {
      Floats<kCount> x[Batch] = {};
      if_narrower_than<8 * sizeof(T)>(layout_.encoding, [&]<class AnyCodec>(AnyCodec) {
        constexpr int kBytes = kCount * AnyCodec::kBits / 8;
        using Codes = std::conditional_t<kBytes == 2, uint16_t, Words<(kBytes + 3) / 4>>;
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
          const Words<(kBytes + 3) / 4> codes{
              element<Codes>(tile_.bytes(first + i) + (is_inside ? column / kCount : 0) * kBytes)};
          x[i] = AnyCodec::template decode<kCount>(&codes);
        }
      });
      __syncwarp();
#pragma unroll
      for (int i = 0; i < Batch && is_inside; ++i) {
        edit(first + i, x[i].at);
        x[i].template store<T>(tile_.at(first + i, column));
      }
    }
  }

  Tile<T> tile_;
  const RowLayout& layout_;
  Chunk chunk_;
};

}  // namespace attnkit::cuda
