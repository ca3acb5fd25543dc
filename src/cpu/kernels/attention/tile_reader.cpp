#include "cpu/kernels/attention/tile_reader.h"

#include "cpu/kernels/attention/decode_loops.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

// The bytes of a row in each stage, or 0 for a stage that is skipped.
struct StageSizes {
  StageSizes(const Cache& cache, const CacheReading& reading) {
    const Encoding stored = cache.format.encoding;
    const bool widens = is_narrow(stored) && reading.encoding != stored;
    const bool converts = traits_of(stored).is_integer && !traits_of(reading.encoding).quantized;
    channels = reading.loads_nibbles() ? static_cast<int>(round_up(cache.channels, kNibbleDepthStep))
                                       : std::max(padded(cache.channels), widens ? kWidenChannels : 0);
    const bool is_whole = widens ? cache.channels >= kWidenChannels : cache.channels == channels;
    if (!cache.rows_are_dense() || !is_whole) of_gathered = cache.format.bytes(channels);
    if (widens) of_widened = detail::bytes_of(converts ? widened(stored) : reading.encoding, channels);
    if (converts) of_converted = detail::bytes_of(reading.encoding, channels);
  }

  int64_t total() const { return kTileKeys * (of_gathered + of_widened + of_converted); }

  int channels;  // with padding
  int64_t of_gathered = 0;
  int64_t of_widened = 0;
  int64_t of_converted = 0;
};

// `Size` is a group's bytes where that is one of the common sizes, and otherwise 0.
template <int Size>
void gather_dense_groups(const Cache& cache, const TileRows& rows, int count, std::byte* const* staged) {
  const int64_t group_bytes = Size != 0 ? Size : cache.format.bytes(cache.group);
  const int64_t channel_bytes = cache.format.bytes(cache.channels);
  const int64_t group_stride = cache.group_stride;
  for (int lane = 0; lane < count; ++lane) {
    const std::byte* group = rows.rows[lane] + rows.offset;
    std::byte* target = staged[lane];
    for (int64_t byte = 0; byte < channel_bytes; byte += group_bytes, group += group_stride) {
      copy_bytes(group, target + byte, group_bytes);
    }
  }
}

// `count` is a multiple of 4.
template <class Codes, DType To>
[[gnu::flatten, gnu::noinline]] void widen_rows(const TileRows& tile, int count, int channels,
                                                std::byte* staged, int64_t row_bytes,
                                                Prefetcher& prefetcher) {
  const TileRows rows = tile;
  Prefetcher ahead = prefetcher;
  for_widening_steps<Codes, To>(channels, [&](int64_t from, int64_t to) {
    std::byte* target = staged + to;
    for (int lane = 0; lane < count; lane += 4) {
      ahead.step<4 * kWidenChannels * Codes::kBits / 8>();
      unroll<4>([&](auto i) {
        Codes::widen(Constant<To>{}, rows.rows[lane + i] + rows.offset + from, target);
        target += row_bytes;
      });
    }
  });
  prefetcher = ahead;
}

// `page.scales` is null to leave the codes as they are.
template <DType Type>
void convert_row(const std::byte* codes, int channels, PageScales page, std::byte* target) {
  constexpr int64_t kSize = size_of(Type);
  for (int64_t c = 0; c < channels; c += kBlock) {
    Vec x[2];
    unroll<2>([&](auto v) {
      const int64_t first = c + v * kLanes;
      x[v] = load_as_float<DType::kInt8>(codes + first);
      if (page.scales != nullptr) x[v] = (x[v] - load(page.zeros + first)) * load(page.scales + first);
    });
    store_from_float<Type>({x[0], x[1]}, target + c * kSize, target + (c + kLanes) * kSize);
  }
}

}  // namespace

// A plan serves any strides, so this always allows for gathering.
int64_t KvTileReader::staging_bytes(const Cache& cache, const CacheReading& reading) {
  StageSizes sizes(cache, reading);
  sizes.of_gathered = cache.format.bytes(sizes.channels);
  return sizes.total();
}

KvTileReader::KvTileReader(const Cache& cache, const CacheReading& reading, std::byte* staging)
    : cache_(cache), reading_(reading) {
  const StageSizes sizes(cache, reading);
  // The padding stays finite from here on.
  if (sizes.channels != cache.channels) __builtin_memset(staging, 0, sizes.total());
  const auto lay_out = [&](Stage& stage, int64_t row_bytes) {
    stage.row_bytes = row_bytes;
    for (int lane = 0; stage && lane < kTileKeys; ++lane, staging += row_bytes) stage.rows[lane] = staging;
  };
  lay_out(converted_, sizes.of_converted);
  lay_out(widened_, sizes.of_widened);
  lay_out(gathered_, sizes.of_gathered);
}

