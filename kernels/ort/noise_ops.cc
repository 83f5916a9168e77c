#include "ort/call.h"

namespace ortgrad::ort {

std::vector<Operator> noise_operators() { return {}; }

}  // namespace ortgrad::ort
