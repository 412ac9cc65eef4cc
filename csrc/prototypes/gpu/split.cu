#include "prototypes/gpu/split_gradients.h"
#include "prototypes/gpu/split_head.h"

namespace lowshot::cuda {
namespace {

template <class T>
void split_operands(const Problem<T>& whole, const Problem<T>& part, Chunk chunk, const SplitArrays& arrays,
                    const SplitWorkspace<T>& work, Stream stream) {
  using Stored = typename Split<T>::Stored;
  const auto [episodes, queries, classes, dimensions, threads] = part.shape;
  // Later chunks of an episode find its prototypes ready.
  const Index new_episodes = chunk.first_query == 0 ? episodes : 0;
  const auto centres =
      elementwise(new_episodes * dimensions, FindCentre<T>{part.prototypes, classes, dimensions, work.centres});
  const auto zeros =
      elementwise(part.query_gradient ? new_episodes * classes * dimensions : 0, SetToZero{work.class_sums});
  launch(Beside(centres, Beside(zeros, elementwise(episodes, ResetPeaks{work.peaks, new_episodes > 0}))), stream);

  const CentredRows<T> prototypes{part.prototypes, work.centres, new_episodes, classes, dimensions};
  const CentredRows<T> rows{part.queries, work.centres, episodes, queries, dimensions};
  const SplitRows<T> of_queries{rows,
                                queries,
                                arrays.padded_dimensions,
                                kLowFirst,
                                nullptr,
                                work.query_scales,
                                static_cast<Stored*>(arrays.queries),
                                nullptr};
  const SplitRows<T> of_prototypes{prototypes,
                                   arrays.padded_classes,
                                   arrays.padded_dimensions,
                                   kLowSecond,
                                   work.peaks,
                                   work.prototype_scales,
                                   static_cast<Stored*>(arrays.prototypes),
                                   static_cast<Stored*>(arrays.stacked_prototypes)};
  launch(Beside(work.totals.before(whole, chunk), Beside(FindPrototypePeak<T>{prototypes, work.peaks}, of_queries)),
         stream, Group::kSharedBytes);
  launch(of_prototypes, stream);
}

}  // namespace

template <class T>
Index SplitRoute<T>::workspace_bytes(const prototypes::Shape& shape, Chunk chunk, bool gradients) {
  Arena measure;
  SplitWorkspace<T>(measure, shape, chunk, gradients);
  return measure.slow_used;
}

template <class T>
void SplitRoute<T>::run(SplitStep step, const Problem& whole, Chunk chunk, const SplitArrays& arrays, char* workspace,
                        Stream stream) {
  Arena arena{workspace};
  const SplitWorkspace<T> work(arena, whole.shape, chunk, whole.query_gradient);
  const Problem part = work.totals.part(whole, chunk);
  const double* denominator = work.totals.denominator(whole);
  if (step == SplitStep::operands) {
    split_operands(whole, part, chunk, arrays, work, stream);
  } else if (step == SplitStep::head) {
    const SplitHeads<T> heads{part, arrays, work};
    launch(heads, stream, heads.shared_bytes());
    if (!whole.query_gradient) launch(work.totals.after(whole, chunk), stream, Group::kSharedBytes);
  } else if (step == SplitStep::query_gradient) {
    launch(QueryGradients<T>{part, arrays, work, denominator}, stream);
  } else {
    const PrototypeGradients<T> finish{part, arrays, work, denominator, Totals<T>::ends_episode(whole, chunk)};
    const Index cells = chunk.episodes * part.shape.classes * part.shape.dimensions;
    launch(Beside(work.totals.after(whole, chunk), elementwise(cells, finish)), stream, Group::kSharedBytes);
  }
}

template struct SplitRoute<float>;
template struct SplitRoute<double>;

}  // namespace lowshot::cuda
