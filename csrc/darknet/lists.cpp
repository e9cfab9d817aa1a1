// adam_update_, has_nonfinite and fix_nonfinite_: checks and registration.
#include "darknet/lists.h"

#include <map>

#include "core/tensors.h"

namespace torchops {
namespace {

// Sorts entries by their type, since a launch has only one.
template <class Update>
class Jobs {
 public:
  explicit Jobs(const Update& update, bool* flag = nullptr) : update_(update), flag_(flag) {}

  void add(const Tensor& model, const ListEntry<Update::operands>& entry) {
    if (entry.count == 0) return;
    const DType dtype = dtype_of(model);
    if (jobs_.count(dtype) == 0) jobs_.emplace(dtype, ListJob<Update>{update_, dtype, {}, flag_});
    jobs_.at(dtype).entries.push_back(entry);
  }

  void run(const Tensor& model) const {
    for (const auto& [dtype, job] : jobs_) run_on_device_of(model, job);
  }

 private:
  Update update_;
  bool* flag_;
  std::map<DType, ListJob<Update>> jobs_;
};

Tensor has_nonfinite(const List& tensors) {
  constexpr Checks check("has_nonfinite");
  check.that(tensors.size() > 0, "expected at least one of tensors");
  for (size_t i = 0; i < tensors.size(); ++i) check.floating("tensors", tensors[i]);
  Tensor flag = empty({}, tensors[0].options().dtype(at::kBool));
  if (flag.is_meta()) return flag;
  Jobs jobs(FindNonfinite{}, flag.zero_().mutable_data_ptr<bool>());
  Inputs inputs;
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Tensor& tensor = tensors[i];
    const void* data =
        tensor.is_non_overlapping_and_dense() ? tensor.const_data_ptr() : inputs.dense(tensor);
    jobs.add(tensor, {{const_cast<void*>(data)}, nullptr, tensor.numel()});
  }
  jobs.run(flag);
  return flag;
}

void fix_nonfinite(const Tensor& x) {
  Checks("fix_nonfinite_").floating("x", x);
  if (x.is_meta() || x.numel() == 0) return;
  const at::MemoryFormat format = x.suggest_memory_format();
  const UpdatedInPlace updated(x, format);
  const int64_t channels = format == at::MemoryFormat::Contiguous ? 1 : x.size(1);
  Jobs jobs(FixNonfinite{{}, channels == 1 ? 1 : x.numel() / (x.size(0) * channels), channels});
  jobs.add(x, {{target_of(updated.dense())}, nullptr, x.numel()});
  jobs.run(x);
  updated.commit();
}

AdamUpdate adam_settings(const Checks& check, double lr, const std::vector<double>& betas,
                         double eps, double weight_decay, std::optional<double> clamp,
                         bool zero_grad) {
  const auto is_rate = [](double beta) { return beta >= 0 && beta < 1; };
  check.that(betas.size() == 2 && is_rate(betas[0]) && is_rate(betas[1]),
             "expected two betas from 0 to below 1, but got ", c10::ArrayRef(betas));
  const double limit = clamp.value_or(infinity<double>());
  for (const auto& [name, value] :
       {std::pair("lr", lr), {"eps", eps}, {"weight_decay", weight_decay}, {"clamp", limit}}) {
    check.that(value >= 0, "expected ", name, " of at least 0, but got ", value);
  }
  return {
      lr,    std::log(betas[0]), std::log(betas[1]), 1 - betas[0], 1 - betas[1], eps, weight_decay,
      limit, zero_grad};
}

void adam_update(const List& params, const List& grads, const List& exp_avgs,
                 const List& exp_avg_sqs, const List& steps, double lr,
                 const std::vector<double>& betas, double eps, double weight_decay,
                 std::optional<double> clamp, bool zero_grad) {
  constexpr Checks check("adam_update_");
  Jobs jobs(adam_settings(check, lr, betas, eps, weight_decay, clamp, zero_grad));
  const std::array<std::pair<const char*, const List*>, 5> lists{{{"params", &params},
                                                                  {"exp_avgs", &exp_avgs},
                                                                  {"exp_avg_sqs", &exp_avg_sqs},
                                                                  {"grads", &grads},
                                                                  {"steps", &steps}}};
  for (const auto& [name, list] : lists) {
    check.that(list->size() == params.size(), "expected as many ", name, " as params, ",
               params.size(), ", but got ", list->size());
  }
  for (size_t i = 0; i < params.size(); ++i) {
    check.floating("params", params[i]);
    for (int n = 1; n < AdamUpdate::operands; ++n) {
      check.floating(lists[n].first, (*lists[n].second)[i]);
      check.like(lists[n].first, (*lists[n].second)[i], "params", params[i]);
    }
    check.floating("steps", steps[i]);
    check.shape("steps", steps[i], {}, "0-dimensional tensors");
    check.dtype("steps", steps[i], {at::kFloat});
  }
  if (params.size() == 0 || params[0].is_meta()) return;

  std::vector<UpdatedInPlace> updated;
  updated.reserve(params.size() * lists.size());
  Jobs counting(CountStep{});
  Inputs inputs;
  for (size_t i = 0; i < params.size(); ++i) {
    const at::MemoryFormat format = params[i].suggest_memory_format();
    ListEntry<AdamUpdate::operands> entry{{}, steps[i].const_data_ptr<float>(), params[i].numel()};
    for (int n = 0; n < AdamUpdate::operands; ++n) {
      const Tensor& tensor = (*lists[n].second)[i];
      const bool written = zero_grad || lists[n].second != &grads;
      entry.data[n] = written ? target_of(updated.emplace_back(tensor, format).dense())
                              : const_cast<void*>(inputs.dense(tensor, format));
    }
    jobs.add(params[i], entry);
    counting.add(steps[i], {{target_of(updated.emplace_back(steps[i]).dense())}, nullptr, 1});
  }
  counting.run(params[0]);
  jobs.run(params[0]);
  for (const UpdatedInPlace& tensor : updated) tensor.commit();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchops, library) {
  define_nondifferentiable(library, "has_nonfinite(Tensor[] tensors) -> Tensor", has_nonfinite);
  define_nondifferentiable(library, "fix_nonfinite_(Tensor(a!) x) -> ()", fix_nonfinite);
  define_nondifferentiable(library,
                           "adam_update_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] "
                           "exp_avgs, Tensor(d!)[] exp_avg_sqs, "
                           "Tensor(e!)[] steps, *, float lr, float[] betas, float eps, float "
                           "weight_decay, float? clamp=None, "
                           "bool zero_grad=False) -> ()",
                           adam_update);
}

}  // namespace torchops