void KvTileReader::locate(const KvTile& tile) {
  end_ = tile.end;
  const int64_t slot_stride = cache_.rows.strides[1];
  for (const KvTile::Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
    const std::byte* row = cache_.rows.at(run->page, run->slot);
    const std::byte** lanes = table_ + run->lane;
    for (int64_t i = 0, count = run->count; i < count; ++i) lanes[i] = row + i * slot_stride;
  }
  for (int lane = 0; lane < tile.begin; ++lane) table_[lane] = table_[tile.begin];
  for (int lane = tile.end; lane < kTileKeys; ++lane) table_[lane] = table_[tile.begin];
  if (!reading_.applies_page_scales) return;
  for (int64_t& page : pages_) page = tile.runs[0].page;
  for (const KvTile::Run* run = tile.runs; run != tile.runs + tile.run_count; ++run) {
    for (int i = 0; i < run->count; ++i) pages_[run->lane + i] = run->page;
  }
}

TileRows KvTileReader::rows(Range heads, int first_lane, int lanes, Prefetcher& prefetcher) {
  TileRows rows{.rows = table_ + first_lane,
                .offset = heads.begin * cache_.rows.strides[2],
                .head_stride = cache_.rows.strides[2],
                .heads = static_cast<int>(heads.size()),
                .count = std::min(lanes, end_ - first_lane),
                .blocks = padded(cache_.channels) / kBlock};
  const int count = std::min(lanes, rows.lanes_read());
  const auto go_on_from = [&](const Stage& stage) {
    rows.rows = stage.rows;
    rows.offset = 0;
  };
  if (gathered_) {
    gather(rows, count);
    go_on_from(gathered_);
  }
  if (widened_) {
    widen(rows, count, prefetcher);
    go_on_from(widened_);
  }
  if (converted_) {
    convert(rows, count, first_lane, heads.begin);
    go_on_from(converted_);
  }
  return rows;
}

void KvTileReader::gather(const TileRows& rows, int count) {
  const int64_t group_bytes = cache_.format.bytes(cache_.group);
  if (cache_.groups_are_dense()) {
    if (group_bytes == 16) return gather_dense_groups<16>(cache_, rows, count, gathered_.rows);
    if (group_bytes == 32) return gather_dense_groups<32>(cache_, rows, count, gathered_.rows);
    return gather_dense_groups<0>(cache_, rows, count, gathered_.rows);
  }
  const int size = size_of(cache_.rows.dtype);
  for (int64_t lane = 0; lane < count; ++lane) {
    const std::byte* group = rows.rows[lane] + rows.offset;
    for (int c = 0; c < cache_.channels; c += cache_.group, group += cache_.group_stride) {
      copy_strided(group, cache_.channel_stride, gathered_.rows[lane] + cache_.format.bytes(c), size, size,
                   cache_.group_elements());
    }
  }
}

void KvTileReader::widen(const TileRows& rows, int count, Prefetcher& prefetcher) {
  with_codec(cache_.format.encoding, [&]<class AnyCodec>(AnyCodec) {
    if constexpr (IsNarrow<AnyCodec>) {
      using Codes = typename AnyCodec::Codes;
      auto loop = widen_rows<Codes, Codes::kWideType>;
      if constexpr (requires { Codes::kFloat16Unit; }) {
        if (traits_of(reading_.encoding).storage == DType::kFloat16)
          loop = widen_rows<Codes, DType::kFloat16>;
      }
      loop(rows, count, std::max(+cache_.channels, +kWidenChannels), widened_.rows[0], widened_.row_bytes,
           prefetcher);
    }
  });
}

void KvTileReader::convert(const TileRows& rows, int count, int first_lane, int64_t head) {
  alignas(kCacheLine) float buffer[PageScales::floats_for(detail::kMaxHeadSize)];
  const int64_t* pages = pages_ + first_lane;
  PageScales page{};
  for (int lane = 0; lane < count; ++lane) {
    if (reading_.applies_page_scales && (lane == 0 || pages[lane] != pages[lane - 1]))
      page = PageScales::of(cache_, pages[lane], head, buffer);
    const std::byte* codes = rows.rows[lane] + rows.offset;
    if (reading_.encoding == Encoding::kFloat32) {
      convert_row<DType::kFloat32>(codes, cache_.channels, page, converted_.rows[lane]);
    } else {
      convert_row<DType::kBFloat16>(codes, cache_.channels, page, converted_.rows[lane]);
    }
  }
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
