// The prototype ops' CUDA sources and bindings, built against the fibers in common/gpu.h.
#include "prototypes/gpu/bind.cpp"
#include "prototypes/gpu/direct.cu"
#include "prototypes/gpu/means.cu"
#include "prototypes/gpu/split.cu"

PYBIND11_MODULE(simulated_cuda, module) {
  lowshot::bind_gpu_prototypes(module);
  module.def("launches", [] { return lowshot::cuda::simulator.launches; });
}
