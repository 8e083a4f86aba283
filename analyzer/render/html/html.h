// A report as one web page that needs no other file.
#pragma once

#include <cstdio>

#include "analyzer/report/report.h"

namespace fastmon {

void write_html(const Report& report, std::FILE* out);

}  // namespace fastmon
