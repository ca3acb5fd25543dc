#pragma once

// What a table of arguments is made of. `for_each(visitor)` calls visitor(argument, member) for each
// argument, in the order in which the binding takes them.

#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

#include "attnkit/write_kv_cache.h"

namespace attnkit::python {

// What a member's type does not say about an argument.
struct Argument {
  std::string_view name;
  std::string_view given_as = name;  // the public function's parameter, which errors name
  bool takes_number = false;         // in place of an array
  bool read_only = false;            // even if the member is a MutableTensor
};

struct AnyMember {
  template <class Member>
  operator Member() const;
};

// The number of members of an aggregate: the most initialisers that it takes.
template <class Struct, class... Members>
constexpr size_t count_members() {
  if constexpr (requires { Struct{Members{}..., AnyMember{}}; }) {
    return count_members<Struct, Members..., AnyMember>();
  } else {
    return sizeof...(Members);
  }
}

template <class Member>
struct Row {
  Row(const Argument& argument, Member& member) : argument(argument), member(member) {}
  void for_each(auto& visitor) const { visitor(argument, member); }

  Argument argument;
  Member& member;
};

template <class... Rows>
struct Table {
  template <class Struct>
  explicit Table(Struct& /*described*/, const Rows&... rows) : rows(rows...) {
    static_assert(count_members<Struct>() == sizeof...(Rows), "each member needs a row in tables.h");
  }
  void for_each(auto& visitor) const {
    std::apply([&](const auto&... row) { (row.for_each(visitor), ...); }, rows);
  }

  std::tuple<Rows...> rows;
};

// A forward pass's table inside its gradient's, which only reads the forward's results.
template <class Forward>
struct ReadOnly {
  explicit ReadOnly(Forward forward) : forward(std::move(forward)) {}
  void for_each(auto& visitor) const {
    auto only_reading = [&](Argument argument, auto& member) {
      argument.read_only = true;
      visitor(argument, member);
    };
    forward.for_each(only_reading);
  }

  Forward forward;
};

// The arguments of a CacheTarget, or of an optional one.
template <class Target>
struct CacheRows {
  CacheRows(const Argument& pages, const Argument& channel_scale, const Argument& zero,
            const Argument& token_scale, const Argument& token_zero, Target& member)
      : pages(pages),
        channel_scale(channel_scale),
        zero(zero),
        token_scale(token_scale),
        token_zero(token_zero),
        member(member) {}

  void for_each(auto& visitor) const {
    if constexpr (std::is_same_v<Target, CacheTarget>) {
      table(member, member.pages).for_each(visitor);
    } else {
      CacheTarget& target = member.emplace();
      std::optional<MutableTensor> given;
      table(target, given).for_each(visitor);
      if (given) {
        target.pages = *given;
        return;
      }
      if (target.channel_scale || target.zero || target.token_scale || target.token_zero) {
        visitor.refuse_without(target.zero || target.token_zero ? zero : channel_scale, pages);
      }
      member.reset();
    }
  }

  auto table(CacheTarget& target, auto& target_pages) const {
    return Table(target, Row(pages, target_pages), Row(channel_scale, target.channel_scale),
                 Row(zero, target.zero), Row(token_scale, target.token_scale),
                 Row(token_zero, target.token_zero));
  }

  Argument pages, channel_scale, zero, token_scale, token_zero;
  Target& member;
};

}  // namespace attnkit::python
