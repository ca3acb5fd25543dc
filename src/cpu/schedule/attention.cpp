#include "cpu/schedule/attention.h"

#include <algorithm>
#include <utility>

#include "cpu/schedule/shared_prefixes.h"

namespace attnkit::cpu {
namespace {

int64_t rows_per_head(const AttentionProblem& p, const KvSequence& kv) { return kv.tokens.size() * p.group; }

// Counts multiply-adds. Fetching a key costs about as much as using it for several rows, and setting up a
// row about as much as several keys.
double cost_of(const AttentionProblem& p, int64_t heads, int64_t rows, int64_t keys) {
  return static_cast<double>(heads * (p.keys.channels + p.values.channels)) * static_cast<double>(rows + 6) *
         static_cast<double>(keys + 16);
}

// How many splits a KV sequence is cut into. This decides the bits of the result, so it depends on nothing
// but the KV sequence itself. Each split is long enough that its states are small beside its keys, and the
// states of one head are bounded, so the workspace does not grow with queries x keys.
int64_t count_splits(int64_t rows, int64_t keys) {
  // Each split costs about as much as 25 keys, so short ones serve only to give the first few threads work.
  constexpr int64_t kShortKeys = 512;
  constexpr int64_t kMostShortSplits = 4;
  constexpr int64_t kUsualKeys = 2048;
  constexpr int64_t kLeastKeysPerRow = 8;
  constexpr int64_t kMostSplits = 64;
  constexpr int64_t kMostStates = 2048;
  const int64_t wanted = std::max(keys / kUsualKeys, std::min(keys / kShortKeys, kMostShortSplits));
  return std::max<int64_t>(
      std::min({wanted, keys / (kLeastKeysPerRow * rows), kMostSplits, kMostStates / rows}), 1);
}

// Dense attention has its rows in the lanes of vectors, unless they are too few to repay loading the keys as
// floats. Only that path has dropout.
bool takes_panel_path(const AttentionProblem& p, int64_t rows, int64_t keys) {
  return !p.addressing.has_tables() && (p.rule.dropout || rows > kMaxDecodeRows || keys <= 4 * rows);
}

struct Blocking {
  int64_t head_blocks;
  int64_t row_blocks;
  int64_t row_step = 1;  // blocks of rows start at multiples of this
};

// The rows whose queries and outputs stay in the core's cache.
int64_t row_budget(const AttentionProblem& p, int64_t fast_memory) {
  return std::clamp<int64_t>(fast_memory / (int64_t{p.keys.channels + p.values.channels} * 4), 128, 512);
}

// Items are as large as the core's cache allows, because many heads read whole pages and many rows
// share one packing, and then shrink until the threads can be balanced. No bit depends on this.
Blocking choose_blocking(const AttentionProblem& p, const AttentionItem& whole, int64_t fast_memory,
                         double thread_cost, int threads) {
  constexpr int64_t kLeastPrefillRows = 48;
  // Reading only some of a page's heads wastes a third of the bandwidth, so decode items shrink less.
  const double largest_cost = whole.prefill && threads > 1 ? thread_cost / 4 : thread_cost;
  int64_t rows = std::min(whole.rows.size(), row_budget(p, fast_memory));
  int64_t heads = std::min(row_budget(p, fast_memory) / rows, whole.kv_heads.size());
  while (cost_of(p, heads, rows, whole.keys.size() / whole.splits) > largest_cost) {
    if (heads > 1) {
      heads = ceil_div(heads, 2);
    } else if (rows >= 2 * kLeastPrefillRows) {
      rows = ceil_div(rows, 2);
    } else {
      break;
    }
  }
  return {ceil_div(whole.kv_heads.size(), heads), ceil_div(whole.rows.size(), rows)};
}

// The panel path takes an item's heads one after another, so they need no room in the cache. Many heads
// prefetch one another, and share one scan of the mask.
Blocking choose_panel_blocking(const AttentionProblem& p, const AttentionItem& whole, int64_t fast_memory,
                               double thread_cost, int threads) {
  constexpr int64_t kRowStep = 64;  // whole panels on any instruction set
  constexpr int kItemsPerThread = 16;
  const int64_t steps = ceil_div(whole.rows.size(), kRowStep);
  int64_t item_steps = std::min(steps, row_budget(p, fast_memory) / kRowStep);
  int64_t heads = whole.kv_heads.size();
  const auto exceeds = [&](int items) {
    const int64_t rows = std::min(item_steps * kRowStep, whole.rows.size());
    return threads > 1 && cost_of(p, heads, rows, whole.keys.size() / whole.splits) * items > thread_cost;
  };
  while (p.heads_share_mask_rows() && item_steps > 2 && exceeds(kItemsPerThread))
    item_steps = ceil_div(item_steps, 2);
  while (heads > 1 && exceeds(kItemsPerThread)) heads = ceil_div(heads, 2);
  while (item_steps > 1 && exceeds(kItemsPerThread / 4)) item_steps = ceil_div(item_steps, 2);
  return {ceil_div(whole.kv_heads.size(), heads), ceil_div(steps, item_steps), kRowStep};
}

// Cuts a call into items, one KV sequence or shared prefix at a time.
class Planner {
 public:
  Planner(const AttentionProblem& problem, AttentionSchedule& schedule, double total_cost)
      : p_(problem), schedule_(schedule), most_states_(kMostStateBytes / state_bytes()) {
    schedule.choose_threads(total_cost);
    thread_cost_ = total_cost / schedule.threads;
  }

