// Gives a worker the pixels that a GEMM reads or writes: the tensor itself if the microkernel can
// use it in place, and otherwise a float32 copy in scratch memory.
#pragma once

#include "cpu/conv/direct/plan.h"
#include "cpu/conv/prefetch_list.h"
#include "cpu/runtime/runtime.h"

namespace ortgrad::cpu {

struct Pixels {
  void* data;
  DType type;
  Strides strides;

  float* floats() const { return static_cast<float*>(data); }
  void* at(int64_t index) const { return static_cast<char*>(data) + index * element_bytes(type); }
};

class Stage {
 public:
  Stage(Runtime& runtime, const Images& images, Staging staging)
      : simd_(runtime.simd()), images_(images), staging_(staging), memory_(runtime) {}

  // Returns the source pixels. The window's cell numbers are relative to the result.
  Pixels load(const Window& window, Channels channels);
  Pixels load(const Tile& tile, Channels channels);
  // Returns the place for a tile of results.
  Pixels reserve(const Tile& tile, Channels channels);

  // Returns a tile of float32 aligned to a vector, copying it if that pays. Vectors that straddle
  // cache lines are slow to read, and a caller's array may start anywhere. The copy has the same
  // strides, so every sum keeps its order.
  Pixels aligned(const Pixels& pixels, const Tile& tile, Channels channels);

  void list_prefetches(const Window& window, Channels channels, PrefetchList& prefetches) const;
  void list_prefetches(const Tile& tile, Channels channels, PrefetchList& prefetches) const;

 private:
  Pixels reserve(int64_t images, const std::array<int64_t, kSpatialAxes>& extents,
                 int64_t channels);

  const Microkernels& simd_;
  const Images& images_;
  const Staging staging_;
  Workspace memory_;
};

}  // namespace ortgrad::cpu
