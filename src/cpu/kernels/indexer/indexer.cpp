// The indexer's loop over one item. It scores each tile on attention's GEMM, bounds the rounding
// error of those scores, and offers them to each token's shortlist.

#include <new>

#include "cpu/kernels/attention/prefetch_planner.h"
#include "cpu/kernels/attention/rows.h"
#include "cpu/kernels/attention/tile_reader.h"
#include "cpu/kernels/entry_points.h"
#include "cpu/kernels/gemm/registry.h"
#include "cpu/kernels/indexer/exact_scores.h"
#include "cpu/scalar/selection.h"

namespace attnkit::cpu::ATTNKIT_ISA {
namespace {

using detail::IndexerProblem;

constexpr int kTileVectors = kTileKeys / kLanes;

// A token's score for a key is off by at most relative * |key| + absolute.
struct ErrorBound {
  float relative;
  float absolute;
};

struct Scratch {
  template <class Gemm>
  Scratch(Gemm /*gemm*/, const IndexerProblem& p, const IndexerSchedule& schedule, Arena& arena) {
    const int64_t max_rows = schedule.max_tokens * p.group;
    const int channels = padded(p.keys.channels);
    rows = arena.take<Row>(max_rows);
    queries = arena.take<float>(max_rows * Gemm::a_words(channels));
    weights = arena.take<float>(max_rows);
    dots = arena.take<float>(int64_t{kBlockRows<Gemm>} * kTileKeys);
    packed_keys = arena.take<float>(Gemm::b_words(channels, kTileKeys));
    staging = arena.take<std::byte>(KvTileReader::staging_bytes(p.keys, reading_for_indexer(p).keys));
    bounds = arena.take<ErrorBound>(schedule.max_tokens);
    shortlists = arena.take<Shortlist>(schedule.max_tokens);
    lists = arena.take<std::byte>(schedule.max_tokens * schedule.list_bytes());
    spare = arena.take<Candidate>(schedule.list_capacity);
    exact = arena.take<double>(ExactScores::doubles_needed(p));
  }

  Row* rows;
  float* queries;
  float* weights;
  float* dots;
  float* packed_keys;
  std::byte* staging;
  ErrorBound* bounds;
  Shortlist* shortlists;
  std::byte* lists;
  Candidate* spare;
  double* exact;
};

template <class Gemm>
class IndexerRun {
 public:
  IndexerRun(const IndexerProblem& problem, const AttentionItem& item, const Scratch& scratch)
      : p_(problem),
        item_(item),
        scratch_(scratch),
        reading_(reading_for_indexer(problem)),
        packers_(packers_for(Gemm::kOperands, reading_.keys.encoding)),
        queries_{scratch.queries, Gemm::a_words(padded(problem.keys.channels))},
        first_token_(first_token(problem, item)),
        exact_(problem, item, scratch.exact) {}

