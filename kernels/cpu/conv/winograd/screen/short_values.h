// Recognises integers and short binary fractions, such as the weights of a binomial blur. Direct
// sums of their products are exact, and Winograd's are not.
#pragma once

#include "cpu/ukernels/microkernels.h"

namespace ortgrad::cpu::winograd {

// What a matrix holds. The later of two kinds describes their union.
enum class Values {
  kZeros,
  kShort,  // Multiples of 1/256.
  kOther,
};

// Stops at the first value that is not short, so measured or learned values cost next to nothing.
Values classify(const Microkernels& simd, const MatrixView& matrix);

}  // namespace ortgrad::cpu::winograd
