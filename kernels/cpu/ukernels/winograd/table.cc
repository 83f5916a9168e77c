// The table of the Winograd microkernels, which is compiled once for each instruction set.
#include "cpu/ukernels/winograd/gemm.h"
#include "cpu/ukernels/winograd/screen.h"
#include "cpu/ukernels/winograd/transform.h"

namespace ortgrad::cpu::ORTGRAD_ISA {
namespace {

// The arguments are the results, the taps, and the rest of the Sampling: SchemeOf<4, 3> is F(4, 3).
// The validator's error rule, in opset/conv/winograd_bound.py, must know which filters are here and
// how many results a tile has at most.
constexpr Scheme kSchemes[] = {
    SchemeOf<1, 1>::scheme(),

    SchemeOf<2, 3>::scheme(),          SchemeOf<3, 3>::scheme(),
    SchemeOf<4, 3>::scheme(),          SchemeOf<5, 3>::scheme(),
    SchemeOf<6, 3>::scheme(),          SchemeOf<7, 3>::scheme(),
    SchemeOf<2, 5>::scheme(),          SchemeOf<4, 5>::scheme(),
    SchemeOf<6, 5>::scheme(),          SchemeOf<2, 7>::scheme(),
    SchemeOf<4, 7>::scheme(),

    SchemeOf<4, 3, 2>::scheme(),       SchemeOf<7, 3, 2>::scheme(),
    SchemeOf<4, 3, 1, 2, 0>::scheme(), SchemeOf<4, 3, 1, 2, 1>::scheme(),
    SchemeOf<7, 3, 1, 2, 1>::scheme(),

    SchemeOf<4, 4, 2>::scheme(),       SchemeOf<6, 4, 2>::scheme(),
    SchemeOf<4, 4, 1, 2, 0>::scheme(), SchemeOf<4, 4, 1, 2, 1>::scheme(),
    SchemeOf<6, 4, 1, 2, 0>::scheme(),
};

}  // namespace

extern const WinogradKernels kWinogradKernels;
const WinogradKernels kWinogradKernels{kSchemes,
                                       sizeof kSchemes / sizeof *kSchemes,
                                       kMr,
                                       kWinogradNarrowMr,
                                       batched_gemm,
                                       row_peaks,
                                       column_energies,
                                       dot};

}  // namespace ortgrad::cpu::ORTGRAD_ISA
