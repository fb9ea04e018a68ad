#include "plan.h"

#include <cudnn_frontend.h>
#include <dlfcn.h>

#include <array>
#include <mutex>

#include "runtime.h"

void* cudnn_frontend::cudnn_dlhandle = nullptr;

namespace attnfuse {
namespace {

namespace fe = cudnn_frontend;
using Value = std::shared_ptr<fe::graph::Tensor_attributes>;
using Subgraph = std::shared_ptr<fe::graph::Graph>;

template <typename Error = Rejected>
void require(fe::error_t status) {
  if (status.is_bad()) throw Error(status.get_message());
}

void require(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error(fe::detail::get_error_string(status));
}

// RTLD_NOLOAD, because a second cuDNN in the process would mix its libraries with torch's.
void find_cudnn() {
  [[maybe_unused]] static void* const library = [] {
    fe::cudnn_dlhandle = dlopen("libcudnn.so.9", RTLD_NOW | RTLD_NOLOAD);
    if (!fe::cudnn_dlhandle) throw Rejected("torch has not loaded libcudnn.so.9");
    return fe::cudnn_dlhandle;
  }();
}

// Exclusive use of a device's handle. Neither handles nor plans may serve two threads at once.
class Lease {
 public:
  explicit Lease(int device) : slot_(slot(device)), lock_(slot_.mutex) {
    use_device(device);
    if (!slot_.handle) require(fe::detail::create_handle(&slot_.handle));
  }

  cudnnHandle_t handle() const { return slot_.handle; }

 private:
  struct Slot {
    std::mutex mutex;
    cudnnHandle_t handle = nullptr;
  };

  static Slot& slot(int device) {
    static std::mutex mutex;
    static auto& slots = *new std::map<int, Slot>;  // Leaked: CUDA may be gone at exit.
    const std::lock_guard lock(mutex);
    return slots[device];
  }

  Slot& slot_;
  std::lock_guard<std::mutex> lock_;
};

fe::DataType_t data_type(const std::string& name) {
  using enum fe::DataType_t;
  static const std::map<std::string, fe::DataType_t> kTypes = {
      {"float16", HALF}, {"bfloat16", BFLOAT16}, {"float32", FLOAT},         {"int32", INT32},
      {"int64", INT64},  {"bool", BOOLEAN},      {"float8_e4m3fn", FP8_E4M3}};
  return kTypes.at(name);
}

fe::PointwiseMode_t pointwise_mode(const std::string& name) {
  using enum fe::PointwiseMode_t;
  static const std::map<std::string, fe::PointwiseMode_t> kModes = {
      {"add", ADD},       {"sub", SUB},          {"mul", MUL},
      {"div", DIV},       {"abs", ABS},          {"tanh", TANH_FWD},
      {"row", GEN_INDEX}, {"column", GEN_INDEX}, {"tanh_gradient", TANH_BWD}};
  return kModes.at(name);
}

// Spells a `Graph` in the frontend's terms. An operand's uid is its position, counted from 1.
class Lowering {
 public:
  Lowering(const Graph& spec, fe::graph::Graph& graph) : spec_(spec), graph_(graph) {
    graph.set_io_data_type(data_type(operand("q").dtype))
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    spec.backward ? backward() : forward();
  }

 private:
  void forward() {
    auto attributes = shared<fe::graph::SDPA_attributes>().set_generate_stats(has("stats"));
    if (has("k_pages")) {
      attributes.set_paged_attention_k_table(input("k_pages"))
          .set_paged_attention_v_table(input("v_pages"))
          .set_paged_attention_max_seq_len_kv(spec_.kv_len);
    }
    if (!spec_.score_steps.empty()) {  // The unified node takes no padding mask in a modifier.
      attributes.set_implementation(fe::AttentionImplementation_t::COMPOSITE);
    }
    const auto [out, stats] = has("descale_q")
                                  ? sdpa_fp8(attributes)
                                  : graph_.sdpa(input("q"), input("k"), input("v"), attributes);
    declare("out", out->set_output(true));
    if (stats) declare("stats", stats->set_output(true));
  }

  std::array<Value, 2> sdpa_fp8(const fe::graph::SDPA_attributes& attributes) {
    const auto [out, stats, amax_s, amax_o] = graph_.sdpa_fp8(
        input("q"), input("k"), input("v"), input("descale_q"), input("descale_k"),
        input("descale_v"), input("descale_s"), input("scale_s"), input("scale_o"), attributes);
    declare("amax_s", amax_s->set_output(true));
    declare("amax_o", amax_o->set_output(true));
    return {out, stats};
  }