  // Adds a KV sequence that shares no keys.
  void add_alone(const KvSequence& kv) {
    AttentionItem whole = whole_of(kv, rows_per_head(p_, kv), kv.keys);
    whole.splits = count_splits(kv.sequence_tokens * p_.group, kv.keys.size());
    if (whole.splits > 1 && !whole.in_panels && states_ + states_of(kv, whole.splits) > most_states_) {
      AttentionItem unsplit = whole;
      unsplit.splits = 1;
      const Blocking blocking = blocking_for(unsplit);
      const double item_cost = cost_of(p_, ceil_div(kv.kv_heads.size(), blocking.head_blocks),
                                       ceil_div(whole.rows.size(), blocking.row_blocks), kv.keys.size());
      // A longer item would leave threads idle, and the threads can have only a few of those.
      whole.in_turn = schedule_.threads == 1 || item_cost <= thread_cost_ / 2;
      schedule_.any_in_turn |= whole.in_turn;
      if (whole.in_turn) return add_items(whole, blocking, {0, 1});
    }
    if (whole.splits > 1) whole.first_state = take_states(kv, whole.splits);
    add_items(whole, blocking_for(whole), {0, whole.splits});
  }

  // Adds the keys that a KV sequence has after those that it shares, which take its first splits.
  void add_after_prefixes(const Sharer& sharer, Range keys) {
    AttentionItem whole = whole_of(sharer.kv, rows_per_head(p_, sharer.kv), keys);
    whole.splits = sharer.splits - sharer.first_split;
    const Blocking blocking = blocking_for(whole);
    whole.splits = sharer.splits;
    whole.first_state = sharer.first_state;
    add_items(whole, blocking, {sharer.first_split, sharer.splits});
  }

  void add_prefix(const AttentionSchedule::Prefix& prefix, int64_t splits) {
    const Sharer& last = prefix.sharers.back();
    AttentionItem whole = whole_of(last.kv, last.first_row + rows_per_head(p_, last.kv), prefix.keys);
    whole.splits = splits;
    whole.sharers = prefix.sharers.data();
    add_items(whole, blocking_for(whole), {0, splits});
  }

  // Returns the first of the KV sequence's partial states.
  int64_t take_states(const KvSequence& kv, int64_t splits) {
    return std::exchange(states_, states_ + states_of(kv, splits));
  }

  // The most splits that all these KV sequences can have within the budget, but at least one.
  int64_t affordable_splits(const std::vector<KvSequence>& sequences) const {
    int64_t states = 1;
    for (const KvSequence& kv : sequences) states += states_of(kv, 1);
    return std::max<int64_t>(most_states_ / states, 1);
  }

  void finish() {
    order_by_cost(schedule_.attend, schedule_);
    schedule_.shared_bytes = states_ * state_bytes();
    schedule_.phases = {{"attend", std::ssize(schedule_.attend)}};
    if (states_ > 0) schedule_.phases.push_back({"merge", std::ssize(schedule_.merge)});
  }

