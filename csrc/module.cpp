#include "common/bind.h"
#include "common/isa.h"

PYBIND11_MODULE(_C, module) {
  module.doc() = "lowshot's kernels. They trust their arguments: call them through lowshot_ext.";
  module.attr("source_digest") = LOWSHOT_SOURCE_DIGEST;
  module.attr("compiler") = __VERSION__;
#ifdef _OPENMP
  module.attr("openmp") = true;
#else
  module.attr("openmp") = false;
#endif
  module.def("active_isa", lowshot::active_isa_name);
  module.def("supported_isas", lowshot::supported_isa_names);
  module.def("select_isa", lowshot::select_isa);
  lowshot::bind_covariance(module);
}
