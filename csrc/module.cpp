#include "common/bind.h"
#include "common/isa.h"
#include "common/stream.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace {

// Faulting in a large new buffer 4 KB at a time can cost more than filling it.
void prefer_huge_pages([[maybe_unused]] lowshot::Address start, [[maybe_unused]] std::uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kPage = 2 << 20;
  const std::uintptr_t first = lowshot::round_up(start.value, kPage), end = (start.value + bytes) / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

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
  module.def("prefer_huge_pages", prefer_huge_pages);
  lowshot::bind_covariance(module);
  lowshot::bind_orthogonality(module);
  lowshot::bind_prototypes(module);
#ifdef LOWSHOT_WITH_CUDA
  module.attr("cuda") = LOWSHOT_CUDA_ARCHITECTURES;
  module.def("cuda_obstacle", lowshot::cuda::obstacle);
  lowshot::bind_gpu_prototypes(module);
#else
  module.attr("cuda") = "";
#endif
}
