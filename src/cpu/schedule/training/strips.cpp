#include "cpu/schedule/training/strips.h"

#include <algorithm>
#include <utility>

namespace attnkit::cpu {
namespace {

using Kind = StripItem::Kind;

int64_t kept_rows_of(const AttentionGradProblem& p, const GradSequence& sequence) {
  return sequence.queries.size * p.group * ceil_div(sequence.keys.size, kTileKeys);
}

// With this bound the gradients stay within the workspace that a thread keeps between calls.
int64_t most_kept_rows(const Schedule& schedule) {
  return kept_workspace_bytes(schedule.threads) / 2 / (kTileKeys * int64_t{sizeof(float)});
}

// Counts the pairs of tokens and keys in the smallest block that holds those that the band leaves visible.
double cost_of(const AttentionGradProblem& p, const StripItem& item) {
  const GradSequence& sequence = *item.sequence;
  const int64_t first = p.layout.first_position(sequence.queries.size, sequence.keys.size);
  const Range tokens = item.tokens.intersect(p.rule.positions_seeing(item.keys).shifted(-first));
  if (tokens.empty()) return 0;
  const Range keys = p.rule.visible_keys(sequence.keys.size, first + tokens.begin)
                         .hull(p.rule.visible_keys(sequence.keys.size, first + tokens.end - 1));
  return static_cast<double>(item.members.size() * tokens.size() * item.keys.intersect(keys).size());
}

class StripWave {
 public:
  StripWave(const AttentionGradProblem& p, AttentionGradSchedule& schedule) : p_(p), s_(schedule) {}

  int64_t kept_rows() const { return kept_rows_; }

  void add(const GradSequence& sequence, int64_t kv_head) {
    const Range tokens{0, sequence.queries.size};
    const Range keys{0, sequence.keys.size};
    const auto add_item = [&](Kind kind, Range members, Range some_tokens, Range some_keys) {
      StripItem item{kind, &sequence, kv_head, members, some_tokens, some_keys, rows_, kept_rows_, 0};
      item.cost = kind == Kind::kRowTerms ? static_cast<double>(some_tokens.size()) : cost_of(p_, item);
      items_[static_cast<int>(kind)].push_back(item);
    };
    for (int64_t token = 0; token < tokens.end; token += kTileKeys) {
      const Range tile = tokens.intersect({token, token + kTileKeys});
      for (int64_t member = 0; member < p_.group; ++member) {
        add_item(Kind::kRowTerms, {member, member + 1}, tile, keys);
        add_item(Kind::kQueries, {member, member + 1}, tile, keys);
      }
    }
    for (int64_t key = 0; key < keys.end; key += kTileKeys)
      add_item(Kind::kKeys, {0, p_.group}, tokens, keys.intersect({key, key + kTileKeys}));
    rows_ += tokens.size() * p_.group;
    kept_rows_ += kept_rows_of(p_, sequence);
    s_.most_query_rows = std::max(s_.most_query_rows, sequence.queries.tile(0).size() * p_.group);
  }

  void close() {
    halve_costly_strips(items_[static_cast<int>(Kind::kKeys)]);
    constexpr std::string_view kNames[] = {"find the rows' terms", "add up the keys' gradients",
                                           "add up the queries' gradients"};
    for (int kind = 0; kind < 3; ++kind) {
      std::ranges::stable_sort(items_[kind], std::greater{}, &StripItem::cost);
      s_.first_items.resize(s_.phases.size() + 1, std::ssize(s_.strips));
      s_.phases.push_back({kNames[kind], std::ssize(items_[kind])});
      s_.strips.insert(s_.strips.end(), items_[kind].begin(), items_[kind].end());
      items_[kind].clear();
    }
    s_.strip_rows = std::max(s_.strip_rows, std::exchange(rows_, 0));
    s_.kept_rows = std::max(s_.kept_rows, std::exchange(kept_rows_, 0));
  }

 private:
  // Both halves pack the queries, so only a strip that would hold up the other threads is cut.
  void halve_costly_strips(std::vector<StripItem>& strips) const {
    double total = 0;
    for (const StripItem& strip : strips) total += strip.cost;
    for (size_t i = 0, whole = strips.size(); i < whole; ++i) {
      const int64_t middle = strips[i].keys.begin + kTileKeys / 2;
      if (strips[i].cost * s_.threads <= total || middle >= strips[i].keys.end) continue;
      StripItem second = strips[i];
      second.keys.begin = strips[i].keys.end = middle;
      second.cost = strips[i].cost /= 2;
      strips.push_back(second);
    }
  }

  const AttentionGradProblem& p_;
  AttentionGradSchedule& s_;
  std::vector<StripItem> items_[3];  // by kind
  int64_t rows_ = 0;
  int64_t kept_rows_ = 0;
};

}  // namespace

bool takes_strips(const AttentionGradProblem& p, const AttentionGradSchedule& schedule) {
  // The tiles of a head would add to one plane of the mask's gradient at once.
  if (schedule.threads == 1 || p.grad_mask) return false;
  int64_t blocks = 0;
  bool has_hidden_blocks = false;
  for (const GradSequence& sequence : schedule.sequences) {
    if (kept_rows_of(p, sequence) > most_kept_rows(schedule)) return false;
    blocks += sequence.order.blocks_a_phase() * p.kv_heads;
    const int64_t first = p.layout.first_position(sequence.queries.size, sequence.keys.size);
    const Range seen_early =
        p.rule.visible_keys(sequence.keys.size, first + sequence.queries.tile(0).end - 1);
    has_hidden_blocks |=
        sequence.order.phases() > 1 && seen_early.end <= sequence.keys.tile(sequence.keys.count() - 1).begin;
  }
  // Causality empties almost half of the blocks.
  return blocks < 2 * schedule.threads && (has_hidden_blocks || busy_share(blocks, schedule.threads) < 0.8);
}

void add_strips(const AttentionGradProblem& p, AttentionGradSchedule& schedule) {
  schedule.scratch_rows = {kTileKeys, kTileKeys};
  int64_t total = 0;
  for (const GradSequence& sequence : schedule.sequences) total += kept_rows_of(p, sequence) * p.kv_heads;
  const int64_t even = ceil_div(total, std::max<int64_t>(ceil_div(total, most_kept_rows(schedule)), 1));
  StripWave wave(p, schedule);
  for (const GradSequence& sequence : schedule.sequences) {
    for (int64_t head = 0; head < p.kv_heads; ++head) {
      const int64_t rows = kept_rows_of(p, sequence);
      if (rows > 0 && (wave.kept_rows() >= even || wave.kept_rows() + rows > most_kept_rows(schedule)))
        wave.close();
      wave.add(sequence, head);
    }
  }
  wave.close();
}

}  // namespace attnkit::cpu
