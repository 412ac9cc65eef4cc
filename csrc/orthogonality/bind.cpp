#include "common/bind.h"

#include "orthogonality/scale_free.h"

namespace lowshot {
namespace {

using namespace orthogonality;

// Python gives each layer's numbers end to end, in the order of its fields.
std::vector<Layer> layers_from(const std::vector<Index>& numbers) {
  std::vector<Layer> layers;
  for (const Index* n = numbers.data(); n < numbers.data() + numbers.size(); n += 3 + 2 * kAxes)
    layers.push_back({n[0], n[1], n[2], {n[3], n[4], n[5]}, {n[6], n[7], n[8]}});
  return layers;
}

// One layer at a time uses the workspace.
template <class T>
struct Workspace {
  T* normalised;
  char* rest;

  Workspace(Arena& arena, const Layer& layer, bool scale_free, int threads)
      : normalised(arena.take<T>(scale_free ? layer.groups * layer.group_size() : 0)),
        rest(arena.take<char>(LOWSHOT_DISPATCH(penalty_workspace<T>(layer, threads)))) {}
};

Index workspace_bytes(bool is_double, const std::vector<Index>& shapes, bool scale_free, int threads) {
  return with_real(is_double, [&](auto real) {
    Index most = 0;
    for (const Layer& layer : layers_from(shapes)) {
      Arena measure;
      Workspace<decltype(real)>(measure, layer, scale_free, threads);
      most = greater(most, measure.slow_used);
    }
    return most;
  });
}

// `gradients` is empty, or has one array for each weight.
void penalties(bool is_double, const std::vector<Index>& shapes, bool scale_free, const std::vector<Address>& weights, Address values,
               const std::vector<Address>& gradients, Address workspace, int threads) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    T* value = values;
    const std::vector<Layer> layers = layers_from(shapes);
    for (std::size_t i = 0; i < layers.size(); ++i) {
      const Layer& layer = layers[i];
      Arena arena{workspace};
      const Workspace<T> work(arena, layer, scale_free, threads);
      T* gradient = gradients.empty() ? Address{} : gradients[i];
      value[i] = T(scale_free ? LOWSHOT_DISPATCH(scale_free_penalty<T>(layer, weights[i], gradient, work.normalised, work.rest, threads))
                              : LOWSHOT_DISPATCH(penalty<T>(layer, weights[i], gradient, work.rest, threads)));
    }
  });
}

}  // namespace

void bind_orthogonality(pybind11::module_& module) {
  module.def("penalty_workspace", workspace_bytes);
  module.def("penalties", penalties, WithoutGil());
}

}  // namespace lowshot