  void backward() {
    auto attributes = shared<fe::graph::SDPA_backward_attributes>();
    attributes.set_deterministic_algorithm(spec_.deterministic);
    if (spec_.q_tokens) attributes.set_max_total_seq_len_q(*spec_.q_tokens);
    if (spec_.kv_tokens) attributes.set_max_total_seq_len_kv(*spec_.kv_tokens);
    if (has("grad_bias")) attributes.set_dbias(input("grad_bias"));
    if (!spec_.gradient_steps.empty()) {
      attributes.set_score_mod_bprop([this](Subgraph graph, Value gradient) {
        return apply(spec_.gradient_steps, graph, values_["gradient"] = gradient);
      });
    }
    const auto [q, k, v] = graph_.sdpa_backward(input("q"), input("k"), input("v"), input("out"),
                                                input("grad_out"), input("stats"), attributes);
    declare("grad_q", q->set_output(true));
    declare("grad_k", k->set_output(true));
    declare("grad_v", v->set_output(true));
  }

  template <typename Attributes>
  Attributes shared() {
    Attributes attributes;
    attributes.set_attn_scale(spec_.scale);
    if (has("seed")) attributes.set_dropout(spec_.dropout, input("seed"), input("seed_offset"));
    if (has("q_lens")) attributes.set_seq_len_q(input("q_lens")).set_seq_len_kv(input("kv_lens"));
    if (spec_.score_steps.empty()) {
      attributes.set_padding_mask(has("q_lens")).set_diagonal_alignment(alignment());
      if (spec_.left_bound) attributes.set_diagonal_band_left_bound(*spec_.left_bound);
      if (spec_.right_bound) attributes.set_diagonal_band_right_bound(*spec_.right_bound);
    } else {
      attributes.set_score_mod([this](Subgraph graph, Value scores) {
        return masked(graph, apply(spec_.score_steps, graph, values_["scores"] = scores));
      });
    }
    return attributes;
  }

  // A score modifier turns the built-in masks off. These are the nodes that they would have added.
  Value masked(const Subgraph& graph, Value scores) {
    namespace masks = fe::graph::attn::score_modifiers;
    const Value q_lens = has("q_lens") ? input("q_lens") : nullptr;
    const Value kv_lens = has("q_lens") ? input("kv_lens") : nullptr;
    if (q_lens) scores = masks::padding_mask(graph, scores, kv_lens, q_lens);
    return masks::sliding_window_mask(graph, scores, alignment(), spec_.left_bound,
                                      spec_.right_bound, operand("q").dims[2], spec_.kv_len, q_lens,
                                      kv_lens);
  }

  Value apply(const std::vector<Step>& steps, const Subgraph& graph, Value last) {
    for (const Step& step : steps) {
      auto attributes = fe::graph::Pointwise_attributes()
                            .set_name(step.result)
                            .set_mode(pointwise_mode(step.op))
                            .set_compute_data_type(data_type(step.dtype));
      if (step.op == "row") attributes.set_axis(2);
      if (step.op == "column") attributes.set_axis(3);
      const Value first = value(step.inputs.at(0));
      last = step.inputs.size() == 1 ? graph->pointwise(first, attributes)
                                     : graph->pointwise(first, value(step.inputs[1]), attributes);
      last->set_data_type(data_type(step.dtype));
      values_[step.result] = last;
    }
    return last;
  }

  Value value(const Step::Input& source) {
    if (const auto* name = std::get_if<std::string>(&source)) return input(*name);
    if (const auto* integer = std::get_if<int32_t>(&source)) {
      return std::make_shared<fe::graph::Tensor_attributes>(*integer);
    }
    return std::make_shared<fe::graph::Tensor_attributes>(std::get<float>(source));
  }

  Value input(const std::string& name) {
    if (!values_.contains(name)) {
      fe::graph::Tensor_attributes tensor;
      values_[name] = graph_.tensor(declare(name, tensor));
    }
    return values_[name];
  }

  fe::graph::Tensor_attributes& declare(const std::string& name,
                                        fe::graph::Tensor_attributes& tensor) {
    const Operand& spec = operand(name);
    tensor.set_name(name).set_uid(&spec - spec_.operands.data() + 1);
    tensor.set_data_type(data_type(spec.dtype)).set_dim(spec.dims).set_stride(spec.strides);
    if (spec.offsets) tensor.set_ragged_offset(input(*spec.offsets));
    return tensor;
  }

