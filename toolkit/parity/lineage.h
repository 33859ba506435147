// Which nodes lie between the values that are known and one that is wrong.
#pragma once

#include "rushlight/parity.h"

namespace rushlight::parity {

class Lineage {
 public:
  /// A value that needs no node: an input, a weight, or one that the suspect gave. Both return the value's number.
  size_t add_known(std::string name, std::function<Value()> read, bool is_weight);
  size_t add_computed(std::string name, const Node& node, std::vector<size_t> inputs);

  size_t size() const { return origins_.size(); }
  void forget_from(size_t size) { origins_.resize(size); }

  /// Fills in the region and what to dump next, and for a culprit the reproducer.
  void describe(size_t value, Finding& finding, const Registry* reproduce_with) const;

 private:
  struct Origin {
    std::string name;
    const Node* node = nullptr;
    std::vector<size_t> inputs;
    std::function<Value()> read;
    bool is_weight = false;  // Or computed from weights alone.
  };

  std::vector<size_t> ancestors(size_t value) const;

  std::vector<Origin> origins_;
};

}  // namespace rushlight::parity
