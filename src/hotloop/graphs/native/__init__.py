"""Native code for a CPU: building and caching C++, and turning a recorded call into one program."""
