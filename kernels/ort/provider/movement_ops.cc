#include "ort/provider/movement_ops.h"

#include "problem/error.h"

namespace ortgrad::ort {
namespace {

using Given = const MovementCall&;

MovementRule read_identity(Attributes&) {
  return [](Given call) { return reshape(call.x(), call.x(), true); };
}

MovementRule read_reshape(Attributes& node) {
  return [allow_zero = node.integer("allowzero", 0) != 0](Given call) {
    return reshape(call.x(), call.list(1), allow_zero);
  };
}

MovementRule read_flatten(Attributes& node) {
  return [axis = node.integer("axis", 1)](Given call) { return flatten(call.x(), axis); };
}

template <Movement (*kRule)(const Shape&, const Shape&)>
MovementRule read_axes(Attributes& node) {
  return [axes = node.any_integers("axes")](Given call) {
    return kRule(call.x(), call.list(1, axes));
  };
}

template <Movement (*kRule)(const Shape&, const Shape&)>
MovementRule read_list(Attributes&) {
  return [](Given call) { return kRule(call.x(), call.list(1)); };
}

MovementRule read_transpose(Attributes& node) {
  return [order = node.any_integers("perm")](Given call) { return transpose(call.x(), order); };
}

template <Movement (*kRule)(const Shape&, int64_t, bool)>
MovementRule read_blocks(Attributes& node) {
  const bool channels_lead = node.choice<int>("mode", {"DCR", "CRD"}) == 1;
  const int64_t block = node.integer("blocksize", 0);
  return [=](Given call) { return kRule(call.x(), block, channels_lead); };
}

MovementRule read_slice(Attributes& node) {
  return [starts = node.any_integers("starts"), ends = node.any_integers("ends"),
          axes = node.any_integers("axes")](Given call) {
    return slice(call.x(), call.list(1, starts), call.list(2, ends), call.list(3, axes),
                 call.list(4));
  };
}

MovementRule read_concat(Attributes& node) {
  return [axis = node.integer("axis", 1)](Given call) {
    std::vector<Shape> parts;
    for (const Tensor& input : call.inputs) parts.push_back(input.shape);
    return concat(parts, axis);
  };
}

MovementRule read_split(Attributes& node) {
  return [axis = node.integer("axis", 0), sizes = node.any_integers("split"),
          ragged = node.integer("num_outputs", 0) > 0](Given call) {
    return split(call.x(), axis, call.list(1, sizes), call.output_count, ragged);
  };
}

MovementRule read_pad(Attributes& node) {
  return [mode = node.choice<PadMode>("mode", {"constant", "reflect", "edge", "wrap"})](
             Given call) { return pad(call.x(), call.list(1), call.list(3), mode); };
}

}  // namespace

Shape MovementCall::list(size_t input, const Shape& attribute) const {
  if (!has(input)) return attribute;
  const Tensor& list = inputs[input];
  require(list.shape.size() <= 1, "input ", input, " must be a list, but has shape ", list.shape);
  if (list.type == DType::kInt32) return {list.as<int32_t>(), list.as<int32_t>() + list.size()};
  require(list.type == DType::kInt64, "input ", input, " must hold integers, not ", list.type);
  return {list.as<int64_t>(), list.as<int64_t>() + list.size()};
}

const std::vector<MovementOp>& movement_ops() {
  // Never freed: sessions may be destroyed after this library's static objects.
  static const auto* const table = new std::vector<MovementOp>{
      {"Concat", MovementOp::kCopy, 0, read_concat},
      {"DepthToSpace", MovementOp::kCopy, 0, read_blocks<depth_to_space>},
      {"Expand", MovementOp::kRepeat, 1, read_list<expand>},
      {"Flatten", MovementOp::kView, 0, read_flatten},
      {"Identity", MovementOp::kView, 0, read_identity},
      {"Pad", MovementOp::kCopy, 3, read_pad, 11},
      {"Reshape", MovementOp::kView, 1, read_reshape, 5},
      {"Slice", MovementOp::kCopy, 4, read_slice},
      {"SpaceToDepth", MovementOp::kCopy, 0, read_blocks<space_to_depth>},
      {"Split", MovementOp::kCopy, 1, read_split},
      {"Squeeze", MovementOp::kView, 1, read_axes<squeeze>},
      {"Tile", MovementOp::kRepeat, 1, read_list<tile>, 6},
      {"Transpose", MovementOp::kCopy, 0, read_transpose},
      {"Unsqueeze", MovementOp::kView, 1, read_axes<unsqueeze>},
  };
  return *table;
}

}  // namespace ortgrad::ort
