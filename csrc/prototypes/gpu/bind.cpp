// A launch blocks when its stream's queue is full, so each call releases the GIL.
#include "prototypes/bind.h"

#include "prototypes/gpu/launchers.h"

namespace lowshot {
namespace {

using namespace prototypes;

cuda::Chunk read_chunk(Fields in) { return {in.integer(), in.integer(), in.integer(), in.integer()}; }

cuda::Stream read_stream(Fields in) { return {int(in.integer()), std::uintptr_t(in.integer())}; }

cuda::SplitArrays read_arrays(Fields in) {
  return {in.address(), in.address(), in.address(), in.address(), in.address(), in.address(), in.address(),
          in.address(), in.integer(), in.integer(), in.integer(), in.integer(), in.integer()};
}

template <template <class> class Route>
Index workspace_bytes(Fields in) {
  return with_real(in.flag(), [&](auto real) {
    const Shape shape = read_shape(in.items());
    const cuda::Chunk chunk = read_chunk(in.items());
    return Route<decltype(real)>::workspace_bytes(shape, chunk, in.flag());
  });
}

// Reads the type and the stream, which every launcher takes first. `read` returns the launch to make.
template <class Read>
Index launch(Fields& in, Read read) {
  const bool is_double = in.flag();
  const cuda::Stream stream = read_stream(in.items());
  with_real(is_double, [&](auto real) {
    const auto run = read(real);
    const GilReleased released;
    run(stream);
  });
  return 0;
}

Index direct(Fields in) {
  return launch(in, [&](auto real) {
    using T = decltype(real);
    const Problem<T> problem = read_problem<T>(in.items());
    const cuda::Chunk chunk = read_chunk(in.items());
    char* workspace = in.address();
    return [=](cuda::Stream stream) { cuda::DirectRoute<T>::run(problem, chunk, workspace, stream); };
  });
}

Index split(Fields in) {
  return launch(in, [&](auto real) {
    using T = decltype(real);
    const auto step = cuda::SplitStep(in.integer());
    const Problem<T> problem = read_problem<T>(in.items());
    const cuda::Chunk chunk = read_chunk(in.items());
    const cuda::SplitArrays arrays = read_arrays(in.items());
    char* workspace = in.address();
    return [=](cuda::Stream stream) { cuda::SplitRoute<T>::run(step, problem, chunk, arrays, workspace, stream); };
  });
}

Index topk_gradients(Fields in) {
  return launch(in, [&](auto real) {
    using T = decltype(real);
    const Problem<T> problem = read_problem<T>(in.items());
    double* class_sums = in.address();
    return [=](cuda::Stream stream) { cuda::DirectRoute<T>::topk_gradients(problem, class_sums, stream); };
  });
}

Index scale_gradients(Fields in) {
  return launch(in, [&](auto real) {
    using T = decltype(real);
    const T* factor = in.address();
    Fields given = in.items();
    T* const gradients[3] = {given.address(), given.address(), given.empty() ? Address{} : given.address()};
    const Index sizes[3] = {in.integer(), in.integer(), gradients[2] != nullptr};
    return [=](cuda::Stream stream) { cuda::DirectRoute<T>::scale_gradients(factor, gradients, sizes, stream); };
  });
}

Index means_forward(Fields in) {
  return launch(in, [&](auto real) {
    using T = decltype(real);
    const Means<T> problem = read_means<T>(in.items());
    T* shares = in.address();
    double* scratch = in.address();
    const Index copies = in.integer();
    return [=](cuda::Stream stream) { cuda::ClassMeans<T>::forward(problem, shares, scratch, copies, stream); };
  });
}

Index means_backward(Fields in) {
  return launch(in, [&](auto real) {
    using T = decltype(real);
    const Means<T> problem = read_means<T>(in.items());
    const T* shares = in.address();
    return [=](cuda::Stream stream) { cuda::ClassMeans<T>::backward(problem, shares, stream); };
  });
}

}  // namespace

void bind_gpu_prototypes(pybind11::module_& module) {
  module.attr("gpu_split_alignment") = cuda::kSplitAlignment;
  def_with_fields<workspace_bytes<cuda::DirectRoute>>(module, "gpu_direct_workspace",
                                                      {"is_double", "shape", "chunk", "with_gradients"});
  def_with_fields<direct>(module, "gpu_direct", {"is_double", "stream", "problem", "chunk", "workspace"});
  def_with_fields<workspace_bytes<cuda::SplitRoute>>(module, "gpu_split_workspace",
                                                     {"is_double", "shape", "chunk", "with_gradients"});
  def_with_fields<split>(module, "gpu_split",
                         {"is_double", "stream", "step", "problem", "chunk", "arrays", "workspace"});
  def_with_fields<topk_gradients>(module, "gpu_topk_gradients", {"is_double", "stream", "problem", "class_sums"});
  def_with_fields<scale_gradients>(module, "gpu_scale_gradients",
                                   {"is_double", "stream", "factor", "gradients", "query_values", "prototype_values"});
  def_with_fields<means_forward>(module, "gpu_means",
                                 {"is_double", "stream", "problem", "shares", "scratch", "copies"});
  def_with_fields<means_backward>(module, "gpu_means_backward", {"is_double", "stream", "problem", "shares"});
}

}  // namespace lowshot
