#pragma once

// The contracts and the tiling of CANN's operators. Each function throws AscendError for a call that breaks a
// rule.

#include <map>
#include <variant>

#include "attnkit/ascend/description.h"

namespace attnkit::ascend {

using Value = std::variant<int64_t, double, std::string, std::vector<int64_t>>;

struct Call {
  // rope_quant_kvcache, ring_attention_update, lightning_indexer or fused_floyd_attention_grad. All but
  // `tiling` also take fused_floyd_attention, and torch_npu's npu_rope_quant_kvcache and
  // npu_lightning_indexer.
  std::string op;
  std::map<std::string, Description, std::less<>> inputs;  // by CANN's names
  std::map<std::string, Value, std::less<>> attributes = {};
};

struct Chip {
  int64_t vector_cores = 0;
  int64_t cube_cores = 0;
  int64_t ub_bytes = 0;  // one core's unified buffer
  bool is_910b = false;  // that chip plans the ring update in an older way than the 950
};

struct TilingPlan {
  std::optional<uint64_t> tiling_key = {};
  int64_t block_count = 0;
  int64_t workspace = 0;
  std::vector<std::pair<std::string, Value>> fields = {};  // a field in a group is named "group.field"
  std::vector<int64_t> work = {};                          // for each core that could take some
  std::string work_unit = {};
  std::vector<std::string> inferred = {};  // the members above that were reasoned out, not read in CANN
};

// Checks the call, and gives each output's name and shape.
ATTNKIT_API std::vector<std::pair<std::string, std::vector<int64_t>>> infer_shape(
    const Call& call, Profile profile = Profile::k910B);
// Also applies the 910B's limits on the ring update in TND and on npu_rope_quant_kvcache.
ATTNKIT_API std::vector<std::pair<std::string, std::vector<int64_t>>> infer_shape_strictly(
    const Call& call, Profile profile = Profile::k910B);

ATTNKIT_API TilingPlan tiling(const Call& call, const Chip& chip);

}  // namespace attnkit::ascend
