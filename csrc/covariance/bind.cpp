#include "common/fields.h"
#include "covariance/cuda.h"
#include "covariance/problem.h"

namespace lowshot {
namespace {

using namespace covariance;
using namespace pybind11::literals;
using pybind11::kw_only;
using ShapeTuple = std::tuple<int, int, int, int, bool>;
using SideTuple = std::tuple<Address, Address, Address, Index>;

// The last argument of each call says where to run: a number of CPU threads, or a CUDA device and stream.
using StreamTuple = std::tuple<int, std::uintptr_t>;

int workers(Index pairs, int threads) { return int(lesser<Index>(pairs, threads)); }

Index measure(const Shape& shape, Index pairs, int threads) {
  return workers(pairs, threads) * LOWSHOT_DISPATCH(covariance_workspace(shape));
}

template <class T>
void run(const Forward<T>& problem, char* workspace, int threads) {
  LOWSHOT_DISPATCH(covariance_forward(problem, workspace, workers(problem.pairs, threads)));
}

template <class T>
void run(const Backward<T>& problem, int threads) {
  LOWSHOT_DISPATCH(covariance_backward(problem, threads));
}

#ifdef LOWSHOT_WITH_CUDA
Index measure(const Shape& shape, Index pairs, StreamTuple stream) {
  return cuda::covariance_workspace(shape, pairs, std::get<0>(stream));
}

template <class T>
void run(const Forward<T>& problem, char* workspace, StreamTuple stream) {
  cuda::covariance_forward(problem, workspace, from_tuple<cuda::Stream>(stream));
}

template <class T>
void run(const Backward<T>& problem, StreamTuple stream) {
  cuda::covariance_backward(problem, from_tuple<cuda::Stream>(stream));
}
#endif

template <class Where>
Index workspace_bytes(ShapeTuple shape, Index pairs, Where where) {
  return measure(from_tuple<Shape>(shape), pairs, where);
}

template <class Where>
void forward(bool is_double, ShapeTuple shape, SideTuple left, SideTuple right, Index pairs, double matrix_noise,
             Address values, Address factors, Address workspace, Where where) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    run(Forward<T>{from_tuple<Shape>(shape), from_tuple<Side<T>>(left), from_tuple<Side<T>>(right), pairs, matrix_noise,
                   values, factors},
        workspace, where);
  });
}

template <class Where>
void backward(bool is_double, ShapeTuple shape, bool for_left, Address factors, Address upstream, Address sorted_index,
              Address order, Index pairs, Index sets, Address gradient, Where where) {
  with_real(is_double, [&](auto real) {
    run(Backward<decltype(real)>{from_tuple<Shape>(shape), for_left, factors, upstream, sorted_index, order, pairs,
                                 sets, gradient},
        where);
  });
}

Sets read_sets(Fields in) { return {in.integer(), in.integer(), in.integer(), int(in.integer())}; }

Index matrix_bytes(Fields in) {
  return with_real(in.flag(), [&](auto real) {
    const Sets sets = read_sets(in.items());
    const bool backward = in.flag();
    return LOWSHOT_DISPATCH(matrix_workspace<decltype(real)>(sets, backward));
  });
}

Index matrix(Fields in) {
  with_real(in.flag(), [&](auto real) {
    using T = decltype(real);
    const Sets sets = read_sets(in.items());
    const T* data = in.address();
    const bool* mask = in.address();
    T* centred = in.address();
    T* out = in.address();
    char* workspace = in.address();
    const GilReleased released;
    LOWSHOT_DISPATCH(matrix_forward(sets, data, mask, centred, out, workspace));
  });
  return 0;
}

Index matrix_gradient(Fields in) {
  with_real(in.flag(), [&](auto real) {
    using T = decltype(real);
    const Sets sets = read_sets(in.items());
    const T* centred = in.address();
    const bool* mask = in.address();
    const T* upstream = in.address();
    T* out = in.address();
    char* workspace = in.address();
    const GilReleased released;
    LOWSHOT_DISPATCH(matrix_backward(sets, centred, mask, upstream, out, workspace));
  });
  return 0;
}

template <class Where>
void bind_distance(pybind11::module_& module) {
  module.def("covariance_workspace", workspace_bytes<Where>, kw_only(), "shape"_a, "pairs"_a, "where"_a);
  module.def("covariance_forward", forward<Where>, WithoutGil(), kw_only(), "is_double"_a, "shape"_a, "left"_a,
             "right"_a, "pairs"_a, "matrix_noise"_a, "values"_a, "factors"_a, "workspace"_a, "where"_a);
  module.def("covariance_backward", backward<Where>, WithoutGil(), kw_only(), "is_double"_a, "shape"_a, "for_left"_a,
             "factors"_a, "upstream"_a, "sorted_index"_a, "order"_a, "pairs"_a, "sets"_a, "gradient"_a, "where"_a);
}

}  // namespace

void bind_covariance(pybind11::module_& module) {
  bind_distance<int>(module);
  def_with_fields<matrix_bytes>(module, "matrix_workspace", {"is_double", "sets", "backward"});
  def_with_fields<matrix>(module, "matrix_forward",
                          {"is_double", "sets", "data", "mask", "centred", "out", "workspace"});
  def_with_fields<matrix_gradient>(module, "matrix_backward",
                                   {"is_double", "sets", "centred", "mask", "upstream", "out", "workspace"});
#ifdef LOWSHOT_WITH_CUDA
  bind_distance<StreamTuple>(module);
#endif
}

}  // namespace lowshot
