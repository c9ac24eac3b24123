/* Reads the settings of the fake NVML and the fake libcuda from $FAKE_NVML/nvml/settings. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#define NO_GPU (-1)

static __thread char settings[1 << 14];

static int open_file(const char *name, int flags) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_NVML"), name);
    return open(path, flags | O_CLOEXEC, 0666);
}

static int read_file(const char *name, long offset, char *buffer, size_t size) {
    int file = open_file(name, O_RDONLY), length = pread(file, buffer, size - 1, offset);
    close(file);
    buffer[length > 0 ? length : 0] = 0;
    return length;
}

static void record(const char *what) {
    int file = open_file("nvml/calls", O_WRONLY | O_APPEND | O_CREAT);
    dprintf(file, "%d %s\n", getpid(), what);
    close(file);
}

static const char *find(const char *format, va_list arguments) {
    char key[128] = "\n";
    vsnprintf(key + 1, sizeof key - 2, format, arguments);
    const char *found = strstr(settings, strcat(key, "="));
    return found ? found + strlen(key) : NULL;
}

static long long number(long long otherwise, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const char *found = find(format, arguments);
    va_end(arguments);
    return found ? atoll(found) : otherwise;
}

static const char *text(const char *format, ...) {
    static __thread char value[128];
    va_list arguments;
    va_start(arguments, format);
    const char *found = find(format, arguments) ?: "";
    va_end(arguments);
    snprintf(value, sizeof value, "%.*s", (int)strcspn(found, "\n"), found);
    return value;
}

/* Misbehaves as told: with a return code, or by a hang (-1) or a crash (-2). */
static int obey(const char *function, int gpu) {
    for (int rounds = 0;; usleep(10000)) {
        read_file("nvml/settings", 0, settings, sizeof settings);
        int order = number(0, "%d.%s", gpu, function) ?: number(0, "%d.*", gpu)
            ?: number(0, "*.%s", function) ?: number(0, "*.*");
        if (order == -2) raise(SIGSEGV);
        if (order != -1) return order;
        if (!rounds++) record("hang");
    }
}