 private:
  // Half of the workspace that a thread keeps between calls. Past it, KV sequences take their splits in turn.
  static constexpr int64_t kMostStateBytes = 32 << 20;

  int64_t state_bytes() const { return partial_state_floats(p_.values.channels) * int64_t{sizeof(float)}; }
  int64_t states_of(const KvSequence& kv, int64_t splits) const {
    return kv.kv_heads.size() * rows_per_head(p_, kv) * splits;
  }

  AttentionItem whole_of(const KvSequence& kv, int64_t rows, Range keys) const {
    const bool in_panels = takes_panel_path(p_, rows, keys.size());
    return {.kv = kv,
            .kv_heads = kv.kv_heads,
            .rows = {0, rows},
            .keys = keys,
            .prefill = !in_panels && rows > kMaxDecodeRows,
            .in_panels = in_panels};
  }

  Blocking blocking_for(const AttentionItem& whole) const {
    const auto choose = whole.in_panels ? choose_panel_blocking : choose_blocking;
    return choose(p_, whole, schedule_.platform.fast_memory_bytes, thread_cost_, schedule_.threads);
  }

  // Cuts `whole` into items. Its keys are shared out among `splits`.
  void add_items(const AttentionItem& whole, Blocking blocking, Range splits) {
    const KvSequence& kv = whole.kv;
    const bool is_shared = whole.sharers != nullptr;
    schedule_.any_prefill |= whole.prefill;
    AttentionItem item = whole;
    for (int64_t row_block = 0; row_block < blocking.row_blocks; ++row_block) {
      const int64_t step = blocking.row_step;
      const Range steps = even_share(ceil_div(whole.rows.size(), step), blocking.row_blocks, row_block);
      item.rows = whole.rows.intersect({steps.begin * step, steps.end * step});
      while (is_shared && item.sharers->first_row + rows_per_head(p_, item.sharers->kv) <= item.rows.begin)
        ++item.sharers;
      const Range visible = is_shared
                                ? whole.keys
                                : p_.visible_keys(kv, {kv.tokens.begin + item.rows.begin / p_.group,
                                                       kv.tokens.begin + ceil_div(item.rows.end, p_.group)});
      for (item.split = splits.begin; item.split < splits.end; ++item.split) {
        item.keys = split_keys(whole.keys, splits.size(), item.split - splits.begin).intersect(visible);
        for (int64_t head_block = 0; head_block < blocking.head_blocks; ++head_block) {
          const Range heads = even_share(whole.kv_heads.size(), blocking.head_blocks, head_block);
          item.kv_heads = heads.shifted(whole.kv_heads.begin);
          item.cost = cost_of(p_, heads.size(), item.rows.size(), item.keys.size());
          int64_t& most = whole.in_panels ? schedule_.max_panel_rows : schedule_.max_rows;
          most = std::max(most, (whole.in_panels ? 1 : heads.size()) * item.rows.size());
          schedule_.attend.push_back(item);
        }
      }
      if (whole.splits == 1 || whole.in_turn || is_shared) continue;
      for (int64_t head = whole.kv_heads.begin; head < whole.kv_heads.end; ++head) {
        item.kv_heads = {head, head + 1};
        schedule_.merge.push_back(item);
      }
    }
  }

