// A worker's view of the pixels that a product reads or writes: the tensor itself where that is
// already float32 and channels-last, and otherwise a copy in scratch memory.
#pragma once

#include "cpu/conv/lookahead.h"
#include "cpu/conv/staging.h"
#include "cpu/runtime.h"

namespace ortgrad::cpu {

struct Pixels {
  float* data;
  Strides strides;
};

class Stage {
 public:
  // If `padded`, each pixel of a copy holds whole vectors, filled up with zeros.
  Stage(Runtime& runtime, const Images& images, bool staged, bool padded)
      : simd_(runtime.simd()),
        images_(images),
        staged_(staged),
        padded_(padded),
        memory_(runtime) {}

  // The window's cells count from here.
  Pixels load(const Window& window, Channels channels);
  Pixels load(const Tile& tile, Channels channels);
  // Room for a tile of results.
  Pixels reserve(const Tile& tile, Channels channels);

  void fetch(const Window& window, Channels channels, Lookahead& lookahead) const;
  void fetch(const Tile& tile, Channels channels, Lookahead& lookahead) const;

 private:
  Pixels reserve(int64_t images, const std::array<int64_t, kSpatialAxes>& extents,
                 int64_t channels);

  const Microkernels& simd_;
  const Images& images_;
  const bool staged_, padded_;
  Workspace memory_;
};

}  // namespace ortgrad::cpu
