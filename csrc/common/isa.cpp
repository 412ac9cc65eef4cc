#include "common/isa.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace lowshot {
namespace {

const char* const kNames[] = {"portable", "avx2", "avx512"};

Isa best_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw"))
    return Isa::avx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return Isa::avx2;
#endif
  return Isa::portable;
}

std::atomic<Isa> active{best_isa()};

}  // namespace

Isa active_isa() { return active.load(std::memory_order_relaxed); }

std::string active_isa_name() { return kNames[int(active_isa())]; }

std::vector<std::string> supported_isa_names() { return {kNames, kNames + int(best_isa()) + 1}; }

void select_isa(const std::string& name) {
  const auto names = supported_isa_names();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    throw std::invalid_argument("this CPU cannot run instruction set '" + name + "'; its best is " + names.back());
  active = Isa(found - names.begin());
}

}  // namespace lowshot
