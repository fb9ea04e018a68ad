// A cuDNN attention graph as plain data, and the plan that runs it. Only plan.cc includes
// cudnn-frontend, which takes a minute to compile.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

namespace attnfuse {

// These three mirror graph.py, which documents their fields.
struct Operand {
  std::string name, dtype;
  std::vector<int64_t> dims, strides;
  std::optional<std::string> offsets;
};

struct Step {
  using Input = std::variant<std::string, int32_t, float>;  // A name or a constant.
  std::string result, dtype, op;
  std::vector<Input> inputs;
};

struct Graph {
  bool backward;
  std::vector<Operand> operands;
  int64_t kv_len;
  float scale, dropout;
  std::optional<int64_t> left_bound, right_bound;
  bool bottom_right, deterministic;
  std::vector<Step> score_steps, gradient_steps;
  std::optional<int64_t> q_tokens, kv_tokens;
};

// cuDNN declines a graph. The message is its own.
struct Rejected : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class FrontendPlan {
 public:
  // A device's index, or cuDNN's JSON description of a GPU that need not be present.
  using Target = std::variant<int, std::string>;

  // Finds engines for the graph, or throws `Rejected`. It compiles nothing yet.
  FrontendPlan(const Graph& graph, int arch, const Target& target);
  ~FrontendPlan();

  // cuDNN's names for those engines and their knobs, such as "eng8_k38=1", its favourite first.
  std::vector<std::string> engines() const;

  // Compiles the kernels of one of `engines`, or throws `Rejected`.
  void build(int64_t index);

  // One address for each of the graph's operands, in order. Any thread may call it.
  void execute(const std::vector<uintptr_t>& addresses, uintptr_t workspace, uintptr_t stream);

  // Once it is built:
  std::string engine() const;
  int64_t workspace_size() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// cuDNN's JSON description of a device.
std::string describe_device(int device);

}  // namespace attnfuse
