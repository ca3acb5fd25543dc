#pragma once

// Goes through an enum's values at compile time, so that no list of them is kept by hand. The enum counts up
// from 0, and has a function `traits_of(value)`: an exhaustive switch, whose result has an empty `name` past
// the last value.

#include <array>
#include <type_traits>

namespace attnkit::detail {

template <auto Value>
using Constant = std::integral_constant<decltype(Value), Value>;

template <class Enum>
inline constexpr int kCountOf = [] {
  int count = 0;
  while (!traits_of(static_cast<Enum>(count)).name.empty()) ++count;
  return count;
}();

template <class Enum>
inline constexpr auto kValuesOf = [] {
  std::array<Enum, kCountOf<Enum>> values{};
  for (int index = 0; index < kCountOf<Enum>; ++index) values[index] = static_cast<Enum>(index);
  return values;
}();

// Whether these are all of their enum's values. Code that tells values apart without a switch asserts it.
template <auto First, auto... Others>
inline constexpr bool kAreAll = 1 + sizeof...(Others) == kCountOf<decltype(First)>;

// Returns body(the value as a Constant). It compiles `body` for every value.
template <int Index = 0, class Enum, class Body>
[[gnu::always_inline]] constexpr decltype(auto) with_constant(Enum value, Body&& body) {
  constexpr auto kCandidate = static_cast<Enum>(Index);
  if constexpr (Index + 1 < kCountOf<Enum>) {
    if (value != kCandidate) return with_constant<Index + 1>(value, body);
  }
  return body(Constant<kCandidate>{});
}

// Calls body(the value as a Constant) for every value, in order.
template <class Enum, int Index = 0, class Body>
[[gnu::always_inline]] constexpr void for_each_constant(Body&& body) {
  body(Constant<static_cast<Enum>(Index)>{});
  if constexpr (Index + 1 < kCountOf<Enum>) for_each_constant<Enum, Index + 1>(body);
}

}  // namespace attnkit::detail
