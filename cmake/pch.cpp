// Compiles pch.h, which every other target reuses.
