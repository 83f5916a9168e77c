// A program's tensors, and the float32 values that one thread holds of them.
#pragma once

#include "axes.cuh"
#include "operations.cuh"

// Holds kCount adjacent elements, moved in accesses of up to 128 bits. Offsets count such runs.
template <class T, int kCount>
struct Run {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  static constexpr int kAccessWords = kWords < 4 ? kWords : 4;
  static constexpr int kAccesses = kWords / kAccessWords;
  using Access = Pack<unsigned, kAccessWords>;

  Access accesses[kAccesses];

  DEVICE unsigned& word(int i) { return accesses[i / kAccessWords].items[i % kAccessWords]; }

  DEVICE void load(const T* data, i64 at) {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      accesses[i] = reinterpret_cast<const Access*>(data)[at * kAccesses + i];
    }
  }

  DEVICE void store(T* data, i64 at) const {
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      reinterpret_cast<Access*>(data)[at * kAccesses + i] = accesses[i];
    }
  }

  DEVICE float get(int i) {
    if constexpr (kSame<T, float> || kSame<T, bf16> || kSame<T, f16>) {
      constexpr int kEach = kCount / kAccesses;
      return element_of<T>(accesses[i / kEach].items, i % kEach);
    }
    if constexpr (kSame<T, int>) return static_cast<int>(word(i));
    if constexpr (kSame<T, bool>) return (word(i / 4) >> i % 4 * 8 & 0xff) != 0;
    if constexpr (kSame<T, i64>) {
      return static_cast<i64>(static_cast<u64>(word(2 * i + 1)) << 32 | word(2 * i));
    }
  }

  DEVICE void set(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kSame<T, bool>) {
        const auto byte = [&](int b) { return values[4 * i + b] != 0 ? 1u << 8 * b : 0u; };
        word(i) = byte(0) | byte(1) | byte(2) | byte(3);
      } else {
        word(i) = rounded_word<T>(values, i);
      }
    }
  }
};

template <class T>
struct Run<T, 1> {
  T item;

  DEVICE void load(const T* data, i64 at) { item = data[at]; }
  DEVICE void store(T* data, i64 at) const { data[at] = item; }

  DEVICE float get(int) {
    if constexpr (kSame<T, bf16> || kSame<T, f16>) {
      return widen(item);
    } else {
      return item;
    }
  }

  DEVICE void set(const float (&values)[1]) {
    if constexpr (kSame<T, bool>) {
      item = values[0] != 0;
    } else {
      item = narrow<T>(values[0]);
    }
  }
};

// An input port. kCount is the kernel's width, or 1 if the input is broadcast along the innermost
// axis.
template <class T, int kCount>
struct In {
  using Element = const T;

  template <int kSize>
  static DEVICE void load(const T* data, i64 at, float (&values)[kSize]) {
    Run<T, kCount> run;
    run.load(data, at);
#pragma unroll
    for (int i = 0; i < kSize; ++i) values[i] = run.get(i);
  }
  static DEVICE void store(const T*, i64, const auto&) {}
};

template <class T, int kCount>
struct Out {
  using Element = T;
  static constexpr int kElements = kCount;

  static DEVICE void load(T*, i64, auto&) {}
  static DEVICE void store(T* data, i64 at, const float (&values)[kCount]) {
    Run<T, kCount> run;
    run.set(values);
    run.store(data, at);
  }
};

// kSize adjacent values of each port: the inputs, then the results.
template <int kSize, int kPorts>
struct Values {
  float ports[kPorts][kSize];

  template <class... Ports>
  DEVICE void load(const auto& offsets, typename Ports::Element*... tensors) {
    int i = 0;
    ((Ports::load(tensors, offsets[i], ports[i]), ++i), ...);
  }

  template <class... Ports>
  DEVICE void store(const auto& offsets, typename Ports::Element*... tensors) const {
    int i = 0;
    ((Ports::store(tensors, offsets[i], ports[i]), ++i), ...);
  }

  DEVICE void compute(const auto& program, const auto& scalars) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) program.run(ports, i, scalars);
  }
};
