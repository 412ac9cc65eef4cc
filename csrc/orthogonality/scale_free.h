// The scale-free penalty: v / (1 + v), where v is the variance of the squared singular values once their mean is 1.
#pragma once

#include "orthogonality/problem.h"

namespace lowshot {
LOWSHOT_DECLARE_PER_ISA(
    // `normalised` is scratch of the weight's size. The other arguments are those of `penalty`.
    template <class T> double scale_free_penalty(const orthogonality::Layer& layer, const T* weight, T* gradient,
                                                 T* normalised, char* workspace, int threads))
}  // namespace lowshot
