// Ways to sum many tensors over the ranks, side by side.
//
//   mpirun -n 2 build/benchmarks/all_reduce
#define OMPI_SKIP_MPICXX 1
#define MPICH_SKIP_MPICXX 1
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>

#include "aliquot/allocator/status.h"
#include "aliquot/ops/collective/job.h"
#include "aliquot/runtime/attributes.h"
#include "aliquot/scoped/scoped_allocator.h"

namespace aliquot {
namespace {

// Each convolution has a weight, and a batch norm with a scale and an offset.
Shapes ResNet50Gradients() {
  Shapes shapes;
  const auto convolution = [&](int64_t from, int64_t to, int64_t side) {
    shapes.insert(shapes.end(), {{to, from, side, side}, {to}, {to}});
  };
  convolution(3, 64, 7);
  int64_t channels = 64;
  int64_t width = 64;
  for (const int blocks : {3, 4, 6, 3}) {
    for (int block = 0; block < blocks; ++block) {
      convolution(channels, width, 1);
      convolution(width, width, 3);
      convolution(width, 4 * width, 1);
      if (block == 0) convolution(channels, 4 * width, 1);
      channels = 4 * width;
    }
    width *= 2;
  }
  shapes.insert(shapes.end(), {{1000, channels}, {1000}});
  return shapes;
}

void SumWithMpi(Tensor& tensor) {
  MPI_Allreduce(MPI_IN_PLACE, tensor.raw(), static_cast<int>(tensor.elements()), MPI_FLOAT, MPI_SUM,
                MPI_COMM_WORLD);
}

struct Method {
  const char* name;
  std::vector<Tensor> tensors;
  std::function<absl::Status(std::vector<Tensor>&)> reduce;
  std::vector<double> milliseconds = {};
};

// The tensors are the fields of one scope, whose backing is reduced.
absl::StatusOr<Method> Scoped(const char* name, Job& job, Allocator& allocator,
                              const Shapes& shapes) {
  ScopedAllocatorContainer scopes(allocator);
  ALIQUOT_ASSIGN_OR_RETURN(const ScopeLayout layout, ScopeLayout::Padded(DType::kFloat32, shapes));
  ALIQUOT_RETURN_IF_ERROR(scopes.AddScope(0, layout));
  std::vector<Tensor> fields(shapes.size());
  for (int i = 0; i < std::ssize(fields); ++i) {
    ALIQUOT_ASSIGN_OR_RETURN(fields[i], scopes.AllocateField(1 + i));
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor all, scopes.Concat(0, fields));
  return Method{name, fields,
                [&job, all](std::vector<Tensor>&) mutable { return job.AllReduce(all); }};
}

absl::StatusOr<std::vector<Method>> Methods(Job& job, const Shapes& shapes) {
  std::vector<Tensor> separate;
  int64_t elements = 0;
  for (const Shape& shape : shapes) {
    ALIQUOT_ASSIGN_OR_RETURN(separate.emplace_back(), Tensor::Allocate(DType::kFloat32, shape));
    elements += shape.elements();
  }
  ALIQUOT_ASSIGN_OR_RETURN(Tensor packed, Tensor::Allocate(DType::kFloat32, {elements}));
  std::vector<Method> methods;
  methods.push_back({"one call a tensor", separate, [](std::vector<Tensor>& tensors) {
                       for (Tensor& tensor : tensors) SumWithMpi(tensor);
                       return absl::OkStatus();
                     }});
  methods.push_back({"pack, reduce, unpack", separate, [=](std::vector<Tensor>& tensors) mutable {
                       std::byte* at = packed.raw();
                       for (Tensor& tensor : tensors) {
                         at = std::copy_n(tensor.raw(), tensor.bytes(), at);
                       }
                       SumWithMpi(packed);
                       at = packed.raw();
                       for (Tensor& tensor : tensors) {
                         std::memcpy(tensor.raw(), at, tensor.bytes());
                         at += tensor.bytes();
                       }
                       return absl::OkStatus();
                     }});
  ALIQUOT_ASSIGN_OR_RETURN(methods.emplace_back(),
                           Scoped("scope, by messages", job, DefaultAllocator(), shapes));
  if (job.has_window()) {
    ALIQUOT_ASSIGN_OR_RETURN(methods.emplace_back(),
                             Scoped("scope, shared window", job, job.allocator(), shapes));
  }
  return methods;
}

// The methods take turns. Each round writes fresh gradients, and counts the slowest rank's time.
absl::Status Compare(Job& job, const char* title, const Shapes& shapes, int rounds) {
  ALIQUOT_ASSIGN_OR_RETURN(std::vector<Method> methods, Methods(job, shapes));
  const float sum = static_cast<float>(job.size() * (job.size() + 1)) / 2;
  for (int round = 0; round < rounds; ++round) {
    for (Method& method : methods) {
      for (Tensor& tensor : method.tensors)
        std::ranges::fill(tensor.values<float>(), job.rank() + 1);
      MPI_Barrier(MPI_COMM_WORLD);
      const double start = MPI_Wtime();
      ALIQUOT_RETURN_IF_ERROR(method.reduce(method.tensors));
      double& time = method.milliseconds.emplace_back(1000 * (MPI_Wtime() - start));
      MPI_Allreduce(MPI_IN_PLACE, &time, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
      for (const Tensor& tensor : round == 0 ? method.tensors : std::vector<Tensor>()) {
        if (std::ranges::count(tensor.values<float>(), sum) != tensor.elements()) {
          return absl::InternalError(Text(method.name, " gave a wrong sum"));
        }
      }
    }
  }
  if (job.rank() != 0) return absl::OkStatus();
  std::printf("%s: %zu tensors, %d ranks, median of %d\n", title, shapes.size(), job.size(),
              rounds);
  for (Method& method : methods) {
    std::ranges::sort(method.milliseconds);
    const double median = method.milliseconds[rounds / 2];
    std::printf("  %-22s %9.3f ms %6.2fx\n", method.name, median,
                methods[0].milliseconds[rounds / 2] / median);
  }
  return absl::OkStatus();
}

absl::Status CompareAll(Job& job) {
  if (job.size() < 2) return Invalid("start this under mpirun, with two ranks or more");
  ALIQUOT_RETURN_IF_ERROR(Compare(job, "ResNet-50", ResNet50Gradients(), 31));
  return Compare(job, "1 KiB each", Shapes(500, {256}), 1001);
}

}  // namespace
}  // namespace aliquot

int main() {
  const auto job = aliquot::Job::Start();
  const absl::Status status = job.ok() ? (*job)->Finish(aliquot::CompareAll(**job)) : job.status();
  if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
