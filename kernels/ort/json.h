// Writes numbers as JSON, whatever locale the host program has set.
#pragma once

#include <charconv>
#include <string>
#include <vector>

namespace ortgrad::ort {

template <class Number>
void append_json(std::string& text, Number number) {
  char digits[32];
  text.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr);
}

template <class Number>
void append_json(std::string& text, const std::vector<Number>& numbers) {
  text += '[';
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (i > 0) text += ',';
    append_json(text, numbers[i]);
  }
  text += ']';
}

}  // namespace ortgrad::ort
