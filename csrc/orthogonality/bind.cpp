#include "common/fields.h"
#include "orthogonality/scale_free.h"

namespace lowshot {
namespace {

using namespace orthogonality;

Sizes read_sizes(Fields& in) { return {in.integer(), in.integer(), in.integer()}; }

template <class T>
struct Job {
  Layer layer;
  const T* weight;
  T* gradient;  // or null

  // The scale-free form keeps a normalised copy of the weight at the start of the workspace.
  Index copy_bytes(bool scale_free) const {
    return scale_free ? round_up(layer.groups * layer.group_size() * Index(sizeof(T)), 64) : 0;
  }
};

// Returns 0. If the workspace is too small, it only returns the size that is needed.
Index penalties(Fields in) {
  return with_real(in.flag(), [&](auto real) -> Index {
    using T = decltype(real);
    Fields shapes = in.items(), weights = in.items(), gradients = in.items();
    std::vector<Job<T>> jobs;
    while (!weights.empty()) {
      const Layer layer{shapes.integer(), shapes.integer(), shapes.integer(), read_sizes(shapes), read_sizes(shapes)};
      jobs.push_back({layer, weights.address(), gradients.empty() ? Address{} : gradients.address()});
    }
    T* values = in.address();
    const bool scale_free = in.flag();
    const int threads = int(in.integer());
    char* workspace = in.address();
    const Index available = in.integer();

    Index needed = 0;
    for (const Job<T>& job : jobs)
      needed = greater(needed, job.copy_bytes(scale_free) + LOWSHOT_DISPATCH(penalty_workspace<T>(job.layer, threads)));
    if (needed > available) return needed;
    const GilReleased released;
    for (const Job<T>& job : jobs) {
      char* rest = workspace + job.copy_bytes(scale_free);
      *values++ = T(scale_free ? LOWSHOT_DISPATCH(scale_free_penalty(job.layer, job.weight, job.gradient,
                                                                     reinterpret_cast<T*>(workspace), rest, threads))
                               : LOWSHOT_DISPATCH(penalty(job.layer, job.weight, job.gradient, rest, threads)));
    }
    return 0;
  });
}

}  // namespace

void bind_orthogonality(pybind11::module_& module) {
  def_with_fields<penalties>(module, "penalties",
                             {"is_double", "shapes", "weights", "gradients", "values", "scale_free", "threads",
                              "workspace", "workspace_bytes"});
}

}  // namespace lowshot
