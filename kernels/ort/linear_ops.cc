#include "ort/call.h"

namespace ortgrad::ort {

std::vector<Operator> linear_operators() { return {}; }

}  // namespace ortgrad::ort
