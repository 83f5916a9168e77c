#include "ort/provider/placement.h"

#include <string_view>
#include <unordered_set>

#include "ort/operator.h"

namespace ortgrad::ort {
namespace {

// ORT lists things by two calls: one for their number, and one that fills an array.
template <class Owner, class Item>
std::vector<const Item*> list(const Owner* owner, OrtStatus* (*count)(const Owner*, size_t*),
                              OrtStatus* (*fill)(const Owner*, const Item**, size_t)) {
  size_t size = 0;
  check(count(owner, &size));
  std::vector<const Item*> items(size);
  if (size > 0) check(fill(owner, items.data(), size));
  return items;
}

template <class Owner>
std::string_view text(const Owner* owner, OrtStatus* (*get)(const Owner*, const char**)) {
  const char* value = "";
  if (owner) check(get(owner, &value));
  return value;
}

std::vector<const OrtValueInfo*> inputs_of(const OrtNode* node) {
  return list(node, api().Node_GetNumInputs, api().Node_GetInputs);
}

}  // namespace

void claim_nodes(const OrtGraph* graph, OrtEpGraphSupportInfo* claims) {
  std::unordered_set<std::string_view> on_device;
  std::vector<const OrtNode*> shapes;
  for (const OrtNode* node : list(graph, api().Graph_GetNumNodes, api().Graph_GetNodes)) {
    const std::string_view domain = text(node, api().Node_GetDomain);
    if (domain.empty() && text(node, api().Node_GetOperatorType) == "Shape") shapes.push_back(node);
    if (domain != kDomain && domain != kInternalDomain) continue;
    check(provider_api().EpGraphSupportInfo_AddSingleNode(claims, node));
    for (const auto& values :
         {inputs_of(node), list(node, api().Node_GetNumOutputs, api().Node_GetOutputs)}) {
      for (const OrtValueInfo* value : values)
        on_device.insert(text(value, api().GetValueInfoName));
    }
  }
  for (const OrtNode* node : shapes) {
    if (on_device.count(text(inputs_of(node).at(0), api().GetValueInfoName))) {
      check(provider_api().EpGraphSupportInfo_AddSingleNode(claims, node));
    }
  }
}

}  // namespace ortgrad::ort
