// The variadic logger that plugins call, which stable Rust cannot define.

#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>

struct sink {
  bool (*wants)(int level);
  void (*write)(int level, const char* message);
};

typedef void logger(int level, unsigned long subsystems, const char* file, int line,
                    const char* format, ...);

static const struct sink* _Atomic current;

static void format_line(int level, unsigned long subsystems, const char* file, int line,
                        const char* format, ...) {
  (void)subsystems, (void)file, (void)line;
  const struct sink* sink = atomic_load(&current);
  if (!format || !sink->wants(level)) return;
  char message[2048];
  va_list arguments;
  va_start(arguments, format);
  int len = vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  if (len >= 0) sink->write(level, message);
}

// Rust passes its functions in, since a shared library would export any that C called by name.
__attribute__((visibility("hidden"))) logger* allring_plugin_logger(const struct sink* sink) {
  atomic_store(&current, sink);
  return format_line;
}
