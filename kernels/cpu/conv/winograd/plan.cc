#include "cpu/conv/winograd/plan.h"

#include <limits>
#include <map>
#include <mutex>
#include <random>

#include "cpu/conv/winograd/candidates.h"
#include "cpu/conv/winograd/cost.h"

namespace ortgrad::cpu::winograd {
namespace {

constexpr double kLeastGain = 1.08;  // A tie goes to direct sums, which are more accurate.
// Threads wait idle for a job's last tasks. That is modelled as this many extra tasks.
constexpr double kIdleTasks = 1;
constexpr int kTilingsTried = 6;
constexpr size_t kPlansKept = 512;

std::optional<Plan> search(const Request& request) {
  std::multimap<double, Tiles> ranked;
  for (const Tiles& tiles : list_tilings(request)) {
    ranked.emplace(CostModel(request, tiles).least_cycles(), tiles);
  }
  std::optional<Plan> best;
  const double direct = direct_cycles(request), screening = screening_cycles(request);
  const double limit = direct / kLeastGain - screening;
  double least = std::numeric_limits<double>::infinity();
  int tried = 0;
  for (const auto& entry : ranked) {
    if (entry.first >= std::min(limit, least) || tried++ == kTilingsTried) break;
    const Tiles& tiles = entry.second;
    const CostModel model(request, tiles);
    for_each_blocking(request, tiles, [&](const Blocking& blocking) {
      const double cycles = model.cycles(blocking);
      const double with_waiting = cycles * (1 + kIdleTasks / blocking.tasks());
      if (cycles >= limit || with_waiting >= least) return;
      least = with_waiting;
      best = Plan{tiles, blocking, 1 - (cycles + screening) / direct};
    });
  }
  return best;
}

std::optional<Plan> draw(const Request& request, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Tiles> tilings = list_tilings(request);
  std::shuffle(tilings.begin(), tilings.end(), random);
  for (const Tiles& tiles : tilings) {
    std::vector<Blocking> blockings;
    for_each_blocking(request, tiles, [&](const Blocking& each) { blockings.push_back(each); });
    if (blockings.empty()) continue;
    // A drawn plan is used whatever it costs, however many of its tiles must be replaced.
    const double saving = std::numeric_limits<double>::infinity();
    return Plan{tiles, blockings[random() % blockings.size()], saving};
  }
  return std::nullopt;
}

Shape key_of(const Request& request) {
  const ConvProblem& problem = request.problem;
  Shape key{reinterpret_cast<intptr_t>(&request.simd), static_cast<int64_t>(request.direction)};
  key.insert(key.end(), {request.weight_gradient, request.constant_filter, request.split_k});
  key.insert(key.end(), {problem.batch, problem.in_channels, problem.out_channels, problem.groups});
  key.insert(key.end(), {problem.channels_last, problem.filter_channels_last});
  for (const ConvAxis& axis : problem.axes) {
    key.insert(key.end(), {axis.input, axis.output, axis.kernel, axis.stride, axis.pad});
  }
  return key;
}

}  // namespace

// A search takes as long as a small convolution, so its result is kept.
std::optional<Plan> choose_plan(const Request& request, uint64_t seed) {
  if (!may_apply(request.problem)) return std::nullopt;
  if (seed != 0) return draw(request, seed);
  const Shape key = key_of(request);
  static std::mutex mutex;
  static std::map<Shape, std::optional<Plan>> plans;
  const std::lock_guard lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kPlansKept) plans.clear();
  return plans.emplace(key, search(request)).first->second;
}

}  // namespace ortgrad::cpu::winograd
