// Which nodes lie between the values that are known and one that is wrong.
#pragma once

#include "toolkit/parity/track.h"

namespace rushlight::parity {

/// An alternative of the value that has this name in a dump.
using Choice = std::pair<std::string, Alternative>;

class Lineage {
 public:
  /// A value that needs no node: an input, a weight, or one that the suspect gave. Both return the value's number.
  size_t add_known(std::string name, std::function<Value()> read, bool is_weight);
  size_t add_computed(std::string name, const Node& node, std::vector<size_t> inputs);
  /// Marks a computed value as one that the suspect may honestly have otherwise, so that it is worth dumping.
  void mark_uncertain(size_t value, std::vector<Choice> choices);

  size_t size() const { return origins_.size(); }
  void forget_from(size_t size) { origins_.resize(size); }

  /// Fills in the region and what to dump next, and for a culprit the reproducer.
  void describe(size_t value, Finding& finding, const Registry* reproduce_with) const;
  /// A few of the values between this one and the known ones.
  Names worth_dumping(size_t value) const;
  /// The other ways in which the near-ties among those values could have gone.
  std::vector<Choice> choices_above(size_t value) const;

 private:
  struct Origin {
    std::string name;
    const Node* node = nullptr;
    std::vector<size_t> inputs;
    std::function<Value()> read;
    bool is_weight = false;  // Or computed from weights alone.
    bool is_uncertain = false;
    std::vector<Choice> choices;
  };

  std::vector<size_t> ancestors(size_t value) const;

  std::vector<Origin> origins_;
};

}  // namespace rushlight::parity
