#include "ops/kv_cache/cache_check.h"

#include <cmath>

namespace attnkit::detail {
namespace {

enum class Role { kScale, kZero };

Grouping grouping_of(const Tensor& parameter) {
  static_assert(kScalesArePerChannelTokenOrPage);
  if (parameter.shape.rank() == 5) return Grouping::kPerPage;
  return parameter.shape.rank() > 2 ? Grouping::kPerToken : Grouping::kPerChannel;
}

View check_parameter(Checker& checker, std::string_view name, Role role, const Tensor& tensor,
                     const Cache& cache, Axis heads, Axis channels) {
  constexpr static DTypes kZeroTypes = {DType::kFloat32, DType::kFloat16, DType::kBFloat16,
                                        DType::kInt8,    DType::kInt32,   DType::kInt64};
  const DTypes dtypes = role == Role::kScale ? kFloatTypes : kZeroTypes;
  if (grouping_of(tensor) != Grouping::kPerChannel) {
    return checker.exact(name, tensor, dtypes,
                         {{"P", cache.pages}, {"S", cache.slots}, {"Hkv", cache.heads}, {"", 1}});
  }
  const View values = checker.broadcast(name, tensor, dtypes, {heads, channels});
  const int64_t distinct_heads = values.strides[0] == 0 ? 1 : heads.size;
  const int64_t distinct_channels = values.strides[1] == 0 ? 1 : channels.size;
  for (int64_t head = 0; checker.reads_values() && head < distinct_heads; ++head) {
    for (int64_t channel = 0; channel < distinct_channels; ++channel) {
      const float value = values.number(head, channel);
      // The kernels flush subnormals, so a subnormal scale is a zero one.
      if (role == Role::kScale ? !std::isnormal(value) : !std::isfinite(value)) {
        checker.fail(name, " is ", value, " for head ", head, ", channel ", channel,
                     ", but needs to be finite", role == Role::kScale ? " and not zero" : "");
      }
    }
  }
  return values;
}

// One tensor holds the scales and the zero points.
void check_page_scales(Checker& checker, const CacheNames& names, Cache& cache, const Tensor& scale) {
  const View both = checker.exact(
      names.scale, scale, {DType::kFloat32},
      {{"P", cache.pages}, {"", 1}, {"Hkv", cache.heads}, {"", 2}, {names.channels, cache.channels}});
  cache.format.zeros = Grouping::kPerPage;
  cache.scale =
      cache.zero = {both.data, {both.strides[0], both.strides[2], both.strides[4]}, both.dtype, true};
  cache.zero.data += both.strides[3];
}

}  // namespace

Cache check_cache(Checker& checker, const CacheNames& names, const Tensor& tensor) {
  checker.admit(names.cache, tensor, kCacheTypes);
  const int rank = tensor.shape.rank();
  if (rank != 4 && rank != 5) {
    checker.fail(names.cache, " has shape ", tensor.shape, ", but needs [P, S, Hkv, ", names.channels,
                 "] or [P, S, Hkv, ", names.channels, " / c, c]");
  }
  const int64_t groups = rank == 5 ? tensor.shape[3] : 1;
  const int64_t elements = tensor.shape[rank - 1];  // of a group
  const Encoding encoding = encoding_of(tensor.dtype).value();
  const int64_t group = elements * values_per_element(encoding);
  checker.check_count(names.cache, "slots a page", tensor.shape[1], 1, kMaxLength);
  checker.check_count(names.cache, "heads", tensor.shape[2], 1, kMaxHeads);
  checker.check_count(names.cache, "channels a head", groups * group, 1, kMaxHeadSize);

  Cache cache;
  cache.rows = view_of(tensor);
  cache.format.encoding = encoding;
  cache.values_per_element = values_per_element(encoding);
  cache.pages = tensor.shape[0];
  cache.slots = tensor.shape[1];
  cache.heads = tensor.shape[2];
  cache.channels = cache.group = static_cast<int>(groups * group);
  cache.channel_stride = byte_stride(tensor, elements == 1 ? 3 : rank - 1);
  if (groups > 1 && elements > 1 && byte_stride(tensor, 3) != elements * cache.channel_stride) {
    cache.group = static_cast<int>(group);
    cache.group_stride = byte_stride(tensor, 3);
  }
  return cache;
}

void check_same_pages(const Checker& checker, const Cache& keys, const Cache& values) {
  const Dims key_pages{keys.pages, keys.slots, keys.heads};
  const Dims value_pages{values.pages, values.slots, values.heads};
  if (key_pages != value_pages) {
    checker.fail("value_cache has [P, S, Hkv] = ", value_pages, ", but needs key_cache's ", key_pages);
  }
}

void check_quantization(Checker& checker, const CacheNames& names, Cache& cache, const Tensor* scale,
                        const Tensor* zero, Axis heads) {
  if (!cache.format.quantized()) {
    if (scale == nullptr && zero == nullptr) return;
    checker.fail(scale != nullptr ? names.scale : names.zero,
                 " is given, but needs an int8 cache, or an fp8 or 4-bit one, and ", names.cache,
                 " has dtype ", cache.rows.dtype);
  }
  const bool per_page = scale != nullptr && grouping_of(*scale) == Grouping::kPerPage;
  if (!traits_of(cache.format.encoding).is_integer) {
    if (zero != nullptr || per_page) {
      checker.fail(per_page ? names.scale : names.zero, per_page ? " has 5 axes" : " is given",
                   ", but zero points need integer codes, and ", names.cache, " has dtype ",
                   cache.rows.dtype);
    }
    if (scale == nullptr) return;
  }
  if (scale == nullptr)
    checker.fail(names.scale, " is missing, but the ", cache.rows.dtype, " ", names.cache, " needs it");
  const Axis channels{names.channels, cache.channels};
  cache.format.scales = grouping_of(*scale);
  if (per_page) {
    if (zero != nullptr) {
      checker.fail(names.zero, " is given, but needs to be left out, as ", names.scale,
                   " has each page's zero points");
    }
    return check_page_scales(checker, names, cache, *scale);
  }
  cache.scale = check_parameter(checker, names.scale, Role::kScale, *scale, cache, heads, channels);
  if (zero != nullptr) {
    cache.format.zeros = grouping_of(*zero);
    cache.zero = check_parameter(checker, names.zero, Role::kZero, *zero, cache, heads, channels);
  }
}

}  // namespace attnkit::detail
