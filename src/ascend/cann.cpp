#include "ascend/cann.h"

namespace attnkit::ascend {
namespace {

struct Contract {
  std::string_view op;
  Shapes (*shapes)(CannCall&);
  TilingPlan (*tiling)(const CannCall&, const Chip&);
};

constexpr Contract kContracts[] = {
    {"rope_quant_kvcache", rope_shapes, rope_tiling},
    {"npu_rope_quant_kvcache", rope_shapes, nullptr},
    {"ring_attention_update", ring_shapes, ring_tiling},
    {"lightning_indexer", indexer_shapes, indexer_tiling},
    {"npu_lightning_indexer", indexer_shapes, nullptr},
    {"fused_floyd_attention", floyd_shapes, nullptr},
    {"fused_floyd_attention_grad", floyd_shapes, floyd_grad_tiling},
};

const Contract& contract_of(const CannCall& call, bool needs_tiling) {
  std::string known;
  for (const Contract& contract : kContracts) {
    if (needs_tiling && contract.tiling == nullptr) continue;
    if (call.is(contract.op)) return contract;
    known.append(" ").append(contract.op);
  }
  call.refuse("maths", Status::kInvalidParam, "the operator is none of these:" + known);
}

}  // namespace

void CannCall::expect(Names required, Names optional, Names attributes) {
  const auto refuse_name = [&](std::string_view name, std::string_view fault) {
    refuse("maths", Status::kInvalidParam, std::string(name) + std::string(fault));
  };
  for (const auto& [name, tensor] : call_.inputs) {
    const std::string_view view = name;
    if (!is_one_of(view, required) && !is_one_of(view, optional))
      refuse_name(name, " is not one of its inputs");
    show(name, tensor);
  }
  for (const std::string_view name : required) {
    if (!has(name)) refuse_name(name, " is missing");
  }
  for (const auto& [name, value] : call_.attributes) {
    if (!is_one_of<std::string_view>(name, attributes)) refuse_name(name, " is not one of its attributes");
  }
}

std::vector<int64_t> work_of(const Tiling& shares, int64_t cores, int64_t factor) {
  std::vector<int64_t> work(cores);
  for (int64_t core = 0; core < cores; ++core) work[core] = shares.tile(core).size() * factor;
  return work;
}

Shapes infer_shape(const Call& call, Profile profile) {
  CannCall checked(call, profile, /*strict=*/false);
  return contract_of(checked, false).shapes(checked);
}

Shapes infer_shape_strictly(const Call& call, Profile profile) {
  CannCall checked(call, profile, /*strict=*/true);
  return contract_of(checked, false).shapes(checked);
}

TilingPlan tiling(const Call& call, const Chip& chip) {
  CannCall checked(call, Profile::k910B, chip.is_910b);
  const Contract& contract = contract_of(checked, true);
  contract.shapes(checked);
  const auto outside = [](int64_t value, int64_t most) { return value < 1 || value > most; };
  checked.apply(
      {hardware("the platform needs from 1 to 4096 cores of each kind, and from 1 to 2^31 - 1 ub_bytes",
                outside(chip.vector_cores, 4096) || outside(chip.cube_cores, 4096) ||
                    outside(chip.ub_bytes, INT32_MAX))});
  return contract.tiling(checked, chip);
}

}  // namespace attnkit::ascend