  void run(const IndexerSchedule& schedule, std::byte* shared) {
    const int64_t tokens = item_.rows.size() / p_.group;
    [[maybe_unused]] const typename Gemm::ThreadSetup setup;
    PrefetchPlanner planner(p_, item_, reading_, Gemm::kTile);
    KvTileWalk walk(p_, item_, item_.keys);
    planner.before_item(walk.following());
    load_queries(p_, item_, QueryPacking::of<Gemm>(packers_.depth_order, true),
                 {scratch_.rows, queries_, {}});
    const bool is_split = item_.splits > 1;
    const auto split_of = [&](int64_t t) { return item_.first_state + t * item_.splits + item_.split; };
    for (int64_t t = 0; t < tokens; ++t) {
      std::byte* list =
          is_split ? shared + schedule.split_list(split_of(t)) : scratch_.lists + t * schedule.list_bytes();
      const int64_t capacity = is_split ? schedule.split_capacity : schedule.list_capacity;
      new (scratch_.shortlists + t) Shortlist(list, scratch_.spare, capacity, p_.top_k);
      load_weights_and_bound(t);
    }
    KvTileReader keys(p_.keys, reading_.keys, scratch_.staging);
    while (const KvTile* tile = walk.next()) {
      keys.locate(*tile);
      planner.before_tile(walk.following());
      const TileRows rows = keys.rows(item_.kv_heads, 0, kTileKeys, planner.prefetcher());
      score_tile(*tile, packers_.b_columns(rows, scratch_.packed_keys), planner.prefetcher());
    }
    for (int64_t t = 0; t < tokens; ++t) {
      const int64_t token = first_token_ + t;
      Shortlist& shortlist = scratch_.shortlists[t];
      if (!is_split) {
        write_ranks(p_, token, item_.kv_heads.begin, {0, p_.top_k},
                    shortlist.finish(exact_.for_token(token)));
      } else if (schedule.samples > 0) {
        auto* samples = reinterpret_cast<uint32_t*>(shared + schedule.split_samples(split_of(t)));
        shortlist.take_samples({samples, static_cast<size_t>(schedule.samples)});
      }
    }
  }

 private:
  // A sum of n terms in fp32 is off by at most n * 2^-24 of the sum of their magnitudes, which for a dot
  // product is at most |q| |k|. This allows twice that, which covers BFDOT's rounding to odd, and also the
  // rounding of a query to whole numbers and anything flushed to zero.
  void load_weights_and_bound(int64_t t) {
    constexpr double kFlushed = 0x1p-100;
    const int channels = p_.keys.channels;
    const double rounding = static_cast<double>(channels + p_.group + 8) * 0x1p-23;
    const double fixed_point = Gemm::kIsInteger ? 0.6 * __builtin_sqrt(channels) : 0;
    double relative = 0;
    double absolute = kFlushed;
    for (int64_t member = 0; member < p_.group; ++member) {
      const int64_t row = t * p_.group + member;
      scratch_.weights[row] = p_.weights.number(first_token_ + t, item_.kv_heads.begin * p_.group + member);
      // The factor allows for the norm's own rounding. So large a query could overflow a product to -inf,
      // which the relu would then hide.
      const double norm = scratch_.rows[row].query_norm;
      const double length = norm < 1e18 ? 1.001 * norm + fixed_point : __builtin_inf();
      const double weight = __builtin_fabs(scratch_.weights[row]);
      relative +=
          weight *
          (__builtin_fabs(scratch_.rows[row].rule.dot_scale) * (rounding * length + fixed_point) + kFlushed);
      absolute += weight * kFlushed;
    }
    scratch_.bounds[t] = {static_cast<float>(relative + kFlushed), static_cast<float>(absolute)};
  }

  [[gnu::flatten]] void score_tile(const KvTile& tile, const PackedB& keys, Prefetcher& prefetcher) {
    static_assert(detail::kScalesArePerChannelTokenOrPage);
    const bool scaled = p_.keys.format.scale_per_token();
    float key_norm = Gemm::largest_column_norm(keys);
    if (scaled) {
      tile.load_per_slot(p_.keys.scale, item_.kv_heads.begin, key_scales_);
      key_norm *= largest_magnitude(key_scales_, tile.end);
    }
    const Matrix dots{scratch_.dots, kTileKeys};
    alignas(kCacheLine) float totals[kTileKeys] = {};
    for (int64_t first = 0, token = 0; first < item_.rows.size(); first += kBlockRows<Gemm>) {
      const int64_t end = std::min(first + kBlockRows<Gemm>, item_.rows.size());
      Gemm::multiply(queries_.at(first, 0), static_cast<int>(end - first), keys, {dots}, prefetcher);
      for (int64_t row = first; row < end;) {
        const int64_t token_end = (token + 1) * p_.group;
        const Range heads{row, std::min(+end, +token_end)};
        if (p_.keys.format.quantized()) {
          add_heads<true>(heads, dots.at(row - first, 0), scaled, totals);
        } else {
          add_heads<false>(heads, dots.at(row - first, 0), scaled, totals);
        }
        row = heads.end;
        if (row < token_end) break;
        offer(token++, tile, totals, key_norm);
        __builtin_memset(totals, 0, sizeof totals);
      }
    }
  }

