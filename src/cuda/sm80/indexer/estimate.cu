// The indexer's first step: every key's score, on the tensor cores.

#include "cuda/sm80/gemm.h"
#include "cuda/sm80/indexer/indexer.h"

namespace attnkit::cuda {
namespace {

constexpr int kTileKeys = 128;  // each has a thread
constexpr int kMostBlockKeys = 8 * kTileKeys;
constexpr int kTileHeads = 64;
constexpr int kChunkBytes = 256;

// Where the arrays that every call needs lie. In the fixed kernel they are constants.
template <class T>
struct EstimateMemory {
  Shared<LocatedRow> rows;  // the block's, and then a tile of none
  Shared<float> weights;
  Tile<T> queries;
  Tile<T> keys;  // of two tiles in the fixed kernel
  int bytes = 0;

  EstimateMemory() = default;
  constexpr EstimateMemory(int width, bool is_fixed) {
    SharedLayout layout;
    rows = layout.array<LocatedRow>(kMostBlockKeys + kTileKeys);
    weights = layout.array<float>(kTileHeads);
    queries = layout.tile<T>(kTileHeads, width);
    keys = layout.tile<T>((is_fixed ? 2 : 1) * kTileKeys, width);
    bytes = layout.bytes();
  }
};

template <class T>
struct EstimateArguments {
  Indexer indexer;
  int block_keys;
  EstimateMemory<T> memory;
  // These follow `memory`, if the keys are codes.
  Shared<RowScales> scales;
  ChannelScales channels;
};

template <class T>
ATTNKIT_DEVICE float largest_in_row(const T* row, int channels) {
  float largest = 0;
  uint32_t largest_pair = 0;
#pragma unroll(kIsFloat32 <T> ? 2 : 16)
  for (int c = 0; c < channels; c += kVectorElements<T>) {
    const auto vector = element<Words<4>>(row + c);
#pragma unroll
    for (const uint32_t word : vector.at) {
      if constexpr (kIsFloat32<T>) {
        largest = fmaxf(largest, fabsf(__uint_as_float(word)));
      } else {
        largest_pair = ptx::larger_magnitudes(T{}, largest_pair, word);
      }
    }
  }
  if constexpr (!kIsFloat32<T>) {
    const Floats<2> halves = Floats<2>::load<T>(&largest_pair);
    largest = fmaxf(halves.at[0], halves.at[1]);
  }
  return largest;
}

// A block scores some keys of one list, and each warp has 32 keys of a tile to itself. They are the GEMM's
// rows, so that the sum over the heads stays within a quad. In the fixed kernel the queries stay, and the
// warps never meet.
template <class T, int Width>
class EstimateBlock {
 public:
  ATTNKIT_DEVICE explicit EstimateBlock(const EstimateArguments<T>& a)
      : a_(a), x_(a.indexer), p_(a.indexer.p) {}

  ATTNKIT_DEVICE void run() {
    int64_t span = blockIdx.x;
    const int64_t index = peel(span, x_.lists);
    const Indexer::List list = x_.list(index);
    const int64_t begin = span * a_.block_keys;
    if (begin >= list.keys) return;
    const int count = static_cast<int>(smaller(list.keys - begin, a_.block_keys));
    locate(list, begin, count);
    if constexpr (kIsFixed) {
      start_keys(0, 0);
      load_queries(list, 0, 0);
    }
    Estimate* estimates = x_.estimates + index * p_.addressing.capacity + begin;
#pragma unroll 1
    for (int first = 0; first < count; first += kTileKeys) {
      Floats<Dots::kSlots> scores{};
      float largest = 0;
      if constexpr (kIsFixed) {
        Dots dots;
        start_keys(first + kTileKeys, 0);
        ptx::wait_for_groups<1>();
        largest = multiply(dots, first, 0);
        add_heads(scores, dots);
      } else {
        largest = score_in_chunks(list, first, scores);
      }
      // Lane 8 s + r gets the score of slot s from quad r.
      float own = 0;
#pragma unroll
      for (int slot = 0; slot < Dots::kSlots; ++slot) {
        const float score = __shfl_sync(~0U, sum_of_lanes<kQuad>(scores.at[slot]), lane_index() % 8 * kQuad);
        if (lane_index() / 8 == slot) own = score;
      }
      if (const int key = first + thread_index(); key < count) estimates[key] = {own, largest};
    }
    ptx::wait_for_copies();
  }

 private:
  static constexpr bool kIsFixed = Width != kAnyWidth;
  static constexpr int kChunk = kChunkBytes / sizeof(T);
  using Dots = Sums<2, kTileHeads / 8>;

  ATTNKIT_DEVICE EstimateMemory<T> memory() const {
    if constexpr (kIsFixed) {
      constexpr EstimateMemory<T> kFixed(Width, true);
      return kFixed;
    } else {
      return a_.memory;
    }
  }

  ATTNKIT_DEVICE Chunk chunk_of(int index) const { return Chunk::of(p_.keys.channels, index, kChunk); }

  // The warp's rows of the tile from key `first` on.
  ATTNKIT_DEVICE Tile<T> own_keys(int first) const {
    return memory().keys.from((kIsFixed ? first & kTileKeys : 0) + warp_index() * kWarp);
  }

  ATTNKIT_DEVICE auto key_copy(int first, int chunk) const {
    return TileCopy<T, kWarp, kWarp, Width>(own_keys(first), x_.key_layout, chunk_of(chunk));
  }

