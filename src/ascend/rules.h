#pragma once

// Rules as tables: the first row that applies and is broken decides the status.

#include <algorithm>
#include <initializer_list>

#include "attnkit/ascend/description.h"

namespace attnkit::ascend {

// Where a rule applies, as a bit for each Profile. A limit of the hardware leaves out kAny.
enum Where : uint8_t {
  kOn910B = 1,
  kOn310P = 2,
  kOn910A = 4,
  kOnNz = kOn310P | kOn910A,
  kOnChips = kOn910B | kOnNz,
  kOnNd = kOn910B | 8,
  kAlways = kOnChips | 8,
  // With this bit, a rule applies only in a strict check. The first release computed what it refuses.
  kStrictly = 16,
};

struct Rule {
  std::string_view id;
  int where;
  Status status;
  std::string_view refused_when;
  bool broken;
};

using Shape = std::vector<int64_t>;

// Applies rules to one call, and words the errors. Each error lists the tensors that were passed to `show`.
class Judge {
 public:
  Judge(std::string_view op, Profile profile, bool strict = false)
      : op_(op), profile_(profile), strict_(strict) {}

  // Returns a description with no dtype and no axes for an input that was not shown.
  const Description& operator[](std::string_view name) const;
  bool has(std::string_view name) const;
  // The description has to outlive the Judge.
  void show(std::string_view name, const Description& description);
  const auto& shown() const { return shown_; }

  bool on(int where) const {
    return (where >> static_cast<int>(profile_) & 1) != 0 && (strict_ || (where & kStrictly) == 0);
  }
  void apply(std::initializer_list<Rule> rules) const;
  [[noreturn]] void refuse(std::string_view id, Status status, std::string_view reason) const;

 private:
  std::string_view op_;
  Profile profile_;
  bool strict_;
  std::vector<std::pair<std::string_view, const Description*>> shown_;
};

template <class T>
bool is_one_of(const T& value, std::initializer_list<std::type_identity_t<T>> allowed) {
  return std::ranges::find(allowed, value) != allowed.end();
}

inline bool is_16_bit_float(const Description& tensor) {
  return is_one_of(tensor.dtype, {"float16", "bfloat16"});
}

// An input that is absent passes too.
inline bool is_index(const Description& tensor) { return is_one_of(tensor.dtype, {"", "int32", "int64"}); }

// Returns false if the tensor's values are not known.
template <class Predicate>
bool any_value(const Description& tensor, Predicate predicate) {
  return tensor.values && std::ranges::any_of(*tensor.values, predicate);
}

double elements(const Description& tensor);
int64_t element_bytes(const Description& tensor);

}  // namespace attnkit::ascend
