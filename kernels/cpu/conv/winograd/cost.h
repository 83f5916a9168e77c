// The cost model of Winograd convolution. It estimates the cycles on one core with two FMA units.
// The constants are the same for every CPU, so that the choice of algorithm, and so the bits,
// repeat.
#pragma once

#include "cpu/conv/winograd/request.h"

namespace ortgrad::cpu::winograd {

class CostModel {
 public:
  CostModel(const Request& request, const Tiles& tiles);

  // Returns a lower bound, in which nothing is transformed twice and everything stays in the cache.
  double least_cycles() const;
  double cycles(const Blocking& blocking) const;

 private:
  // One of the three matrices at each point, and the tensor that it stands for.
  struct Side {
    bool is_filter;
    double items, channels;
    double cells;        // The cells that one item reads from the tensor, or writes to it.
    double item_cycles;  // The cycles to transform one vector of an item.

    double floats() const { return items * channels; }
  };

  Side side_of(Operand operand, int64_t items, int64_t channels) const;
  double moving(const Side& side, int64_t block_items, int64_t block_channels) const;
  double multiplying(const Blocking& blocking) const;

  const Request& request_;
  const Tiles& tiles_;
  const Extents extents_;
  const double points_;
  const Side left_, right_, sums_;
};

double direct_cycles(const Request& request);
// Estimates the screening that comes before any plan, which reads both operands once.
double screening_cycles(const Request& request);

}  // namespace ortgrad::cpu::winograd
