#pragma once

/// Marks what the shared library exports. All else is hidden.
#define RUSHLIGHT_API [[gnu::visibility("default")]]
