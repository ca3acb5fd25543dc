#pragma once

// The contracts of ATB's PagedAttention and ReshapeAndCache. Each step throws AscendError for the first rule
// that is broken. The parameters keep ATB's names and values.

#include <span>

#include "attnkit/ascend/description.h"

namespace attnkit::ascend {

struct PagedAttentionParam {
  int32_t headNum = 0;
  float qkScale = 1;
  int32_t kvHeadNum = 0;  // 0 for headNum
  int maskType = 0;       // 1 NORM, 2 ALIBI, 3 SPEC, 4 MASK_FREE, 5 NORM_COMPRESS
  bool batchRunStatusEnable = false;
  int quantType = 0;     // 1 DEQUANT_FUSION, 2 QKV_OFFLINE, 3 QKV_ONLINE
  int outDataType = -1;  // 1 float16, 27 bfloat16
  bool hasQuantOffset = false;
  int compressType = 0;  // 1 KVHEAD, 2 KVHEAD_ROPE
  int calcType = 0;      // 1 SPEC, which is multi-token
  int scaleType = 0;     // 1 LOGN
  int inputLayout = 0;   // 1 BNSD
  uint32_t mlaVHeadSize = 0;
  std::vector<uint8_t> rsv = {};
  float qScale = 0;  // multiplies the query, unless it is 0
};

class ATTNKIT_API PagedAttentionOperation {
 public:
  explicit PagedAttentionOperation(PagedAttentionParam param, Profile profile = Profile::k910B);

  // The inputs' names, in the order in which the other steps take them.
  std::vector<std::string_view> input_names() const;
  Description infer_shape(std::span<const Description> inputs) const;
  void setup(std::span<const Description> inputs, std::span<const Description> outputs) const;

 private:
  PagedAttentionParam param_;
  Profile profile_;
};

struct ReshapeAndCacheParam {
  int compressType = 0;
  int kvCacheCfg = 0;  // 1 K_CACHE_V_BYPASS, 2 K_CACHE_V_CACHE_NZ
};

class ATTNKIT_API ReshapeAndCacheOperation {
 public:
  explicit ReshapeAndCacheOperation(ReshapeAndCacheParam param, Profile profile = Profile::k910B);

  std::vector<std::string_view> input_names() const;
  // Returns the outputs, which are the caches.
  std::vector<Description> infer_shape(std::span<const Description> inputs) const;
  void setup_strictly(std::span<const Description> inputs, std::span<const Description> outputs) const;
  // Leaves out the rules on formats and outputs, and those of the chip's limits that the two above add.
  void setup(std::span<const Description> inputs) const;

 private:
  std::vector<Description> check(std::span<const Description> inputs, bool strict) const;

  ReshapeAndCacheParam param_;
  Profile profile_;
};

}  // namespace attnkit::ascend