  const Operand* find(const std::string& name) const {
    const auto found = std::ranges::find(spec_.operands, name, &Operand::name);
    return found == spec_.operands.end() ? nullptr : &*found;
  }

  bool has(const std::string& name) const { return find(name); }

  const Operand& operand(const std::string& name) const {
    if (!has(name)) throw std::invalid_argument("the graph lacks the operand " + name);
    return *find(name);
  }

  fe::DiagonalAlignment_t alignment() const {
    using enum fe::DiagonalAlignment_t;
    return spec_.bottom_right ? BOTTOM_RIGHT : TOP_LEFT;
  }

  const Graph& spec_;
  fe::graph::Graph& graph_;
  std::map<std::string, Value> values_;
};

}  // namespace

struct FrontendPlan::State {
  fe::graph::Graph graph;
  std::optional<int> device;
  std::vector<int64_t> uids;
  bool captured = false;
};

FrontendPlan::FrontendPlan(const Graph& spec, int arch, const Target& target) : state_(new State) {
  find_cudnn();
  fe::graph::Graph& graph = state_->graph;
  graph.set_sm_version(arch);
  for (size_t uid = 1; uid <= spec.operands.size(); ++uid) state_->uids.push_back(uid);

  const OutsideCapture outside;
  std::optional<Lease> lease;
  if (const auto* json = std::get_if<std::string>(&target)) {
    const auto properties = std::make_shared<fe::DeviceProperties>();
    require<std::runtime_error>(properties->deserialize({json->begin(), json->end()}));
    graph.set_device_properties(properties);
  } else {
    state_->device = std::get<int>(target);
    lease.emplace(*state_->device);
  }

  const Lowering lowering(spec, graph);  // Its score modifiers run in build_operation_graph.
  require(graph.validate());
  require(graph.build_operation_graph(lease ? lease->handle() : nullptr));
  require(graph.create_execution_plans({fe::HeurMode_t::A}));
  require(graph.check_support());
}

FrontendPlan::~FrontendPlan() {
  // A CUDA graph may be replayed at any time, and before cuDNN 9.27 it does not keep its kernels.
  if (state_->captured) state_.release();
  const OutsideCapture outside;
  state_.reset();
}

std::vector<std::string> FrontendPlan::engines() const {
  std::vector<std::string> names(state_->graph.get_execution_plan_count());
  for (size_t index = 0; index < names.size(); ++index) {
    require<std::runtime_error>(state_->graph.get_plan_name_at_index(index, names[index]));
  }
  return names;
}

void FrontendPlan::build(int64_t index) {
  const OutsideCapture outside;
  std::optional<Lease> lease;
  if (state_->device) lease.emplace(*state_->device);
  require(state_->graph.build_plan_at_index(index));
  require(state_->graph.build_plans());  // It keeps the plan just built, and lays out its operands.
  if (state_->graph.get_variant_pack_uids_sorted() != state_->uids) {
    throw std::logic_error("the tensors that cuDNN wants bound are not the graph's operands");
  }
}

void FrontendPlan::execute(const std::vector<uintptr_t>& addresses, uintptr_t workspace,
                           uintptr_t stream) {
  if (addresses.size() != state_->uids.size()) {
    throw std::invalid_argument("each of the graph's operands needs one address");
  }
  std::vector<void*> pointers;
  for (const uintptr_t address : addresses) pointers.push_back(reinterpret_cast<void*>(address));
  const Lease lease(state_->device.value());
  state_->captured |= is_capturing(reinterpret_cast<cudaStream_t>(stream));
  require(fe::detail::set_stream(lease.handle(), reinterpret_cast<cudaStream_t>(stream)));
  require<std::runtime_error>(state_->graph.execute(
      lease.handle(), pointers.data(), pointers.size(), reinterpret_cast<void*>(workspace)));
}

std::string FrontendPlan::engine() const {
  std::string name;
  require<std::runtime_error>(state_->graph.get_plan_name(name));
  return name;
}

int64_t FrontendPlan::workspace_size() const {
  int64_t size = 0;
  require<std::runtime_error>(state_->graph.get_workspace_size(size));
  return size;
}

std::string describe_device(int device) {
  find_cudnn();
  fe::DeviceProperties properties;
  std::vector<uint8_t> json;
  require<std::runtime_error>(properties.set_device_id(device).build());
  require<std::runtime_error>(properties.serialize(json));
  return {json.begin(), std::ranges::find(json, 0)};
}

}  // namespace attnfuse
