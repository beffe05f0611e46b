#include "arguments.hpp"

#include <fmt/core.h>

#include <limits>

namespace crossdock::python {
namespace {

/// Never the text of a container or a tensor, which may be long, or on a GPU.
std::string describe(nb::handle value) {
  constexpr std::size_t kLongest = 80;
  PyObject* const object = value.ptr();
  const bool isPlain = value.is_none() || PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object);
  if (!isPlain) return fmt::format("of type {}", nb::inst_name(value).c_str());
  const std::string text = nb::repr(value).c_str();
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

template <typename Integer>
Integer readInteger(std::string_view name, nb::handle value) {
  const long long number = PyLong_AsLongLong(value.ptr());
  const bool failed = number == -1 && PyErr_Occurred() != nullptr;
  if (failed) PyErr_Clear();
  if (failed || !std::in_range<Integer>(number)) {
    constexpr int kBits = 8 * sizeof(Integer);
    reject(
        name, value,
        fmt::format("a whole number{} that fits {} bits", std::is_signed_v<Integer> ? "" : ", not negative,", kBits));
  }
  return static_cast<Integer>(number);
}

}  // namespace

void reject(std::string_view name, nb::handle value, std::string_view wanted) {
  throw Error(ErrorCode::kInvalidArgument, fmt::format("{} is {}; give {}", name, describe(value), wanted));
}

std::int64_t readInt64(std::string_view name, nb::handle value) { return readInteger<std::int64_t>(name, value); }
int readInt(std::string_view name, nb::handle value) { return readInteger<int>(name, value); }
std::size_t readSize(std::string_view name, nb::handle value) { return readInteger<std::size_t>(name, value); }

std::vector<int> readInts(std::string_view name, nb::handle values) {
  if (!nb::isinstance<nb::iterable>(values)) reject(name, values, "a list of whole numbers");
  const std::string element = fmt::format("an element of {}", name);
  std::vector<int> numbers;
  for (const nb::handle value : values) numbers.push_back(readInt(element, value));
  return numbers;
}

double readDouble(std::string_view name, nb::handle value) {
  double number = 0;
  if (!nb::try_cast(value, number)) reject(name, value, "a number");
  return number;
}

bool readBool(std::string_view name, nb::handle value) {
  if (!PyLong_Check(value.ptr())) reject(name, value, "True or False");
  return PyObject_IsTrue(value.ptr()) == 1;
}

std::string readString(std::string_view name, nb::handle value) {
  if (!nb::isinstance<nb::str>(value)) reject(name, value, "a string");
  const nb::bytes encoded(value.attr("encode")("utf-8", "backslashreplace"));
  return {encoded.c_str(), encoded.size()};
}

int readChoice(std::string_view name, nb::handle value, std::initializer_list<const char*> choices) {
  for (int index = 0; PyUnicode_Check(value.ptr()) && index < std::ssize(choices); ++index) {
    if (PyUnicode_CompareWithASCIIString(value.ptr(), choices.begin()[index]) == 0) return index;
  }
  std::string wanted;
  for (const char* choice : choices) wanted += fmt::format("{}'{}'", wanted.empty() ? "" : " or ", choice);
  reject(name, value, wanted);
}

Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {ErrorCode::kInvalidArgument,
            fmt::format("{}: {}", nb::type_name(error.type()).c_str(), readString("", nb::str(error.value())))};
  } catch (const std::exception& error) {
    return {ErrorCode::kInvalidArgument, error.what()};
  }
}

}  // namespace crossdock::python
