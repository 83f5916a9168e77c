#include "ort/call.h"

namespace ortgrad::ort {

std::vector<Operator> pool_operators() { return {}; }

}  // namespace ortgrad::ort
