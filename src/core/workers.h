#pragma once

namespace attnkit::detail {

// Calls a function object that outlives it. Unlike std::function, it never allocates.
template <class Argument>
class FunctionRef {
 public:
  template <class Body>
  FunctionRef(const Body& body)  // NOLINT(google-explicit-constructor): it stands for the object
      : body_(&body),
        call_([](const void* self, Argument argument) { (*static_cast<const Body*>(self))(argument); }) {}

  void operator()(Argument argument) const { call_(body_, argument); }

 private:
  const void* body_;
  void (*call_)(const void* body, Argument argument);
};

// Threads that a back end lends to a check that reads many values. By default there is only the caller's.
struct Workers {
  // Calls body(part) for each of `parts`, which are at most `threads`. It must not throw.
  void share_out(int parts, FunctionRef<int> body) const { parts == 1 ? body(0) : run(*this, parts, body); }

  int threads = 1;
  void (*run)(const Workers& self, int parts, FunctionRef<int> body) = nullptr;
};

}  // namespace attnkit::detail
