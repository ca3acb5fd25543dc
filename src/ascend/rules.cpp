#include "ascend/rules.h"

#include <sstream>

namespace attnkit::ascend {

std::string_view name_of(Status status) {
  switch (status) {
    case Status::kInvalidParam: return "ERROR_INVALID_PARAM";
    case Status::kRtFail: return "ERROR_RT_FAIL";
    case Status::kInvalidInTensorNum: return "ERROR_INVALID_IN_TENSOR_NUM";
    case Status::kInvalidTensorDtype: return "ERROR_INVALID_TENSOR_DTYPE";
    case Status::kInvalidTensorDim: return "ERROR_INVALID_TENSOR_DIM";
    case Status::kInvalidTensorSize: return "ERROR_INVALID_TENSOR_SIZE";
    case Status::kInvalidTensorIniMatch: return "ERROR_INVALID_TENSOR_INI_MATCH";
    case Status::kInvalidTensorDimNum: return "ERROR_INVALID_TENSOR_DIM_NUM";
  }
  return "unknown";
}

double elements(const Description& tensor) {
  double count = 1;
  for (const int64_t size : tensor.shape) count *= static_cast<double>(size);
  return count;
}

int64_t element_bytes(const Description& tensor) {
  const std::string& dtype = tensor.dtype;
  return dtype.ends_with("64") ? 8 : dtype.ends_with("32") ? 4 : dtype.ends_with("16") ? 2 : 1;
}

const Description& Judge::operator[](std::string_view name) const {
  static const Description absent;
  const auto found = std::ranges::find(shown_, name, &decltype(shown_)::value_type::first);
  return found != shown_.end() ? *found->second : absent;
}

bool Judge::has(std::string_view name) const { return !(*this)[name].dtype.empty(); }

// These bounds keep every product of a tensor's sizes, or of any two sizes, from overflowing.
void Judge::show(std::string_view name, const Description& description) {
  shown_.emplace_back(name, &description);
  double count = 1;
  for (const int64_t size : description.shape) count *= static_cast<double>(std::max<int64_t>(size, 1));
  const auto is_outside = [](int64_t size) { return size < 0 || size > INT32_MAX; };
  const bool miscounted =
      description.values && static_cast<double>(description.values->size()) != elements(description);
  apply({
      {"X1", kAlways, Status::kInvalidTensorSize,
       "a size is negative or above 2^31 - 1, or a tensor has 2^52 elements",
       std::ranges::any_of(description.shape, is_outside) || count >= 0x1p52},
      {"X2", kAlways, Status::kInvalidParam,
       "a description has no dtype, or its values are not one int32 for each element",
       description.dtype.empty() || miscounted ||
           any_value(description, [](int64_t x) { return x != static_cast<int32_t>(x); })},
  });
}

void Judge::apply(std::initializer_list<Rule> rules) const {
  for (const Rule& rule : rules) {
    if (rule.broken && on(rule.where)) refuse(rule.id, rule.status, rule.refused_when);
  }
}

void Judge::refuse(std::string_view id, Status status, std::string_view reason) const {
  std::ostringstream text;
  text << op_ << ": " << reason << " (rule " << id << ", " << name_of(status) << ")";
  for (size_t index = 0; index < shown_.size(); ++index) {
    const auto& [name, tensor] = shown_[index];
    text << (index == 0 ? "; it got " : ", ") << name << ' ' << tensor->dtype
         << (tensor->is_nz ? " NZ [" : " [");
    for (int64_t axis = 0; axis < tensor->rank(); ++axis)
      text << (axis > 0 ? ", " : "") << tensor->shape[axis];
    text << ']';
  }
  throw AscendError(text.str(), status, id);
}

}  // namespace attnkit::ascend
