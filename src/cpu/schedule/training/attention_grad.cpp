#include "cpu/schedule/training/attention_grad.h"

#include <algorithm>

#include "cpu/schedule/training/strips.h"

namespace attnkit::cpu {
namespace {

// The tiles decide the order of each sum, so they depend on the length alone.
Tiling tiles_of(int64_t length) {
  constexpr int64_t kShortest = 256;
  constexpr int64_t kMostTiles = 32;
  const int64_t tiles = std::clamp<int64_t>(length / kShortest, 1, kMostTiles);
  return {length, round_up(ceil_div(std::max<int64_t>(length, 1), tiles), kTileKeys)};
}

using Sequence = GradSequence;

// Lists the sequences that have gradients, the costliest first.
std::vector<Sequence> list_sequences(const AttentionGradProblem& p) {
  std::vector<Sequence> sequences;
  Range tokens;
  for (int64_t index = 0; index < p.layout.sequences && p.layout.tokens + p.addressing.capacity > 0;
       ++index) {
    tokens = p.layout.tokens_after(tokens, index);
    const int64_t keys = p.addressing.length(index, 0);
    if (tokens.size() + keys == 0) continue;
    sequences.push_back({index, tokens, tiles_of(tokens.size()), tiles_of(keys)});
    sequences.back().head_cost =
        static_cast<double>(p.group * (3 * p.keys.channels + 2 * p.values.channels)) *
        static_cast<double>((tokens.size() + 1) * (keys + 1));
  }
  std::ranges::stable_sort(sequences, std::greater{},
                           [](const Sequence& s) { return std::pair(s.order.phases(), s.head_cost); });
  return sequences;
}

// The mask of a sequence that is one block stays in the cache from head to head, and needs no phase.
void add_scans(std::vector<Sequence>& sequences, AttentionGradSchedule& schedule) {
  for (Sequence& sequence : sequences) {
    if (sequence.order.phases() == 1) break;
    sequence.first_span = schedule.spans;
    schedule.spans += sequence.queries.size * sequence.keys.count();
    const Tiling tokens{sequence.queries.size, kTileKeys};
    for (int64_t tile = 0; tile < tokens.count(); ++tile) {
      schedule.scans.push_back(
          {sequence.index, tokens.size, tokens.tile(tile), sequence.keys, sequence.first_span});
    }
  }
  if (!schedule.scans.empty()) schedule.phases.push_back({"scan the mask", std::ssize(schedule.scans)});
}

// Collects the heads of a wave, and then lists their blocks phase by phase.
class Wave {
 public:
  Wave(const AttentionGradProblem& p, AttentionGradSchedule& schedule) : p_(p), s_(schedule) {}

  // Returns how many of the heads it took, which then share their items.
  int64_t add(const Sequence& sequence, Range heads) {
    Member member{&sequence, {heads.begin, heads.begin}, rows_, std::ssize(s_.planes)};
    do {
      const int64_t first = member.heads.end++ * p_.group;
      if (!p_.grad_mask) continue;
      s_.add_plane(plane_for(p_.grad_mask, sequence.index, {first, first + p_.group}, sequence.queries,
                             {1, 1}, sequence.keys.size));
    } while (member.heads.end < heads.end && !has_most_planes());
    members_.push_back(member);

    const int64_t query_rows = sequence.queries.tile(0).size() * p_.group;
    s_.most_query_rows = std::max(s_.most_query_rows, query_rows);
    if (sequence.keys.count() > 1) {
      rows_.queries += sequence.queries.size * p_.group;
    } else {
      s_.scratch_rows.queries = std::max(s_.scratch_rows.queries, query_rows);
    }
    if (sequence.queries.count() > 1) {
      rows_.keys += sequence.keys.size;
    } else {
      s_.scratch_rows.keys = kTileKeys;
    }
    if (sequence.order.phases() > 1) blocks_ += sequence.order.blocks_a_phase();
    return member.heads.size();
  }

  // Counts only those of heads with several phases. The others keep no sums in the shared workspace.
  int64_t blocks_a_phase() const { return blocks_; }
  bool has_most_planes() const { return s_.wave_floats >= s_.most_wave_floats(); }

