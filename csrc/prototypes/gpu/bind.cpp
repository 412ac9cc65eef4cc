#include "prototypes/bind.h"

#include "prototypes/gpu/launchers.h"

namespace lowshot {
namespace {

using namespace prototypes;
using ChunkTuple = std::tuple<Index, Index, Index, Index>;
using ArraysTuple = std::tuple<Address, Address, Address, Address, Address, Address, Address, Address, Index, Index, Index, Index, Index>;

template <template <class> class Route>
Index workspace_bytes(bool is_double, ShapeTuple shape, ChunkTuple chunk, bool gradients) {
  return with_real(is_double, [&](auto real) {
    return Route<decltype(real)>::workspace_bytes(from_tuple<Shape>(shape), from_tuple<cuda::Chunk>(chunk), gradients);
  });
}

void direct(bool is_double, const ProblemTuple& problem, ChunkTuple chunk, Address workspace, StreamTuple stream) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    cuda::DirectRoute<T>::run(problem_from<T>(problem), from_tuple<cuda::Chunk>(chunk), workspace, from_tuple<cuda::Stream>(stream));
  });
}

void split(int step, bool is_double, const ProblemTuple& problem, ChunkTuple chunk, const ArraysTuple& arrays, Address workspace,
           StreamTuple stream) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    cuda::SplitRoute<T>::run(cuda::SplitStep(step), problem_from<T>(problem), from_tuple<cuda::Chunk>(chunk),
                             from_tuple<cuda::SplitArrays>(arrays), workspace, from_tuple<cuda::Stream>(stream));
  });
}

void topk_gradients(bool is_double, const ProblemTuple& problem, Address class_sums, StreamTuple stream) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    cuda::DirectRoute<T>::topk_gradients(problem_from<T>(problem), class_sums, from_tuple<cuda::Stream>(stream));
  });
}

void scale_gradients(bool is_double, Address factor, Address by_query, Index query_values, Address by_prototype, Index prototype_values,
                     Address by_scale, StreamTuple stream) {
  with_real(is_double, [&](auto real) {
    cuda::DirectRoute<decltype(real)>::scale_gradients(factor, {by_query, by_prototype, by_scale},
                                                       {query_values, prototype_values, by_scale.value != 0}, from_tuple<cuda::Stream>(stream));
  });
}

void means_forward(bool is_double, const MeansTuple& problem, Address shares, Address scratch, Index copies, StreamTuple stream) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    cuda::ClassMeans<T>::forward(from_tuple<Means<T>>(problem), shares, scratch, copies, from_tuple<cuda::Stream>(stream));
  });
}

void means_backward(bool is_double, const MeansTuple& problem, Address shares, StreamTuple stream) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    cuda::ClassMeans<T>::backward(from_tuple<Means<T>>(problem), shares, from_tuple<cuda::Stream>(stream));
  });
}

}  // namespace

// A launch blocks when the stream's queue is full, so these too release the GIL.
void bind_gpu_prototypes(pybind11::module_& module) {
  module.attr("gpu_split_alignment") = cuda::kSplitAlignment;
  module.def("gpu_direct_workspace", workspace_bytes<cuda::DirectRoute>);
  module.def("gpu_direct", direct, WithoutGil());
  module.def("gpu_split_workspace", workspace_bytes<cuda::SplitRoute>);
  module.def("gpu_split", split, WithoutGil());
  module.def("gpu_topk_gradients", topk_gradients, WithoutGil());
  module.def("gpu_scale_gradients", scale_gradients, WithoutGil());
  module.def("gpu_means", means_forward, WithoutGil());
  module.def("gpu_means_backward", means_backward, WithoutGil());
}

}  // namespace lowshot
