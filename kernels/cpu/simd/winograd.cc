#include "cpu/winograd_kernels.h"

namespace ortgrad::cpu::ORTGRAD_ISA {

extern const WinogradKernels kWinogradKernels;
const WinogradKernels kWinogradKernels{};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