  // Each warp reads the tables for its own keys of all the tiles.
  ATTNKIT_DEVICE void locate(const Indexer::List& list, int64_t begin, int count) const {
#pragma unroll 2
    for (int k = thread_index(); k < round_up(count, kTileKeys) + kTileKeys; k += kTileKeys) {
      const Place place = k < count ? x_.key_place(list, begin + k) : kNowhere;
      memory().rows[k] = row_at(p_.keys, place, list.kv.kv_head);
      if (x_.key_layout.is_narrow) a_.scales[k] = RowScales(p_.keys, place, list.kv.kv_head);
    }
  }

  ATTNKIT_DEVICE void start_keys(int first, int chunk) const {
    const LocatedRow* rows = &memory().rows[first + warp_index() * kWarp];
    __syncwarp();
    key_copy(first, chunk).start([&](int k) { return rows[k].source(); });
    ptx::commit_copies();
  }

  // It waits for the keys that have been started too.
  ATTNKIT_DEVICE void load_queries(const Indexer::List& list, int head, int chunk) const {
    const int heads = static_cast<int>(p_.group) - head;
    __syncthreads();
    TileCopy<T, kTileHeads, kTileKeys, Width>(memory().queries, x_.query_layout, chunk_of(chunk))
        .start(StridedRows{p_.query.at(list.kv.sequence, list.token, list.first_head + head),
                           p_.query.strides[2], heads});
    if (const int h = thread_index(); h < kTileHeads)
      memory().weights[h] = h < heads ? number(x_.weights, list.token, list.first_head + head + h) : 0;
    a_.channels.fill(p_.keys, list.kv.kv_head, chunk_of(chunk));
    ptx::wait_for_copies();
    __syncthreads();
  }

  // Adds a chunk's part of the dot products, and returns the largest magnitude in it of the thread's key.
  ATTNKIT_DEVICE float multiply(Dots& dots, int first, int chunk) const {
    if (x_.key_layout.is_narrow)
      key_copy(first, chunk)
          .template expand<kIsFixed ? 2 : 1>(p_.keys, a_.channels, &a_.scales[first + warp_index() * kWarp]);
    __syncwarp();
    const int width = kIsFixed ? Width : chunk_of(chunk).width;
    add_qk<Width>(dots, own_keys(first), memory().queries, width);
    return largest_in_row(own_keys(first).at(lane_index()), width);
  }

  // Unlike fmaxf, this relu keeps a NaN.
  ATTNKIT_DEVICE void add_heads(Floats<Dots::kSlots>& scores, Dots& dots) const {
    Spread<1, Dots::kLaneColumns, kQuad> weights;
    weights.add_to_slot(0, memory().weights.data());
    dots.for_each([&](int slot, int i, float dot) {
      scores.at[slot] = fmaf(-weights.at[0][i], ptx::at_most_zero(-dot), scores.at[slot]);
    });
  }

  ATTNKIT_DEVICE float score_in_chunks(const Indexer::List& list, int first,
                                       Floats<Dots::kSlots>& scores) const {
    const int chunks = (p_.keys.channels + kChunk - 1) / kChunk;
    const bool queries_stay = chunks == 1 && p_.group <= kTileHeads;
    float largest = 0;
    for (int head = 0; head < p_.group; head += kTileHeads) {
      Dots dots;
      for (int chunk = 0; chunk < chunks; ++chunk) {
        start_keys(first, chunk);
        if (!queries_stay || first == 0) load_queries(list, head, chunk);
        ptx::wait_for_copies();
        largest = fmaxf(largest, multiply(dots, first, chunk));
      }
      add_heads(scores, dots);
    }
    return largest;
  }

  const EstimateArguments<T>& a_;
  const Indexer& x_;
  const detail::AttentionProblem& p_;
};

template <class T, int Width>
__global__ void __launch_bounds__(kTileKeys, 2) estimate(const __grid_constant__ EstimateArguments<T> a) {
  EstimateBlock<T, Width>(a).run();
}

template <class T>
void launch_for(const Indexer& x, Launcher& launcher) {
  constexpr int kChunk = kChunkBytes / sizeof(T);
  const detail::AttentionProblem& p = x.p;
  EstimateArguments<T> a{x, kMostBlockKeys, {}, {}, {}};
  const auto lay_out = [&](int width, bool is_fixed) {
    a.memory = {width, is_fixed};
    SharedLayout layout(a.memory.bytes);
    a.scales = layout.array<RowScales>(x.key_layout.is_narrow ? kMostBlockKeys + kTileKeys : 0);
    a.channels = ChannelScales(layout, x.key_layout.is_narrow ? width : 0);
    return layout.bytes();
  };
  const auto blocks = [&] { return x.lists * ceil_div(p.addressing.capacity, a.block_keys); };
  while (a.block_keys > kTileKeys && blocks() < 2 * int64_t{launcher.multiprocessors()}) a.block_keys /= 2;
  if constexpr (!kIsFloat32<T>) {
    const int bytes = lay_out(kChunk, true);
    if (x.query_layout.suits(kChunk) && x.key_layout.suits(kChunk) && p.group <= kTileHeads &&
        bytes <= launcher.shared_limit())
      return launcher.launch(estimate<T, kChunk>, blocks(), kTileKeys, bytes, a);
  }
  const int bytes = lay_out(smaller(p.keys.channels, kChunk), false);
  launcher.launch(estimate<T, kAnyWidth>, blocks(), kTileKeys, bytes, a);
}

}  // namespace

void launch_estimate(const Indexer& x, Launcher& launcher) {
  with_element(x.p.query.dtype, [&]<class T>(T) { launch_for<T>(x, launcher); });
}

}  // namespace attnkit::cuda
