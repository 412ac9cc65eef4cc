#include "common/bind.h"

#include "covariance/problem.h"

namespace lowshot {
namespace {

using namespace covariance;
using ShapeTuple = std::tuple<int, int, int, int, bool>;
using SideTuple = std::tuple<Address, Address, Address, Index>;

Index workspace_bytes(ShapeTuple shape) { return LOWSHOT_DISPATCH(covariance_workspace(from_tuple<Shape>(shape))); }

void forward(bool is_double, ShapeTuple shape, SideTuple left, SideTuple right, Index pairs, double matrix_noise,
             Address values, Address factors, Address workspace, int workers) {
  with_real(is_double, [&](auto real) {
    using T = decltype(real);
    const Forward<T> problem{from_tuple<Shape>(shape), from_tuple<Side<T>>(left), from_tuple<Side<T>>(right), pairs, matrix_noise, values, factors};
    LOWSHOT_DISPATCH(covariance_forward(problem, workspace, workers));
  });
}

void backward(bool is_double, ShapeTuple shape, bool for_left, Address factors, Address upstream, Address sorted_index,
              Address order, Index pairs, Index sets, Address gradient, int threads) {
  with_real(is_double, [&](auto real) {
    const Backward<decltype(real)> problem{from_tuple<Shape>(shape), for_left, factors, upstream, sorted_index, order, pairs, sets, gradient};
    LOWSHOT_DISPATCH(covariance_backward(problem, threads));
  });
}

void centre(bool is_double, Address data, Address mask, Index sets, int rows, int dimensions, Address out, int threads) {
  with_real(is_double, [&](auto real) {
    const Centring<decltype(real)> problem{data, mask, sets, rows, dimensions, out};
    LOWSHOT_DISPATCH(covariance_centre(problem, threads));
  });
}

}  // namespace

void bind_covariance(pybind11::module_& module) {
  module.def("covariance_workspace", workspace_bytes);
  module.def("covariance_forward", forward, WithoutGil());
  module.def("covariance_backward", backward, WithoutGil());
  module.def("covariance_centre", centre, WithoutGil());
}

}  // namespace lowshot
