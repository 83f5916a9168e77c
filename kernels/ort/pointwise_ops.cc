#include "ort/call.h"

namespace ortgrad::ort {

std::vector<Operator> pointwise_operators() { return {}; }

}  // namespace ortgrad::ort
