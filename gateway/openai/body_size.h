#pragma once

#include <string_view>

#include "common/request_size.h"

namespace parley::openai {

// Counts a JSON text's values without parsing it. Keys, strings, lists and objects are entries.
RequestSize MeasureJson(std::string_view text);

}  // namespace parley::openai
