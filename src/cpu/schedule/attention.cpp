#include "cpu/schedule/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "cpu/schedule/attention_blocking.h"
#include "cpu/schedule/shared_prefixes.h"

namespace attnkit::cpu {
namespace {

int64_t rows_per_head(const AttentionProblem& p, const KvSequence& kv) { return kv.tokens.size() * p.group; }

// How many splits a KV sequence is cut into. This decides the bits of the result, so it depends on nothing
// but the KV sequence itself. Each split is long enough that its states are small beside its keys, and the
// states of one head are bounded, so the workspace does not grow with queries x keys.
int64_t count_splits(int64_t rows, int64_t keys, bool in_panels = false) {
  constexpr int64_t kMostSplits = 64;
  constexpr int64_t kMostStates = 2048;
  // A split costs about as much as 15 keys, so there are only as many short ones as 64 threads need,
  // which share out the heads or the rows too. On the panel path it costs more, since each is an item of its
  // own.
  const int64_t shortest = in_panels ? 0 : std::min<int64_t>(keys / 256, rows > kMaxDecodeRows ? 8 : 32);
  const int64_t wanted = std::max({shortest, std::min<int64_t>(keys / 512, in_panels ? 4 : 16), keys / 2048});
  const int64_t least_keys_per_row = in_panels ? 8 : 2;
  return std::max<int64_t>(
      std::min({wanted, keys / (least_keys_per_row * rows), kMostSplits, kMostStates / rows}), 1);
}

// AMX multiplies 16 rows in the time of one, so packing pays once the decode path would need a second pass
// over the keys. That holds where the packed GEMMs run on it and read the cache as it is.
int64_t most_decode_rows(const AttentionProblem& p, Isa isa) {
  const auto is_plain = [](const detail::Cache& cache) {
    return detail::values_per_element(cache.format.encoding) == 1 && !cache.format.scale_per_page();
  };
  const bool is_narrow = p.query.dtype == DType::kBFloat16 || p.int8_query;
  return isa == Isa::kAmx && is_narrow && p.addressing.has_tables() && is_plain(p.keys) && is_plain(p.values)
             ? 4
             : kMaxDecodeRows;
}

// Dense attention has its rows in the lanes of vectors, unless they are too few to repay loading the keys as
// floats. Only that path has dropout.
bool takes_panel_path(const AttentionProblem& p, int64_t rows, int64_t keys) {
  return !p.addressing.has_tables() && (p.rule.dropout || rows > kMaxDecodeRows || keys <= 4 * rows);
}

// Cuts a call into items, one KV sequence or shared prefix at a time.
class Planner {
 public:
  Planner(const AttentionProblem& problem, AttentionSchedule& schedule, double total_cost)
      : p_(problem),
        schedule_(schedule),
        most_states_(kMostStateBytes / state_bytes()),
        later_cost_(total_cost) {
    schedule.choose_threads(total_cost);
    thread_cost_ = total_cost / schedule.threads;
  }

  // Adds a KV sequence that shares no keys.
  void add_alone(const KvSequence& kv) {
    AttentionItem whole = whole_of(kv, rows_per_head(p_, kv), kv.keys);
    whole.splits = count_splits(kv.sequence_tokens * p_.group, kv.keys.size(), whole.in_panels);
    whole.cut_splits = {0, whole.splits};
    const Blocking blocking = blocking_for(whole, states_ + states_of(kv, whole.splits) > most_states_);
    whole.in_turn = whole.splits > 1 && blocking.runs == 1;
    schedule_.any_in_turn |= whole.in_turn;
    if (blocking.runs > 1) whole.first_state = take_states(kv, whole.splits);
    add_items(whole, blocking);
    if (blocking.runs > 1) add_merges(whole);
  }

  // Adds the keys that a KV sequence has after those that it shares, which take its first splits.
  void add_after_prefixes(const Sharer& sharer, Range keys) {
    AttentionItem whole = whole_of(sharer.kv, rows_per_head(p_, sharer.kv), keys);
    whole.splits = sharer.splits;
    whole.cut_splits = {sharer.first_split, sharer.splits};
    whole.first_state = sharer.first_state;
    add_items(whole, blocking_for(whole));
    add_merges(whole);
  }

  void add_prefix(const AttentionSchedule::Prefix& prefix, int64_t splits) {
    const Sharer& last = prefix.sharers.back();
    AttentionItem whole = whole_of(last.kv, last.first_row + rows_per_head(p_, last.kv), prefix.keys);
    whole.splits = splits;
    whole.cut_splits = {0, splits};
    whole.sharers = prefix.sharers.data();
    add_items(whole, blocking_for(whole));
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
  // Past this, KV sequences take their splits in turn. It can change bits, so it does not follow the threads.
  static constexpr int64_t kMostStateBytes = kept_workspace_bytes(1) / 2;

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
            .cut_keys = keys,
            .prefill = !in_panels && rows > most_decode_rows(p_, schedule_.platform.isa),
            .in_panels = in_panels};
  }

  Blocking blocking_for(const AttentionItem& whole, bool saves_states = false) {
    later_cost_ -= cost_of(p_, whole.kv_heads.size(), whole.rows.size(), whole.keys.size());
    return choose_blocking(
        p_, whole,
        {schedule_.platform.fast_memory_bytes, schedule_.threads, thread_cost_, later_cost_, saves_states});
  }

  void add_items(const AttentionItem& whole, Blocking blocking) {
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
      for (int64_t index = 0; index < blocking.runs; ++index) {
        const Range run =
            even_share(whole.cut_splits.size(), blocking.runs, index).shifted(whole.cut_splits.begin);
        item.split = run.begin;
        item.run = run.size();
        item.keys = whole.keys_of(run.begin).hull(whole.keys_of(run.end - 1)).intersect(visible);
        for (int64_t head_block = 0; head_block < blocking.head_blocks; ++head_block) {
          const Range heads = even_share(whole.kv_heads.size(), blocking.head_blocks, head_block);
          item.kv_heads = heads.shifted(whole.kv_heads.begin);
          item.cost = cost_of(p_, heads.size(), item.rows.size(), item.keys.size());
          int64_t& most = whole.in_panels ? schedule_.max_panel_rows : schedule_.max_rows;
          most = std::max(most, (whole.in_panels ? 1 : heads.size()) * item.rows.size());
          schedule_.attend.push_back(item);
        }
      }
    }
  }

  // A sequence's merge is shared by about as many threads as attend to it.
  void add_merges(const AttentionItem& whole) {
    constexpr int64_t kMostRows = 256;
    const double head_threads = cost_of(p_, 1, whole.rows.size(), whole.kv.keys.size()) / thread_cost_;
    const int64_t blocks = std::clamp<int64_t>(std::lround(head_threads),
                                               ceil_div(whole.rows.size(), kMostRows), whole.rows.size());
    AttentionItem item = whole;
    for (int64_t head = whole.kv_heads.begin; head < whole.kv_heads.end; ++head) {
      item.kv_heads = {head, head + 1};
      for (int64_t block = 0; block < blocks; ++block) {
        item.rows = even_share(whole.rows.size(), blocks, block);
        schedule_.merge.push_back(item);
      }
    }
  }

  const AttentionProblem& p_;
  AttentionSchedule& schedule_;
  int64_t most_states_;
  double later_cost_;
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

Range AttentionItem::keys_of(int64_t index) const {
  return split_keys(cut_keys, cut_splits.size(), index - cut_splits.begin).intersect(keys);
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
