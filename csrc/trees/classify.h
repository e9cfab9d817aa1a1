// A softmax over a few classes with its cross entropy. One routine serves the forward pass and both
// backward passes.
#pragma once

#include "core/access.h"
#include "core/device.h"
#include "core/math.h"

namespace torchops {

// Dense. Any pointer but the logits may be null.
struct Classify {
  DType dtype;
  bool dual;
  int64_t nodes, classes;
  Input logits;           // [nodes, classes]
  const int64_t* labels;  // [nodes]; a negative one is ignored
  Input target;           // [nodes, classes]
  const void* grad_probabilities;
  const void* grad_loss;
  void* probabilities;
  void* loss;
  void* grad_logits;
  void* grad_target;

  TORCHOPS_INLINE bool has_valid_label(int64_t node) const {
    return labels == nullptr || labels[node] < classes;
  }
};

void run(Cpu, const Classify& args);
void run(const Gpu& gpu, const Classify& args);

// For the N nodes from `node` on, of which each(body) calls body(n) for every one.
template <class S, class T, int N, class Each>
TORCHOPS_INLINE void classify_nodes(const Classify& args, int64_t node, const Each& each) {
  using R = PartOf<S>;
  // Item c of each node, in a tensor that has `width` of them.
  const auto read = [&](const void* data, int64_t width, int64_t c, R(&x)[N]) {
    if (data == nullptr) return each([&](int n) { x[n] = 0; });
    each([&](int n) { x[n] = widen(static_cast<const T*>(data)[(node + n) * width + c]); });
  };
  const auto write = [&](void* data, int64_t width, int64_t c, const auto& result) {
    if (data == nullptr) return;
    T values[N];
    each([&](int n) { put(values[n], leading(result(n))); });
    for (int n = 0; n < N; ++n) static_cast<T*>(data)[(node + n) * width + c] = values[n];
  };
  const int64_t classes = args.classes;
  const auto read_class = [&](const Input& input, int64_t c, S(&x)[N]) {
    R values[N], tangents[N];
    read(input.value, classes, c, values);
    read(kIsDual<S> ? input.tangent : nullptr, classes, c, tangents);
    each([&](int n) { x[n] = make_scalar<S>(values[n], tangents[n]); });
  };

  R largest[N], grad_loss[N], grad[N];
  S logit[N], target[N], probability[N], inverse[N], offset[N];
  S total[N] = {}, loss[N] = {}, pulled[N] = {};
  each([&](int n) { largest[n] = -infinity<R>(); });
  for (int64_t c = 0; c < classes; ++c) {
    read_class(args.logits, c, logit);
    each([&](int n) { largest[n] = greater(largest[n], primal(logit[n])); });
  }
  for (int64_t c = 0; c < classes; ++c) {
    read_class(args.logits, c, logit);
    each([&](int n) { total[n] += exp(logit[n] - largest[n]); });
  }
  each([&](int n) {
    offset[n] = log(total[n]);
    inverse[n] = reciprocal(total[n]);
  });
  read(args.grad_loss, 1, 0, grad_loss);
  const bool labelled = args.labels != nullptr;
  const auto visit = [&](int64_t c) {
    read_class(args.logits, c, logit);
    read_class(args.target, c, target);
    read(args.grad_probabilities, classes, c, grad);
    if (labelled) each([&](int n) { target[n] = make_scalar<S>(args.labels[node + n] == c); });
    each([&](int n) { probability[n] = exp(logit[n] - largest[n]) * inverse[n]; });
  };
  const auto surprise = [&](int n) { return offset[n] - (logit[n] - largest[n]); };
  for (int64_t c = 0; c < classes; ++c) {
    visit(c);
    write(args.probabilities, classes, c, [&](int n) { return probability[n]; });
    write(args.grad_target, classes, c, [&](int n) { return surprise(n) * grad_loss[n]; });
    each([&](int n) {
      // A class that is not the label may have a probability of zero.
      const S term = target[n] * surprise(n);
      loss[n] += either(labelled, zero_unless(primal(target[n]) != 0, term), term);
      pulled[n] += probability[n] * grad[n] - target[n] * grad_loss[n];
    });
  }
  write(args.loss, 1, 0, [&](int n) { return loss[n]; });
  for (int64_t c = 0; args.grad_logits != nullptr && c < classes; ++c) {
    visit(c);
    write(args.grad_logits, classes, c,
          [&](int n) { return probability[n] * (grad[n] - pulled[n]) - target[n] * grad_loss[n]; });
  }
}

}  // namespace torchops
