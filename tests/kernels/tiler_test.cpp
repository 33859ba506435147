#include "kernels/parallel/tiler.h"

#include <catch2/generators/catch_generators.hpp>
#include <set>

#include "kernels/attention/attention.h"
#include "tests/support.h"

namespace rushlight::test {
namespace {

using namespace kernels;

// Its members take one part each in turn, as threads of equal speed would.
class TakingTurns : public Team {
 public:
  using Team::Team;

  void run(int64_t threads, c10::function_ref<bool(int64_t)> do_next_part) override {
    for (int64_t member = 0; do_next_part(member); member = (member + 1) % threads) busy.insert(member);
  }

  std::set<int64_t> busy;
};

TEST_CASE("The blocks of a grid cover each output once, whatever the number of threads", "[kernels]") {
  const int64_t threads = GENERATE(1, 2, 3, 16, 64);
  const auto [matrices, rows, columns] = GENERATE(table<int64_t, int64_t, int64_t>(
      {{1, 1, 1}, {1, 1, 1000}, {1, 784, 128}, {1, 49, 2048}, {1, 3137, 7}, {2, 50, 70}, {12, 128, 1}, {600, 3, 65}}));
  const int64_t setup_rows = GENERATE(0, 32);
  CAPTURE(threads, matrices, rows, columns, setup_rows);
  const Grid grid{matrices, rows, columns, 16, 100'000, setup_rows};
  const Tensor visits = at::zeros({matrices, rows, columns}, at::kInt);
  const TakingTurns team(threads);
  bool are_well_formed = true;
  for_each_block(grid, [&](const Block& block) {
    are_well_formed &= block.columns.begin % grid.column_step == 0 && block.rows.size() > 0 && block.columns.size() > 0;
    visits[block.matrix]
        .narrow(0, block.rows.begin, block.rows.size())
        .narrow(1, block.columns.begin, block.columns.size()) += 1;
  });
  CHECK(are_well_formed);
  CHECK((visits == 1).all().item<bool>());
}

TEST_CASE("Large work reaches every thread, and small work wakes none", "[kernels]") {
  const int64_t threads = GENERATE(16, 64);
  const auto busy_threads = [&](const auto& work) {
    TakingTurns team(threads);
    work();
    return std::ssize(team.busy);
  };
  const auto busy_on = [&](const Grid& grid) {
    return busy_threads([&] { for_each_block(grid, [](const Block&) {}); });
  };
  CHECK(busy_on({.rows = 784, .columns = 128, .column_step = 64, .cost = 512}) == threads);
  CHECK(busy_on({.rows = 1, .columns = 50'000, .column_step = 64, .cost = 768}) == threads);
  CHECK(busy_on({.matrices = 2, .rows = 512, .columns = 512, .column_step = 64, .cost = 512}) == threads);
  CHECK(busy_on({.rows = 4, .columns = 64, .column_step = 64, .cost = 64}) == 0);
  const Tensor cache = at::ones({1, 4, 4000, 64});
  CHECK(busy_threads([&] { fused_attention(at::ones({1, 4, 1, 64}), cache.mT(), cache, {}); }) == threads);
}

TEST_CASE("Scratch memory that is in use is not handed out again", "[kernels]") {
  std::vector<Scratch> held;
  for (int i = 0; i < 9; ++i) std::fill_n(held.emplace_back(1000).data(), 1000, static_cast<float>(i));
  for (float i = 0; const Scratch& block : held) CHECK(std::count(block.data(), block.data() + 1000, i++) == 1000);
}

}  // namespace
}  // namespace rushlight::test
