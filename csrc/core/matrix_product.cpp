#include "core/matrix_product.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <utility>

#include "core/packed_matrix.h"

#ifdef TORCHOPS_WITH_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/Exceptions.h>
#endif

namespace torchops {

void run(Cpu /*device*/, const MatrixProduct& product) {
  // ATen's BLAS leaves AVX-512 unused on AMD's processors, and so has half the speed.
  constexpr int64_t kFewestRowsToPack = 24, kFewestColumnsToPack = 6;
  const bool packs = product.rows >= kFewestRowsToPack && product.columns >= kFewestColumnsToPack &&
                     instruction_set() == InstructionSet::avx512;
  const at::TensorOptions options(product.dtype == DType::float64 ? at::kDouble : at::kFloat);
  const auto matrix = [&](const Matrices& each, int64_t rows, int64_t columns) {
    return at::from_blob(
        each.writable(), {rows, columns},
        {each.transposed ? 1 : each.line_stride, each.transposed ? each.line_stride : 1}, options);
  };
  for (int index = 0; index < product.batch; ++index) {
    const MatrixProduct one = product.member(index);
    if (packs) {
      multiply_packed(one);
    } else {
      matrix(one.c, one.rows, one.columns)
          .addmm_(matrix(one.a, one.rows, one.depth), matrix(one.b, one.depth, one.columns),
                  one.accumulate ? 1 : 0);
    }
  }
}

#ifdef TORCHOPS_WITH_CUDA
namespace {

void call_cublas(const MatrixProduct& product) {
  constexpr std::array<cudaDataType, 4> kTypes{CUDA_R_32F, CUDA_R_64F, CUDA_R_16F, CUDA_R_16BF};
  constexpr int64_t kDeepestBatched = 8192;  // deeper sums fill the GPU by being split instead
  const bool wide = product.dtype == DType::float64;
  const cudaDataType type = kTypes[std::to_underlying(product.dtype)];
  const cudaDataType result_type = kTypes[std::to_underlying(product.result_dtype())];
  const bool tf32 = product.tf32 && product.dtype == DType::float32;
  const cublasComputeType_t compute = wide   ? CUBLAS_COMPUTE_64F
                                      : tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                             : CUBLAS_COMPUTE_32F;
  static constexpr std::array<double, 2> kDoubles{0, 1};
  static constexpr std::array<float, 2> kFloats{0, 1};
  const auto factor = [&](bool one) {
    return wide ? static_cast<const void*>(&kDoubles[one ? 1 : 0]) : &kFloats[one ? 1 : 0];
  };
  const auto operation = [](const Matrices& x) { return x.transposed ? CUBLAS_OP_T : CUBLAS_OP_N; };

  // PyTorch sets the handle's mode again each time that it hands it out.
  cublasHandle_t handle = at::cuda::getCurrentCUDABlasHandle();
  TORCH_CUDABLAS_CHECK(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));
  // cuBLAS stores by columns, so it is asked for cᵀ = bᵀ·aᵀ.
  if (product.batch > 1 && product.depth <= kDeepestBatched) {
    const Matrices& a = product.a;
    const Matrices& b = product.b;
    TORCH_CUDABLAS_CHECK(cublasGemmStridedBatchedEx_64(
        handle, operation(b), operation(a), product.columns, product.rows, product.depth,
        factor(true), b.data, type, b.line_stride, b.batch_stride, a.data, type, a.line_stride,
        a.batch_stride, factor(product.accumulate), product.c.writable(), result_type,
        product.c.line_stride, product.c.batch_stride, product.batch, compute,
        CUBLAS_GEMM_DEFAULT));
    return;
  }
  for (int index = 0; index < product.batch; ++index) {
    const MatrixProduct one = product.member(index);
    TORCH_CUDABLAS_CHECK(cublasGemmEx_64(handle, operation(one.b), operation(one.a), one.columns,
                                         one.rows, one.depth, factor(true), one.b.data, type,
                                         one.b.line_stride, one.a.data, type, one.a.line_stride,
                                         factor(one.accumulate), one.c.writable(), result_type,
                                         one.c.line_stride, compute, CUBLAS_GEMM_DEFAULT));
  }
}

}  // namespace

PaddedMatrices::PaddedMatrices(const Gpu& gpu, const Matrices& given, DType dtype, Size size,
                               Size padded, int batch, bool keeps_values)
    : stream_(gpu.stream),
      given_(given),
      padded_(given),
      dtype_(dtype),
      size_(size),
      batch_(batch) {
  if (size.rows == padded.rows && size.columns == padded.columns) return;
  padded_.line_stride = given.transposed ? padded.rows : padded.columns;
  padded_.batch_stride = padded.rows * padded.columns;
  const size_t bytes = padded_.batch_stride * batch * size_of(dtype);
  memory_ = allocate_scratch(gpu, bytes);
  padded_.data = memory_.get();
  if (!keeps_values) return;
  AT_CUDA_CHECK(cudaMemsetAsync(memory_.get(), 0, bytes, static_cast<cudaStream_t>(stream_)));
  copy(given_, padded_);
}

void PaddedMatrices::copy(const Matrices& source, const Matrices& target) const {
  const int bytes = size_of(dtype_);
  const auto [lines, length] = given_.transposed ? Size{size_.columns, size_.rows} : size_;
  for (int index = 0; memory_ != nullptr && index < batch_; ++index) {
    AT_CUDA_CHECK(cudaMemcpy2DAsync(target.member(index, dtype_).writable(),
                                    target.line_stride * bytes, source.member(index, dtype_).data,
                                    source.line_stride * bytes, length * bytes, lines,
                                    cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream_)));
  }
}

void run(const Gpu& gpu, const MatrixProduct& product) {
  // Below this many multiplications, or with little reuse of each element, copies do not pay.
  constexpr double kLeastPadded = 2e9;
  constexpr int64_t kLeastSide = 256;
  const MatrixProduct& p = product;
  if (static_cast<double>(p.rows) * static_cast<double>(p.columns * p.depth) < kLeastPadded ||
      std::min({p.rows, p.columns, p.depth}) < kLeastSide || (size_of(p.dtype) > 2 && !p.tf32)) {
    return call_cublas(product);
  }
  const auto pad = [&](int64_t side, bool dense) {
    return dense ? round_up(side, kBlasAlignment / size_of(p.dtype)) : side;
  };
  MatrixProduct padded = product;
  padded.rows = pad(p.rows, p.a.transposed);
  padded.depth = pad(p.depth, !p.a.transposed || p.b.transposed);
  padded.columns = pad(p.columns, true);
  const PaddedMatrices a(gpu, p.a, p.dtype, {p.rows, p.depth}, {padded.rows, padded.depth},
                         p.batch);
  const PaddedMatrices b(gpu, p.b, p.dtype, {p.depth, p.columns}, {padded.depth, padded.columns},
                         p.batch);
  const PaddedMatrices c(gpu, p.c, p.result_dtype(), {p.rows, p.columns},
                         {padded.rows, padded.columns}, p.batch, p.accumulate);
  padded.a = a.get();
  padded.b = b.get();
  padded.c = c.get();
  call_cublas(padded);
  c.copy_back();
}
#endif

}  // namespace torchops
