#include "ops/families.h"
namespace rushlight::ops { void add_fast_plan(Registry&) {} }
