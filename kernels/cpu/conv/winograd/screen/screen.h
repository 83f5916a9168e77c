// Finds the filters and data on which Winograd's algorithm would break a promise of math="fast".
//
// The algorithm mixes all the cells of a tile, so each result carries rounding error in proportion
// to the tile's largest cell, whether it reads that cell or not. These checks run first and send
// such work to direct sums. They depend on the values alone, never on the threads.
#pragma once

#include <optional>

#include "cpu/conv/operands.h"
#include "cpu/conv/winograd/request.h"

namespace ortgrad::cpu::winograd {

// Values from this size on are not transformed, because their products could overflow at the
// interpolation points although no direct product does. opset/conv/winograd_bound.py has the same
// limit.
constexpr float kLargestTransformed = 0x1p48f;

// Tells whether a plan is accurate enough for a filter. None is for a filter that looks hand-built:
// people rely on its sums being exact, and on its zero weights hiding the cells under them.
bool filter_suits_tiles(Runtime& runtime, const ConvProblem& problem, Direction direction,
                        const Plan& plan, const CorrelateOperands& operands);

// Lists the boxes of results that direct sums must replace, which are the tiles in which some
// window is far smaller than the largest cell. Returns nothing if there are so many that it is
// cheaper to sum everything directly.
std::optional<std::vector<Tile>> find_uneven_tiles(Runtime& runtime, const ConvProblem& problem,
                                                   const Plan& plan, const Tensor& source);

// Tells whether a weight gradient may be computed in tiles. Every element of it sums over all the
// tiles, so there is one answer for the whole problem.
bool gradient_suits_tiles(Runtime& runtime, const ConvProblem& problem, const Tiles& tiles,
                          const WeightGradientOperands& operands);

}  // namespace ortgrad::cpu::winograd
