// Compile-time checks that a launch's arguments match its kernel, which CuPy does not check.
// compiler.py uses them.
#pragma once

#include "common.cuh"

namespace signature {

// Converts to T and to nothing else.
template <class T>
struct Exactly {
  template <class To>
    requires kSame<To, T>
  __device__ operator To() const {
    return To{};
  }
};

// A parameter takes an argument of its own type, and may add const to a pointer.
template <class Parameter, class Argument>
constexpr bool kTakes = kSame<Parameter, Argument>;
template <class T>
constexpr bool kTakes<const T*, T*> = true;

template <class Kernel, class... Arguments>
constexpr bool kAccepts = false;
template <class... Parameters, class... Arguments>
  requires(sizeof...(Parameters) == sizeof...(Arguments))
constexpr bool kAccepts<void (*)(Parameters...), Arguments...> =
    (kTakes<Parameters, Arguments> && ...);

}  // namespace signature
