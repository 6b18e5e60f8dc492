// The Python module. Tensors arrive as addresses that fusedformer/kernels/ has checked, so no torch ABI is involved.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <tuple>
#include <vector>

#include "launchers.h"

namespace fusedformer {
namespace {

namespace py = pybind11;
using namespace py::literals;

using Integer = std::uintptr_t;

// Becomes a pointer of whatever type a field has.
struct At {
  Integer address;
  template <class T>
  operator T*() const {
    return reinterpret_cast<T*>(address);
  }
};

using AddressOrValue = std::pair<Integer, double>;
using Settings = std::tuple<AddressOrValue, AddressOrValue, AddressOrValue, float, float, bool>;
using Slot = std::tuple<Integer, Integer, Integer, Integer, Integer, Integer, int64_t, int>;

// Returns the table's bytes, its rows and its chunks.
py::tuple adamw_table(const std::vector<std::pair<Settings, std::vector<Slot>>>& groups) {
  std::vector<AdamWTensor> table;
  int64_t chunks = 0;
  for (const auto& [group, slots] : groups) {
    const auto [lr, beta1, beta2, eps, weight_decay, maximize] = group;
    const AdamWSettings settings{{At{lr.first}, float(lr.second)}, {At{beta1.first}, beta1.second},
                                 {At{beta2.first}, beta2.second}, eps, weight_decay, maximize};
    for (const auto& [param, grad, step, exp_avg, exp_avg_sq, max_exp_avg_sq, size, dtype] : slots) {
      const Integer element_bytes = Dtype(dtype) == Dtype::kFloat32 ? 4 : 2;
      const Integer moment_bytes = Dtype(dtype) == Dtype::kBfloat16 ? 2 : 4;
      const bool aligned = (param | grad) % element_bytes + (exp_avg | exp_avg_sq | max_exp_avg_sq) % moment_bytes == 0;
      if (!aligned || (size && !(param && grad))) {
        throw py::value_error("AdamW: a tensor has no memory, or is not aligned to the size of its elements");
      }
      table.push_back({At{param}, At{grad}, At{step}, At{exp_avg}, At{exp_avg_sq}, At{max_exp_avg_sq}, size, chunks,
                       Dtype(dtype), settings});
      chunks += (size + kAdamWChunk - 1) / kAdamWChunk;
    }
  }
  const py::bytearray bytes(reinterpret_cast<const char*>(table.data()), table.size() * sizeof(AdamWTensor));
  return py::make_tuple(bytes, table.size(), chunks);
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  module.attr("build") = FUSEDFORMER_BUILD;
  module.def("device_problem", &device_problem);

  module.def(
      "cross_entropy",
      [](Integer logits, Integer grad, int dtype, int64_t rows, int classes, int64_t row_stride, Integer target,
         Integer class_weight, Integer upstream, Integer losses, int64_t ignore_index, float smoothing,
         float logit_scale, float softcap, float z_loss, int shared_memory, Stream stream) {
        cross_entropy({At{logits}, At{grad}, Dtype(dtype), rows, classes, row_stride, At{target}, At{class_weight},
                       At{upstream}, At{losses}, ignore_index, smoothing, logit_scale, softcap, z_loss},
                      shared_memory, stream);
      },
      "logits"_a, "grad"_a, "dtype"_a, "rows"_a, "classes"_a, "row_stride"_a, "target"_a, "class_weight"_a,
      "upstream"_a, "losses"_a, "ignore_index"_a, "smoothing"_a, "logit_scale"_a, "softcap"_a, "z_loss"_a,
      "shared_memory"_a, "stream"_a);

  module.def("adamw_table", &adamw_table);
  module.def(
      "adamw",
      [](Integer table, int tensors, int64_t chunks, float max_norm, Integer partial_sums, Integer norm,
         Integer grad_scale, Integer found_inf, int blocks, Stream stream) {
        adamw({At{table}, tensors, chunks, max_norm, At{partial_sums}, At{norm}, At{grad_scale}, At{found_inf}}, blocks,
              stream);
      },
      "table"_a, "tensors"_a, "chunks"_a, "max_norm"_a, "partial_sums"_a, "norm"_a, "grad_scale"_a, "found_inf"_a,
      "blocks"_a, "stream"_a);

  module.def(
      "beam_step",
      [](Integer logits, int dtype, int64_t sentences, int beams, int vocabulary, int64_t sentence_stride,
         int64_t beam_stride, Integer beam_scores, Integer banned, int k, int per_beam, Integer shortlists,
         Integer scores, Integer beam_indices, Integer tokens, Stream stream) {
        beam_step({At{logits}, Dtype(dtype), sentences, beams, vocabulary, sentence_stride, beam_stride,
                   At{beam_scores}, At{banned}, k, per_beam, At{shortlists}, At{scores}, At{beam_indices}, At{tokens}},
                  stream);
      },
      "logits"_a, "dtype"_a, "sentences"_a, "beams"_a, "vocabulary"_a, "sentence_stride"_a, "beam_stride"_a,
      "beam_scores"_a, "banned"_a, "k"_a, "per_beam"_a, "shortlists"_a, "scores"_a, "beam_indices"_a, "tokens"_a,
      "stream"_a);
}

}  // namespace fusedformer