  template <bool Quantized>
  void add_heads(Range rows, Matrix dots, bool scaled, float* totals) const {
    Vec sums[kTileVectors];
    unroll<kTileVectors>([&](auto v) { sums[v] = load(totals + v * kLanes); });
    for (int64_t row = rows.begin; row < rows.end; ++row, dots = dots.at(1, 0)) {
      const Vec weight = splat(scratch_.weights[row]);
      const Vec dot_scale = splat(scratch_.rows[row].rule.dot_scale);
      unroll<kTileVectors>([&](auto v) {
        Vec dot = load(dots.data + v * kLanes);
        if (Quantized) dot *= dot_scale;
        if (Quantized && scaled) dot *= load(key_scales_ + v * kLanes);
        // The relu must not hide an overflow, so its floor is dot * 0, which is NaN then.
        sums[v] = fma(weight, max(Quantized ? dot * 0.0F : Vec{}, dot), sums[v]);
      });
    }
    unroll<kTileVectors>([&](auto v) { store(totals + v * kLanes, sums[v]); });
  }

  void offer(int64_t t, const KvTile& tile, const float* scores, float key_norm) {
    const Range keys = scratch_.rows[t * p_.group].rule.keys.intersect(tile.keys());
    if (keys.empty()) return;
    const float error = scratch_.bounds[t].relative * key_norm + scratch_.bounds[t].absolute;
    scratch_.shortlists[t].offer(scores + (keys.begin - tile.first_key), keys, error,
                                 exact_.for_token(first_token_ + t));
  }

  const IndexerProblem& p_;
  const AttentionItem& item_;
  const Scratch& scratch_;
  Reading reading_;
  const Packers& packers_;
  Matrix queries_;
  int64_t first_token_;
  ExactScores exact_;
  float key_scales_[kTileKeys + kLanes] = {};
};

void select(const IndexerProblem& p, const IndexerSchedule& schedule, const Task& task,
            const Scratch& scratch) {
  const bool is_in_parts = !schedule.parts.empty();
  const IndexerSchedule::Part part =
      is_in_parts ? schedule.parts[task.item] : IndexerSchedule::Part{task.item, 0};
  const SplitToken& token = schedule.split_tokens[part.token];
  ExactScores exact(p, token.item, scratch.exact);
  const Selection selection{p,
                            schedule,
                            token,
                            task.shared,
                            scratch.lists,
                            scratch.spare,
                            exact.for_token(first_token(p, token.item))};
  if (!is_in_parts) return selection.merge();
  task.phase == 1 ? selection.rescore(part.index) : selection.rank(part.index);
}

}  // namespace

template <>
void reserve_workspace(const IndexerProblem& problem, IndexerSchedule& schedule) {
  Arena counter;
  with_micro_kernel(reading_for_indexer(problem).operands, [&](auto gemm) {
    [[maybe_unused]] const Scratch counted(gemm, problem, schedule, counter);
  });
  schedule.scratch_bytes = counter.used();
}

template <>
void run_task(const IndexerProblem& problem, const IndexerSchedule& schedule, const Task& task) {
  with_micro_kernel(reading_for_indexer(problem).operands, [&]<class Gemm>(Gemm gemm) {
    Arena arena(task.scratch);
    const Scratch scratch(gemm, problem, schedule, arena);
    if (task.phase > 0) return select(problem, schedule, task, scratch);
    IndexerRun<Gemm>(problem, schedule.score[task.item], scratch).run(schedule, task.shared);
  });
}

}  // namespace attnkit::cpu::ATTNKIT_ISA
