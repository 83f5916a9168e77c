// Lets a constant filter be packed once for the life of its node, and any other on each run.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "cpu/runtime/runtime.h"

namespace ortgrad::cpu {

// The key of a packed filter: all that the packing depends on, besides the node's own filter,
// attributes and instruction set.
struct PackingForm {
  std::string algorithm;
  Shape sizes;
};

using Packer = std::function<void(float* to)>;

// Keeps a node's filter in the few forms that were used last, since the form may change with the
// data's shape. Several runs may use it at once.
class FilterCache {
 public:
  std::shared_ptr<const float> find_or_pack(const PackingForm& form, int64_t count,
                                            const Packer& pack);
  // Returns what the screening for Winograd's algorithm found. Only the first call measures it.
  std::vector<double> tap_energies(const std::function<std::vector<double>()>& measure);

 private:
  struct Entry {
    PackingForm form;
    std::shared_ptr<const float> values;
  };

  std::mutex mutex_;
  std::vector<Entry> entries_;  // The most recently used comes first.
  std::optional<std::vector<double>> tap_energies_;
};

// A packed filter of `count` floats, aligned to a cache line. It comes from `cache`, or without one
// is packed into a workspace.
class PackedFloats {
 public:
  PackedFloats(Runtime& runtime, FilterCache* cache, const PackingForm& form, int64_t count,
               const Packer& pack);

  const float* data() const { return values_; }

 private:
  Workspace workspace_;
  std::shared_ptr<const float> cached_;  // This keeps it alive if another run evicts it.
  const float* values_;
};

}  // namespace ortgrad::cpu