  void close() {
    if (members_.empty()) return;
    s_.shared_rows = {std::max(s_.shared_rows.queries, rows_.queries),
                      std::max(s_.shared_rows.keys, rows_.keys)};
    for (int64_t phase = 0; phase < members_.front().sequence->order.phases(); ++phase) {
      const int64_t first_item = std::ssize(s_.items);
      for (const Member& member : members_) {
        if (phase >= member.sequence->order.phases()) break;
        add_items(member, phase);
      }
      s_.first_items.resize(s_.phases.size() + 1, first_item);
      s_.phases.push_back({"add up gradients", std::ssize(s_.items) - first_item});
    }
    s_.end_wave();
    members_.clear();
    rows_ = {};
    blocks_ = 0;
  }

 private:
  struct Member {
    const Sequence* sequence;
    Range heads;
    AttentionGradSchedule::Rows first_rows;
    int64_t first_plane;
  };

  void add_items(const Member& member, int64_t phase) {
    const Sequence& sequence = *member.sequence;
    for (int64_t index = 0; index < sequence.order.blocks_a_phase(); ++index) {
      const LatinOrder::Block block = sequence.order.block(phase, index);
      const Range tokens = sequence.queries.tile(block[0]);
      const Range keys = sequence.keys.tile(block[2]);
      s_.items.push_back({.sequence = sequence.index,
                          .sequence_tokens = sequence.tokens,
                          .kv_heads = member.heads,
                          .tokens = tokens,
                          .keys = keys,
                          .along_tokens = sequence.order.turn(block, 0),
                          .along_keys = sequence.order.turn(block, 2),
                          .first_query_row = member.first_rows.queries + tokens.begin * p_.group,
                          .first_key_row = member.first_rows.keys + keys.begin,
                          .first_plane = member.first_plane,
                          .first_span = sequence.span_at(block[2], tokens.begin)});
    }
  }

  const AttentionGradProblem& p_;
  AttentionGradSchedule& s_;
  std::vector<Member> members_;  // those with the most phases first
  AttentionGradSchedule::Rows rows_;
  int64_t blocks_ = 0;
};

void add_blocks(const AttentionGradProblem& p, double cost, AttentionGradSchedule& schedule) {
  int64_t blocks = 0;
  for (const Sequence& sequence : schedule.sequences) {
    if (sequence.order.phases() > 1) blocks += sequence.order.blocks_a_phase() * p.kv_heads;
  }
  const int64_t waves = std::max<int64_t>(blocks / schedule.wanted_items(), 1);
  const int64_t wave_blocks = std::max<int64_t>(ceil_div(blocks, waves), 1);
  const double item_cost = cost / static_cast<double>(2 * schedule.wanted_items());
  schedule.begin_waves();
  Wave wave(p, schedule);
  for (const Sequence& sequence : schedule.sequences) {
    // Small heads that share an item prefetch one another.
    const double fitting = std::clamp(item_cost / sequence.head_cost, 1.0, static_cast<double>(p.kv_heads));
    const int64_t items =
        sequence.order.phases() > 1 ? p.kv_heads : ceil_div(p.kv_heads, static_cast<int64_t>(fitting));
    for (int64_t head = 0; head < p.kv_heads;) {
      head += wave.add(sequence, {head, std::min(head + ceil_div(p.kv_heads, items), p.kv_heads)});
      if (wave.blocks_a_phase() >= wave_blocks || wave.has_most_planes()) wave.close();
    }
  }
  wave.close();
}

}  // namespace

double AttentionGradSchedule::cost(int phase, int64_t item) const {
  const bool is_strip = !strips.empty() && phase < std::ssize(first_items) && (phase > 0 || scans.empty());
  return is_strip ? strips[first_items[phase] + item].cost : 1;
}

std::shared_ptr<AttentionGradSchedule> make_schedule(const AttentionGradProblem& p,
                                                     const Platform& platform) {
  p.refuse_if(p.addressing.has_tables(), "paged keys");
  auto schedule = std::make_shared<AttentionGradSchedule>(p.name(), platform, p.grad_mask);
  schedule->sequences = list_sequences(p);
  double cost = 0;
  for (const Sequence& sequence : schedule->sequences)
    cost += sequence.head_cost * static_cast<double>(p.kv_heads);
  schedule->choose_threads(cost);
  if (p.kv_heads > 1 && p.heads_share_mask_rows()) add_scans(schedule->sequences, *schedule);
  if (takes_strips(p, *schedule)) {
    add_strips(p, *schedule);
  } else {
    add_blocks(p, cost, *schedule);
  }
  if (p.grad_sinks) schedule->phases.push_back({"sinks", p.query_heads});
  return schedule;
}

}  // namespace attnkit::cpu
