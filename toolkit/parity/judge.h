// The walk through a graph that holds each value of a dump against the referee.
#pragma once

#include <set>
#include <unordered_set>

#include "toolkit/parity/lineage.h"
#include "toolkit/parity/referee.h"

namespace rushlight::parity {

/// A dump, and what is known or supposed about how it was made.
struct Evidence {
  std::shared_ptr<const Dump> dump;
  /// How it may hold floats. If that is given, its real values may be of any real type.
  std::optional<Format> narrowest;
  /// The near-ties that it decided otherwise than the declared types do, in values that it does not show.
  std::set<Choice> choices;
  /// It approximates no function, and differs in none of the near-ties that are too many to choose among.
  bool is_strict = false;
};

/// What one walk through the graph has found.
struct Hearing {
  Report report;
  std::map<std::string, Measurement> measurements;  ///< By the name of the value.
  std::set<Choice> open_choices;                    ///< Those that could change a culprit.
};

/// Outputs are spoiled if they are further than this from the referee's, in the L2 norm.
inline constexpr double kSpoiledFrom = 1e-2;

/// The fixed `atol` and `rtol` for a value, if it has any.
std::optional<std::pair<double, double>> fixed_bound(const Options& options, const std::string& name);

class Judge {
 public:
  /// `graph` is from `plain_graph`.
  Judge(const Graph& graph, Evidence evidence, const Options& options);
  Hearing operator()(const Feeds& feeds) &&;

 private:
  Track known(const std::string& name, Track track, bool is_weight);
  /// `suffix` is what the names of the values have in the dump, such as "@3".
  Tracks walk(const Graph& graph, Tracks inputs, const std::string& suffix);
  /// Judges the output `name` of a node, and gives it as later nodes are to see it.
  Track settle(const Node& node, const Tracks& inputs, const std::string& name, const std::string& suffix,
               Outcome outcome);
  void follow_hidden(const Node& node, const std::string& key, Outcome& outcome);
  void judge(const Node& node, const Tracks& inputs, const std::string& name, Value& given, Outcome& outcome,
             Check& check);
  std::optional<Finding> check_form(Value& given, const Track& track, Check& check) const;
  std::optional<Finding> examine(const Node& node, const Tracks& inputs, size_t output, const Value& given,
                                 const Outcome& outcome, Check& check);
  bool looks_rounded(const Node& node, const Tracks& inputs, size_t output, const Value& given, const Outcome& outcome,
                     double error);
  void follow_differences(const Node& node, const Tracks& inputs, const Check& check, bool was_checked,
                          Outcome& outcome);
  void note_lost_number(const Node& node, Check check, int64_t place, Outcome& outcome);
  void record(const Check& check, const std::string& name);
  void add_finding(std::vector<Finding>& list, const Node& node, Finding finding, size_t origin);

  // In conclusion.cpp.
  OutputResult check_output(const std::string& name, Track track);
  void resolve(OutputResult& result, const Track& track) const;
  void conclude();

  // In subgraphs.cpp: If, Loop and Scan are followed node by node where the dump has values from inside them.
  void find_inner_values();
  std::optional<Tracks> descend(const Node& node, const Tracks& inputs, const std::string& suffix);
  Tracks walk_body(const Graph& body, Tracks arguments, const Node& owner, const Tracks& inputs,
                   const std::string& suffix);
  std::optional<Tracks> walk_loop(const Node& node, const Tracks& inputs, const std::string& suffix);
  std::optional<Tracks> walk_scan(const Node& node, const Tracks& inputs, const std::string& suffix);

  const Graph& graph_;
  Evidence evidence_;
  const Options& options_;
  Referee referee_;
  Lineage lineage_;
  Report report_;
  std::map<std::string, Measurement> measurements_;
  std::set<Choice> open_choices_;
  std::map<std::string, size_t>
      output_origins_;  // As they were computed, before the suspect's values took their place.
  std::unordered_set<const Node*> entered_;
  std::unordered_set<std::string> ambiguous_;  // Names that several subgraphs define.
  size_t depth_ = 0;
  std::unordered_set<std::string> used_;
  std::unordered_map<std::string, size_t> rows_;
  std::set<std::pair<std::string, Cause>> reported_;
  std::set<std::string> later_culprits_;  // Values that are wrong below another that clearly is.
  std::set<size_t> harmful_notes_;
  int64_t unjudged_ = 0;
};

}  // namespace rushlight::parity
