// Matrix products, for code that sees no PyTorch header.
#pragma once

#include "core/device.h"
#include "core/scalar.h"

namespace torchops {

// Matrices whose rows are dense, or whose columns are if `transposed`.
struct Matrices {
  const void* data;
  int64_t line_stride;
  int64_t batch_stride = 0;
  bool transposed = false;

  void* writable() const { return const_cast<void*>(data); }
  Matrices t() const { return {data, line_stride, batch_stride, !transposed}; }

  Matrices shifted(int64_t elements, DType dtype) const {
    return {advance(data, dtype, elements), line_stride, batch_stride, transposed};
  }
  Matrices member(int index, DType dtype) const { return shifted(index * batch_stride, dtype); }
  Matrices from(int64_t row, int64_t column, DType dtype) const {
    return shifted(transposed ? column * line_stride + row : row * line_stride + column, dtype);
  }
};

// c (+)= a·b for `batch` products, none of them empty. c is not transposed.
struct MatrixProduct {
  DType dtype;
  int64_t rows, columns, depth;
  Matrices a, b, c;
  bool accumulate = false;
  int batch = 1;
  bool tf32 = false;         // on a GPU, whatever PyTorch's switch for matrix products says
  bool real_result = false;  // on a GPU, c is float32 beside 16-bit factors
  bool rounded = false;      // on a CPU, the factors may be rounded to bfloat16

  DType result_dtype() const { return real_result && size_of(dtype) == 2 ? DType::float32 : dtype; }

  MatrixProduct member(int index) const {
    MatrixProduct one = *this;
    one.a = a.member(index, dtype);
    one.b = b.member(index, dtype);
    one.c = c.member(index, result_dtype());
    one.batch = 1;
    return one;
  }
};

void run(Cpu, const MatrixProduct& product);
void run(const Gpu& gpu, const MatrixProduct& product);

// cuBLAS is several times slower unless dense sides are multiples of this many bytes.
constexpr int kBlasAlignment = 16;

// Matrices on a GPU, copied and padded with zeros if `padded` is larger than they are.
class PaddedMatrices {
 public:
  struct Size {
    int64_t rows, columns;
  };

  PaddedMatrices(const Gpu& gpu, const Matrices& given, DType dtype, Size size, Size padded,
                 int batch, bool keeps_values = true);

  const Matrices& get() const { return padded_; }
  void copy_back() const { copy(padded_, given_); }

 private:
  void copy(const Matrices& source, const Matrices& target) const;

  void* stream_;
  Matrices given_, padded_;
  DType dtype_;
  Size size_;
  int batch_;
  std::shared_ptr<void> memory_;
};

}  // namespace torchops