  const AttentionProblem& p_;
  AttentionSchedule& schedule_;
  int64_t most_states_;
  double thread_cost_;
  int64_t states_ = 0;
};

// A KV sequence's first splits are those of the prefixes that it shares. How its keys are split depends on
// the batch, but not on the threads.
void plan_with_shared_prefixes(const AttentionProblem& p, AttentionSchedule& schedule) {
  std::vector<KvSequence> sequences;
  p.for_each_kv_sequence([&](const KvSequence& kv) { sequences.push_back(kv); });
  const std::vector<SharedPrefix> found = find_shared_prefixes(p, sequences);

  std::vector<Sharer> own;  // each KV sequence, as it stands after the prefixes so far
  std::vector<Range> own_keys;
  for (const KvSequence& kv : sequences) {
    own.push_back({kv, 0, 0, 0, 0});
    own_keys.push_back(kv.keys);
  }
  std::vector<int64_t> prefix_splits;
  double total_cost = 0;
  for (const SharedPrefix& prefix : found) {
    std::vector<Sharer> sharers;
    int64_t rows = 0;
    for (const int64_t index : prefix.sequences) {
      sharers.push_back(own[index]);
      sharers.back().first_row = std::exchange(rows, rows + rows_per_head(p, sequences[index]));
    }
    prefix_splits.push_back(count_splits(rows, prefix.keys.size()));
    for (const int64_t index : prefix.sequences) {
      own[index].first_split += prefix_splits.back();
      own_keys[index].begin = prefix.keys.end;
    }
    total_cost += cost_of(p, sharers[0].kv.kv_heads.size(), rows, prefix.keys.size());
    schedule.prefixes.push_back({std::move(sharers), prefix.keys});
  }
  for (size_t i = 0; i < own.size(); ++i) {
    total_cost +=
        cost_of(p, sequences[i].kv_heads.size(), rows_per_head(p, sequences[i]), own_keys[i].size());
  }

  Planner planner(p, schedule, total_cost);
  const int64_t most_splits = planner.affordable_splits(sequences);
  for (size_t i = 0; i < own.size(); ++i) {
    Sharer& sharer = own[i];
    if (sharer.first_split == 0) {
      planner.add_alone(sharer.kv);
      continue;
    }
    sharer.splits = sharer.first_split +
                    std::min(count_splits(rows_per_head(p, sharer.kv), own_keys[i].size()), most_splits);
    sharer.first_state = planner.take_states(sharer.kv, sharer.splits);
    planner.add_after_prefixes(sharer, own_keys[i]);
  }
  for (size_t i = 0; i < found.size(); ++i) {
    for (size_t member = 0; member < found[i].sequences.size(); ++member) {
      Sharer& sharer = schedule.prefixes[i].sharers[member];
      sharer.first_state = own[found[i].sequences[member]].first_state;
      sharer.splits = own[found[i].sequences[member]].splits;
    }
    planner.add_prefix(schedule.prefixes[i], prefix_splits[i]);
  }
  planner.finish();
}

}  // namespace

Range split_keys(Range keys, int64_t splits, int64_t split) {
  const int64_t first_tile = keys.begin / kTileKeys;
  const Range tiles = even_share(ceil_div(keys.end, kTileKeys) - first_tile, splits, split);
  return keys.intersect({(first_tile + tiles.begin) * kTileKeys, (first_tile + tiles.end) * kTileKeys});
}

void order_by_cost(std::vector<AttentionItem>& items, const Schedule& schedule) {
  if (schedule.threads == 1) return;
  std::stable_sort(items.begin(), items.end(), [](const auto& a, const auto& b) { return a.cost > b.cost; });
}

void AttentionSchedule::check_serves(const AttentionProblem& p) const {
  const auto page_of = [&](const Sharer& sharer, int64_t entry) {
    return p.addressing.page_of(sharer.kv.sequence, sharer.kv.kv_heads.begin, entry);
  };
  for (const auto& [sharers, keys] : prefixes) {
    const Range entries{keys.begin / p.addressing.page_size, ceil_div(keys.end, p.addressing.page_size)};
    for (const Sharer& sharer : sharers) {
      for (int64_t entry = entries.begin; entry < entries.end; ++entry) {
        if (page_of(sharer, entry) == page_of(sharers[0], entry)) continue;
        detail::Checker(op).fail("plan was made for tables in which sequences ", sharers[0].kv.sequence,
                                 " and ", sharer.kv.sequence, " share entry ", entry,
                                 ", but needs to be made for these");
      }
    }
  }
}

std::shared_ptr<AttentionSchedule> make_schedule(const AttentionProblem& p, const Platform& platform) {
  p.refuse_if(p.rule.dropout && p.addressing.has_tables(), "dropout");
  auto schedule = std::make_shared<AttentionSchedule>(p.name(), platform);
  if (p.share_prefixes) {
    plan_with_shared_prefixes(p, *schedule);
    return schedule;
  }
  double total_cost = 0;
  p.for_each_kv_sequence([&](const KvSequence& kv) {
    total_cost += cost_of(p, kv.kv_heads.size(), rows_per_head(p, kv), kv.keys.size());
  });
  Planner planner(p, *schedule, total_cost);
  p.for_each_kv_sequence([&](const KvSequence& kv) { planner.add_alone(kv); });
  planner.finish();
  return schedule;
}

}  // namespace attnkit::cpu
