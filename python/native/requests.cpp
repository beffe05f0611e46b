#include "requests.hpp"

#include "arguments.hpp"

namespace crossdock::python {
namespace {

/// Takes a call's arguments in turn.
class Reader {
 public:
  Reader(const Session& session, const nb::args& arguments, Hold hold)
      : session_(session), arguments_(arguments), hold_(hold) {}

  nb::handle next() {
    PyObject* const argument = PyTuple_GetItem(arguments_.ptr(), index_++);
    if (argument == nullptr) throw nb::python_error();
    return argument;
  }

  View input(std::string_view name, nb::handle object, Form form) const {
    const Device device = session_.device();
    View view = readTensor(name, object, device, form);
    if (hold_ == Hold::kCopy && device.isCuda()) {
      const nb::object copy = object.attr("detach")().attr("clone")();
      view = readTensor(name, copy, device, form);
      view.tensor.owner = keepAlive(copy);
    } else if (hold_ != Hold::kCopy) {  // On the host, an asynchronous call copies whatever has no owner.
      own(view.tensor, object);
    }
    return view;
  }
  View input(std::string_view name, Form form = Form::kValues) { return input(name, next(), form); }

  std::optional<Tensor> optionalInput(std::string_view name, Form form = Form::kValues,
                                      const ElementType** type = nullptr) {
    const nb::handle object = next();
    if (object.is_none()) return std::nullopt;
    View view = input(name, object, form);
    if (type != nullptr) *type = view.type;
    return std::move(view.tensor);
  }

  void own(Tensor& tensor, nb::handle object) const {
    if (hold_ != Hold::kCaller) tensor.owner = keepAlive(object);
  }

  /// The arguments that both kinds of dispatch begin with.
  template <typename Options>
  Tensor payload(Options& options, DispatchReply& reply) {
    View x = input("x", Form::kBytes);
    reply.rowsType = x.type;
    options.scales = optionalInput("scales", Form::kBytes, &reply.scalesType);
    options.weights = optionalInput("weights");
    reply.copyRows = readOptional(readBool, "copy_rows", next()).value_or(session_.copiesRows());
    options.tag = readInt64("tag", next());
    return std::move(x.tensor);
  }

 private:
  const Session& session_;
  const nb::args& arguments_;
  Hold hold_;
  Py_ssize_t index_ = 0;
};

Reduction readReduction(nb::handle value) {
  if (!nb::isinstance<nb::tuple>(value) || nb::len(value) != 3) {
    return readChoice("reduction", value, {"exact", "nested"}) == 0 ? Reduction::exact() : Reduction::nested();
  }
  const auto fields = nb::borrow<nb::tuple>(value);
  return {readBool("reduction.per_rank", fields[0]), readBool("reduction.per_node", fields[1]),
          static_cast<GroupOrder>(readChoice("reduction.order", fields[2], {"ascending", "last_slot"}))};
}

nb::object metadata(const std::optional<Tensor>& tensor, Shape shape = Shape::kMatrix) {
  return tensor ? copyOut(*tensor, elementTypeOf(tensor->dtype), shape) : nb::none();
}

nb::tuple tupleOf(const std::vector<int>& ranks) {
  if (ranks.empty()) return nb::make_tuple();
  nb::list list;
  for (const int rank : ranks) list.append(rank);
  return nb::tuple(list);
}

}  // namespace

DispatchRequest::DispatchRequest(const Session& session, const nb::args& arguments, Hold hold) {
  Reader in(session, arguments, hold);
  x = in.payload(options, reply);
  expertIds = in.input("expert_ids").tensor;
  options.layout = static_cast<Layout>(readChoice("layout", in.next(), {"expert", "rank"}));
  options.alignment = reply.alignment = readInt64("alignment", in.next());
  options.capacity = readOptional(readInt64, "capacity", in.next());
  options.expertStride = readOptional(readInt64, "expert_stride", in.next());
  reply.sizeIsFixed = options.capacity || options.expertStride;
  options.maxTokens = readOptional(readInt64, "max_tokens", in.next());
  options.placement = readOptional(readPlacement, "placement", in.next());
  options.masked = readBool("masked", in.next());
}

RepeatRequest::RepeatRequest(const Session& session, const nb::args& arguments, Hold hold) {
  Reader in(session, arguments, hold);
  x = in.payload(cargo, reply);
  reply.route = nb::borrow(in.next());
  route = readRoute(reply.route).route;
}

CombineRequest::CombineRequest(const Session& session, const nb::args& arguments, Hold hold) {
  Reader in(session, arguments, hold);
  View input = in.input("rows");
  rows = std::move(input.tensor);
  route = readRoute(in.next()).route;
  options.weights = in.optionalInput("weights");
  options.useDispatchedWeights = readBool("use_dispatched_weights", in.next());
  options.reduction = readReduction(in.next());
  const nb::handle biases = in.next();
  if (!nb::isinstance<nb::tuple>(biases) && !nb::isinstance<nb::list>(biases))
    reject("biases", biases, "a list of tensors");
  if (nb::len(biases) > 0) {
    for (const nb::handle bias : biases)
      options.biases.push_back(in.input("one of the biases", bias, Form::kValues).tensor);
  }
  options.rowValues = in.optionalInput("row_values", Form::kColumn);
  options.tag = readInt64("tag", in.next());

  if (const nb::handle out = in.next(); out.is_none()) {
    Allocation made = allocate(route.tokens(), rows.cols, *input.type, session.device());
    options.out = std::move(made.tensor);
    reply.out = std::move(made.object);
  } else {
    options.out = readTensor("out", out, session.device(), Form::kValues).tensor;
    reply.out = nb::borrow(out);
  }
  in.own(*options.out, reply.out);
}

nb::object DispatchReply::operator()(Dispatched result) const {
  const bool perExpert = result.route.layout() == Layout::kExpert;
  nb::object saved = route;
  if (!saved.is_valid()) {
    SavedRoute made{std::move(result.route), alignment};
    if (!sizeIsFixed || !result.rows.device.isCuda()) made.counts = std::move(result.counts);
    saved = nb::cast(std::move(made));
  }
  const auto filled = copyRows ? readRoute(saved).filledRows() : std::nullopt;
  const auto deliver = [&](const Tensor& tensor, const ElementType& type) {
    return copyRows ? copyOut(tensor, type, Shape::kMatrix, filled) : share(tensor, type);
  };
  return nb::make_tuple(deliver(result.rows, *rowsType),
                        result.scales ? deliver(*result.scales, *scalesType) : nb::none(),
                        metadata(result.weights, perExpert ? Shape::kVector : Shape::kMatrix), metadata(result.ids),
                        saved, tupleOf(result.maskedRanks));
}

nb::object CombineReply::operator()(const Combined& result) const {
  return nb::make_tuple(out, metadata(result.slotValues), tupleOf(result.maskedRanks));
}

}  // namespace crossdock::python
