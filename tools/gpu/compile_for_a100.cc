// Compiles HLO text for an A100 with the XLA inside TensorFlow. It needs no device.
//
// Usage: compile_for_a100 FILE
//
// Writes the scheduled module to FILE.gpu. Prints "bytes N" for each allocation that is neither an
// argument nor a constant, followed by "holds SHAPE NAME" for each value in it.

#include <cstdlib>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>

#include "xla/backends/gpu/target_config/target_config.h"
#include "xla/debug_options_flags.h"
#include "xla/hlo/parser/hlo_parser.h"
#include "xla/service/compiler.h"
#include "xla/stream_executor/cuda/cuda_platform_id.h"

template <class T>
T OrExit(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  std::cerr << result.status().message() << "\n";
  std::exit(1);
}

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::string path = argv[1];
  std::ifstream file(path);
  auto module = OrExit(
      xla::ParseAndReturnUnverifiedModule(std::string(std::istreambuf_iterator<char>(file), {})));
  module->mutable_config().set_debug_options(xla::GetDebugOptionsFromFlags());

  const auto a100 = OrExit(xla::gpu::GetGpuTargetConfig(xla::gpu::GpuModel::A100_SXM_80));
  xla::Compiler::CompileOptions options;
  options.gpu_topology =
      xla::GpuTopology("", 1, 1, 1, OrExit(xla::gpu::GpuTargetConfig::FromProto(a100)));
  auto compiler = OrExit(xla::Compiler::GetForPlatform(stream_executor::cuda::kCudaPlatformId));
  module = OrExit(compiler->RunHloPasses(std::move(module), nullptr, options));
  // Only the back end, which fixes the schedule, removes the last copies.
  const auto program = OrExit(compiler->RunBackend(std::move(module), nullptr, options));

  std::ofstream(path + ".gpu") << program->module().ToString();
  for (const xla::BufferAllocation* allocation : program->GetAllocations()) {
    if (allocation->is_entry_computation_parameter() || allocation->is_constant()) continue;
    std::cout << "bytes " << allocation->size() << "\n";
    for (const auto& [value, place] : allocation->assigned_buffers()) {
      if (!value->shape().IsArray()) continue;
      std::cout << "holds " << value->shape().ToString() << " " << value->instruction()->name()
                << "\n";
    }
  }
}
