// What a comparison of our wrappers with NVIDIA's needs before CuTe's headers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutlass/cutlass.h>

// CuPy's copy of libcu++ is not in the folder where CUDA 13 keeps it.
#undef CUDA_STD_HEADER
#define CUDA_STD_HEADER(header) <cuda/std/header>

#include <cute/numeric/integer_sequence.hpp>

#include "common.cuh"

// kSwapped is our wrapper with two operands exchanged or one changed, which must give other code.
enum Side { kOurs, kNvidia, kSwapped };
